"""`clio pai`: the k-means command of Alibaba's Platform for AI, with files in a folder for its tables."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import clio_ml
from clio_client.contract.options import Option
from clio_client.errors import NotFoundError, ParamsError
from clio_ml.cli.flags import add_command, add_flags, add_report_flags
from clio_ml.cli.report import reporting
from clio_ml.tables.options import EVERY_NUMBER, Execution, Reading, Roles
from clio_ml.tables.wording import suggestion
lazy from clio_ml.tables.readers.sources import table_stem

_STARTS = {"random": "random", "topk": "first", "uniform": "uniform", "kmpp": "kmeans++", "external": None}


def _choice(**meanings: Any) -> Callable[[str], Any]:
    return lambda text: meanings[Option(str, "", choices=tuple(meanings)).accept("it", text.lower())]


def _table(name: str) -> str:
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise ParamsError("a table's name has only letters, digits, and _ . -")
    return name


# Each parameter: its name in `fit_table` (None if it is used here), its type and its default.
_PARAMETERS: dict[str, tuple[str | None, Callable[[str], Any], Any]] = {
    "inputTableName": (None, _table, None),
    "selectedColNames": ("columns", str, EVERY_NUMBER),
    "inputTablePartitions": ("partitions", str, None),
    "appendColNames": ("append", str, None),
    "enableSparse": ("sparse", _choice(true=True, false=False), False),
    "itemDelimiter": ("item_delimiter", str, ","),
    "kvDelimiter": ("kv_delimiter", str, ":"),
    "centerCount": ("k", int, 10),
    "distanceType": ("metric", _choice(euclidean="euclidean", cosine="cosine", cityblock="cityblock"), None),
    "initCenterMethod": ("init", _choice(**_STARTS), "random"),
    "initCenterTableName": (None, _table, None),
    "loop": ("iters", int, 100),
    "accuracy": ("accuracy", float, 0.1),
    "seed": ("seed", int, None),
    "modelName": (None, _table, None),
    "idxTableName": (None, _table, None),
    "idxTablePartition": (None, str, None),
    "clusterCountTableName": (None, _table, None),
    "centerTableName": (None, _table, None),
    "coreNum": ("threads", int, None),
    "memSizePerCore": (None, int, None),
    "lifecycle": (None, int, None),
}
_SET_BY_PARAMETERS = {ours for ours, _, _ in _PARAMETERS.values()}
_OUTPUTS = {"assignments": "idxTableName", "counts": "clusterCountTableName", "centers": "centerTableName"}


def add_commands(commands: Any) -> None:
    usage = "-name kmeans -DinputTableName=NAME -DidxTableName=NAME [-Dparameter=VALUE ...]"
    parser = add_command(commands, "pai", "run a k-means command written for PAI", reporting(_run), usage)
    parser.add_argument("-name", required=True, type=_bare, choices=["kmeans"], help="the algorithm")
    parser.add_argument(
        "-project", type=_bare, metavar="DIR", help="the folder of tables (default: this one)"
    )
    parser.add_argument(
        "-D", dest="given", action="append", metavar="NAME=VALUE", help=", ".join(_PARAMETERS)
    )
    parser.add_argument("--format", choices=("csv", "parquet"), help="of the output tables (default: csv)")
    add_report_flags(parser)
    add_flags(parser, Roles, "columns", only=("exclude", "missing"))
    add_flags(parser, Reading, "reading the table", only=Reading.options().keys() - _SET_BY_PARAMETERS)
    add_flags(parser, Execution, "where the work runs")


def _bare(value: str) -> str:
    """Less the semicolon that ends a pasted command; on its own, that is a delimiter."""
    return value.removesuffix(";") or value


def _parsed(given: list[str]) -> dict[str, Any]:
    values = {name: default for name, (_, _, default) in _PARAMETERS.items()}
    for each in given:
        name, _, text = each.partition("=")
        if name not in _PARAMETERS:
            raise ParamsError(f"unknown parameter -D{name}; {suggestion(name, list(_PARAMETERS))}")
        try:
            values[name] = _PARAMETERS[name][1](_bare(text)) if text else values[name]
        except ValueError as error:
            why = error if isinstance(error, ParamsError) else "that is not a number of the right kind"
            raise ParamsError(f"-D{each}: {why}") from None
    needed = [
        "inputTableName",
        "idxTableName",
        *([] if values["initCenterMethod"] else ["initCenterTableName"]),
    ]
    if absent := [name for name in needed if values[name] is None]:
        raise ParamsError(f"-D{absent[0]} is required")
    if (values["coreNum"] is None) != (values["memSizePerCore"] is None):
        raise ParamsError("-DcoreNum and -DmemSizePerCore must be given together")
    return values


def _found(folder: Path, name: str) -> Path:
    paths = sorted(path for path in folder.glob(f"{name}*") if name in (path.name, table_stem(path)))
    if not paths:
        raise NotFoundError(f"there is no table {name!r} in {folder.absolute()}, such as {name}.csv")
    if len(paths) > 1:
        raise ParamsError(f"the table {name!r} could be {paths[0]} or {paths[1]}; give its file's whole name")
    return paths[0]


def _run(
    name: str, project: str = ".", given: Any = (), format: str = "csv", **options: Any
) -> dict[str, Any]:
    values = _parsed(given)
    # On PAI, algo_public is where the algorithm lives, not the tables.
    folder = Path("." if project == "algo_public" and not Path(project).is_dir() else project)
    options |= {ours: values[theirs] for theirs, (ours, _, _) in _PARAMETERS.items() if ours}
    out = {kind: folder / f"{values[table]}.{format}" for kind, table in _OUTPUTS.items() if values[table]}
    if partition := values["idxTablePartition"]:
        if not re.fullmatch(r"\w+=[^/=]+(/\w+=[^/=]+)*", partition):
            raise ParamsError(f"-DidxTablePartition={partition}: write it as name=value or a=1/b=2")
        partition = re.sub("['\"]", "", partition)
        out["assignments"] = folder / values["idxTableName"] / partition / f"part-0.{format}"
    if options["init"] is None:
        options["init_centroids"] = _found(folder, values["initCenterTableName"])
    if model := values["modelName"]:
        options["save_model"] = model if "server" in options else folder / f"{model}.model"
    if values["coreNum"] and "server" not in options:
        options.setdefault("memory", f"{values['coreNum'] * values['memSizePerCore']}MiB")
    summary = clio_ml.fit_table(
        _found(folder, values["inputTableName"]), out=out, refine=False, **options
    ).summary
    if values["lifecycle"]:
        summary["remarks"].append("-Dlifecycle has no effect: files stay until you delete them")
    return summary
