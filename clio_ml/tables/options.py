"""The options of a job on a table. Each is a keyword of `fit_table` and a flag of `clio`."""

import csv
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from clio_client.contract.balanced import BalancedParams
from clio_client.contract.bisecting import BisectingParams
from clio_client.contract.kmedoids import KMedoidsParams
from clio_client.contract.options import Option, Params, option
from clio_client.contract.params import KMeansParams
from clio_client.contract.soft import FuzzyParams, GaussianMixtureParams
from clio_client.errors import ParamsError
from clio_ml.tables.wording import suggestion

INPUT_FORMATS = ("csv", "parquet", "feather", "jsonl", "xlsx", "npy", "npz", "libsvm")
OUTPUT_FORMATS = ("csv", "parquet", "xlsx")
EVERY_NUMBER = "*"  # among `columns`: the numeric ones, even if they are appended
PREDICTION_ROLES = ("columns", "exclude", "append", "id_column", "sparse", "missing")
UPDATE_ROLES = (*(role for role in PREDICTION_ROLES if role != "append"), "weight_column")
LABEL_SCORES = ("silhouette", "calinski_harabasz", "davies_bouldin")
# The scores by which k can be chosen, and how each finds its best.
CRITERIA = {"silhouette": max, "calinski_harabasz": max, "davies_bouldin": min, "bic": min}


@dataclass(frozen=True)
class Method:
    """A way to cluster a table, and the defaults that give its best answer."""

    params: type[Params]
    help: str
    defaults: Mapping[str, Any] = frozendict()
    start: Mapping[str, Any] = frozendict()  # more defaults, unless the caller gives a start
    is_soft: bool = False  # whether a prediction has memberships, which a fit's labels lack

    def settings(self, given: Mapping[str, Any]) -> dict[str, Any]:
        has_start = given.keys() & {"init", "init_centroids", "init_rows"}
        return {**self.defaults, **({} if has_start else self.start), **given}


# Each is a subcommand of `clio`, with a flag for each of its params' options.
METHODS = {
    "kmeans": Method(KMeansParams, "cluster a table with k-means", start={"init": "auto"}),
    "bisecting": Method(
        BisectingParams, "cluster a table by splitting clusters in two", {"final_iters": 1000}
    ),
    "kmedoids": Method(KMedoidsParams, "cluster a table around k of its own rows"),
    "balanced": Method(BalancedParams, "cluster a table into groups of equal or bounded sizes"),
    "mixture": Method(GaussianMixtureParams, "fit a Gaussian mixture to a table", is_soft=True),
    "fuzzy": Method(FuzzyParams, "cluster a table by fuzzy c-means", is_soft=True),
}


class _List(Option):
    def accept(self, name: str, value: Any) -> tuple[str, ...]:
        """Text is split as a line of CSV is, so that an item with a comma in it can be quoted."""
        if isinstance(value, str):
            value = next(csv.reader([" ".join(value.splitlines())], skipinitialspace=True))
            return tuple(item.strip() for item in value if item.strip())
        return tuple(map(str, value if isinstance(value, Iterable) else [value]))


def _list(help: str) -> Any:
    return field(default=(), kw_only=True, metadata={"option": _List(tuple, help)})


@dataclass(frozen=True, eq=False)
class Reading(Params):
    """How the input is written."""

    input_format: str | None = option(None, str, "by default, from the file's name", choices=INPUT_FORMATS)
    delimiter: str | None = option(None, str, "the character between fields, or 'tab'; detected by default")
    decimal: str | None = option(None, str, "the decimal mark; detected by default", choices=(".", ","))
    encoding: str = option("utf-8", str, "of a text file, such as cp1252 or utf-16")
    header: bool | None = option(None, bool, "whether the first row names the columns; detected by default")
    skip_rows: int | None = option(None, int, "lines above the table; detected by default")
    footer: int | None = option(None, int, "rows to leave out at the end, such as totals")
    totals: str = option(
        "error",
        str,
        "on rows that add up other rows: stop, leave them out, or cluster them",
        choices=("error", "drop", "keep"),
    )
    sheet: str | None = option(None, str, "the sheet of a workbook")
    partitions: tuple[str, ...] = _list(
        "the partitions of a folder to read, as in year=2024/month=1,year=2025"
    )
    item_delimiter: str = option(",", str, "what stands between key:value pairs")
    kv_delimiter: str = option(":", str, "what stands between a key and its value")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.delimiter in ("tab", "\\t"):
            object.__setattr__(self, "delimiter", "\t")
        if self.delimiter is not None and (len(self.delimiter.encode()) != 1 or self.delimiter in '"\r\n'):
            raise ParamsError(f"delimiter must be one ASCII character or 'tab', not {self.delimiter!r}")
        if not self.kv_delimiter or self.item_delimiter in self.kv_delimiter:
            raise ParamsError("item_delimiter and kv_delimiter must differ, and neither may be empty")
        try:
            "".encode(self.encoding)
        except LookupError:
            raise ParamsError(f"there is no encoding called {self.encoding!r}") from None


