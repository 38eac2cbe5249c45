"""The commands that read a table: one for each method, `predict` and `choose-k`."""

import re
from argparse import ArgumentTypeError
from functools import partial
from typing import Any

import clio_ml
from clio_ml.cli.flags import Parser, add_command, add_flags, add_report_flags
from clio_ml.cli.report import reporting
from clio_ml.tables.options import METHODS, OUTPUT_FORMATS, PREDICTION_ROLES, Execution, Reading, Roles

MOST_TRIALS = 1000

_FILE = "CSV, Parquet, Feather, JSON, xlsx, .npy or libsvm; a folder or pattern; - for standard input"
_MODEL = "a file; with --server, a name without a dot or slash is a model on the server"


def add_commands(commands: Any) -> None:
    for name, method in METHODS.items():
        run = reporting(partial(_fit, method=name))
        parser = add_command(commands, name, method.help, run, "FILE... --k N --out DIR [options]")
        parser.add_argument("data", nargs="*", metavar="FILE", help=_FILE)
        parser.add_argument("--dataset", metavar="NAME", help="cluster a dataset on the server instead")
        output = _add_output(parser, "assignments, counts, centers and profile")
        output.add_argument("--save-model", metavar="MODEL", help=_MODEL)
        output.add_argument(
            "--plot", metavar="PNG", help="draw the clusters, their sizes and what sets them apart"
        )
        output.add_argument(
            "--communities", metavar="FILE", help="write each cluster's ids; needs --id-column"
        )
        add_flags(parser, method.params, "clustering", method.settings({}))
        _add_input(parser)

    run, usage = reporting(_predict), "FILE... --model MODEL --out DIR [options]"
    parser = add_command(commands, "predict", "apply a saved model to a table", run, usage)
    parser.add_argument("data", nargs="+", metavar="FILE", help=_FILE)
    parser.add_argument("--model", required=True, help=_MODEL)
    _add_output(parser, "assignments and counts")
    _add_input(parser, PREDICTION_ROLES)

    run, usage = reporting(_choose_k), "FILE... [--k 2-10] [options]"
    parser = add_command(commands, "choose-k", "compare numbers of clusters on a table", run, usage)
    parser.add_argument("data", nargs="+", metavar="FILE", help=_FILE)
    parser.add_argument(
        "--k", "-k", type=_ranges, metavar="2-10", help="values and ranges, such as 2-8,12,16"
    )
    parser.add_argument("--plot", metavar="PNG", help="draw the objective and the silhouette against k")
    add_report_flags(parser)
    kmeans = METHODS["kmeans"]
    free = kmeans.params.options().keys() - {"k", "init_centroids", "init_rows"}
    add_flags(parser, kmeans.params, "clustering", kmeans.settings({}), free)
    _add_input(parser, Roles.options().keys() - {"start_ids"})


def _add_output(parser: Parser, tables: str) -> Any:
    output = parser.add_argument_group("output")
    output.add_argument("--out", "-o", metavar="DIR", required=True, help=f"the folder for the {tables}")
    output.add_argument("--format", choices=OUTPUT_FORMATS, help="of the tables (default: csv)")
    output.add_argument("--source", action="store_true", help="name each row's file and position")
    output.add_argument("--nearest", type=int, metavar="N", help="write the N rows closest to each centre")
    add_report_flags(output)
    return output


def _add_input(parser: Parser, roles: Any = None) -> None:
    add_flags(parser, Roles, "columns", only=roles)
    add_flags(parser, Reading, "reading the file")
    add_flags(parser, Execution, "where the work runs")


def _ranges(text: str) -> list[int]:
    values: list[int] = []
    for part in text.split(","):
        if not (found := re.fullmatch(r" *(\d{1,9})(?:(?:-|\.\.|:)(\d{1,9}))? *", part)):
            raise ArgumentTypeError(f"{part!r} is neither a number nor a range such as 2-10")
        low, high = sorted((int(found[1]), int(found[2] or found[1])))
        values += range(low, high + 1)[: MOST_TRIALS + 1]
        if len(values) > MOST_TRIALS:
            raise ArgumentTypeError(f"at most {MOST_TRIALS} values can be tried")
    return values


def _fit(**options: Any) -> dict[str, Any]:
    if "dataset" in options:
        options.setdefault("server", "local")
    return clio_ml.fit_table(**options).summary


def _predict(**options: Any) -> dict[str, Any]:
    return clio_ml.predict_table(**options).summary


def _choose_k(**options: Any) -> dict[str, Any]:
    return clio_ml.choose_k(**options)