@dataclass(frozen=True, eq=False)
class Roles(Params):
    """What the columns are for."""

    columns: tuple[str, ...] = _list("the columns to cluster; by default the numeric ones with no other role")
    exclude: tuple[str, ...] = _list("columns not to cluster")
    categorical: tuple[str, ...] = _list("columns of categories or booleans, to cluster as one-hot columns")
    log: tuple[str, ...] = _list("columns of skewed amounts, to cluster as log(1 + x)")
    append: tuple[str, ...] = _list("columns to copy into the assignments")
    id_column: str | None = option(None, str, "the column that identifies a row; it is appended too")
    weight_column: str | None = option(None, str, "the column of row weights")
    sparse: bool = option(False, bool, "the columns hold key:value pairs, which are merged into one row")
    missing: str = option(
        "error",
        str,
        "on a missing value: stop, drop the row, or use the column's mean",
        choices=("error", "drop", "mean"),
    )
    standardize: bool = option(False, bool, "give each column mean 0 and variance 1 before clustering")
    start_ids: tuple[str, ...] = _list("ids of the rows to start from")

    def changed(self) -> list[str]:
        return [name for name in self.options() if getattr(self, name) != getattr(Roles, name)]


@dataclass(frozen=True, eq=False)
class Execution(Params):
    """Where the work runs."""

    server: str | None = option(None, str, "HOST:PORT, unix:PATH, or 'local' for this user's own server")
    token: str | None = option(None, str, "a tenant's token; by default $CLIO_TOKEN")
    tls_ca: str | None = option(None, str, "the certificate to trust; by default $CLIO_TLS_CA")
    tls_cert: str | None = option(None, str, "this client's certificate, for a server that asks for one")
    tls_key: str | None = option(None, str, "that certificate's private key")
    memory: str | None = option(None, str, "memory for rows in this process, such as 4GiB; by default 576MiB")
    device: str = option("auto", str, "the device in this process", choices=("auto", "cpu", "cuda"))


SERVER_OPTIONS = ("token", "tls_ca", "tls_cert", "tls_key")


def taken[P: Params](kind: type[P], options: dict[str, Any]) -> P:
    """Remove this class's options from the dict, and return them as one of it."""
    values = {name: options.pop(name, None) for name in kind.options()}
    return kind(**{name: value for name, value in values.items() if value is not None})


def for_a_model(
    options: dict[str, Any], allowed: Collection[str], job: str
) -> tuple[Reading, Roles, Execution]:
    """The options of a job that has a model, and so only the `allowed` roles."""
    reading, execution = taken(Reading, options), taken(Execution, options)
    roles = Roles(**{name: value for name, value in options.items() if value is not None})
    if extra := [name for name in roles.changed() if name not in allowed]:
        raise ParamsError(f"{extra[0]} is an option of a fit, not of {job}")
    return reading, roles, execution


def sorted_out(
    method: str, options: dict[str, Any]
) -> tuple[Method, Reading, Roles, Execution, dict[str, Any]]:
    """A job's options by their kind. Those of the method come last, and None counts as not given."""
    way = METHODS[Option(str, "", choices=tuple(METHODS)).accept("method", method)]
    given = {name: value for name, value in options.items() if value is not None}
    known = [name for kind in (way.params, Reading, Roles, Execution) for name in kind.options()]
    if unknown := given.keys() - set(known):
        raise ParamsError(f"unknown option {min(unknown)!r}; {suggestion(min(unknown), known)}")
    return way, taken(Reading, given), taken(Roles, given), taken(Execution, given), given
