"""The commands that read a table: one for each method, and those that apply or judge a clustering."""

import re
from argparse import ArgumentTypeError
from functools import partial
from typing import Any

import clio_ml
from clio_client.contract.partial_fit import PartialFitParams
from clio_client.contract.silhouette import SilhouetteParams
from clio_ml.cli.flags import Parser, add_command, add_flags, add_report_flags
from clio_ml.cli.report import reporting
from clio_ml.tables.options import (
    CRITERIA,
    METHODS,
    OUTPUT_FORMATS,
    PREDICTION_ROLES,
    UPDATE_ROLES,
    Execution,
    Method,
    Reading,
    Roles,
)

MOST_TRIALS = 1000

_FILE = "CSV, Parquet, Feather, JSON, xlsx, .npy or libsvm; a folder or pattern; - for standard input"
_SCORING_ROLES = Roles.options().keys() - {"start_ids"}
_MODEL = "a file; with --server, a name without a dot or slash is a model on the server"


def add_commands(commands: Any) -> None:
    for name, method in METHODS.items():
        _add_fit(commands, name, method)
    for add in (_add_predict, _add_update, _add_choose_k, _add_silhouette):
        add(commands)


def _add_job(commands: Any, name: str, help: str, function: str, usage: str, files: str = "+") -> Parser:
    parser = add_command(
        commands, name, help, reporting(partial(_job, function)), f"FILE... {usage} [options]"
    )
    parser.add_argument("data", nargs=files, metavar="FILE", help=_FILE)
    return parser


def _add_fit(commands: Any, name: str, method: Method) -> None:
    parser = _add_job(commands, name, method.help, "fit_table", "--k N --out DIR", files="*")
    parser.set_defaults(method=name)
    parser.add_argument("--dataset", metavar="NAME", help="cluster a dataset on the server instead")
    output = _add_output(parser, "assignments, counts, centers and profile")
    output.add_argument("--save-model", metavar="MODEL", help=_MODEL)
    output.add_argument("--plot", metavar="PNG", help="draw the clusters and what sets them apart")
    output.add_argument("--communities", metavar="FILE", help="write each cluster's ids; needs --id-column")
    add_flags(parser, method.params, "clustering", method.settings({}))
    _add_input(parser)


def _add_predict(commands: Any) -> None:
    help = "apply a saved model to a table"
    parser = _add_job(commands, "predict", help, "predict_table", "--model MODEL --out DIR")
    parser.add_argument("--model", required=True, help=_MODEL)
    _add_output(parser, "assignments and counts")
    _add_input(parser, PREDICTION_ROLES)


def _add_update(commands: Any) -> None:
    help = "add a table's rows to a saved k-means model"
    parser = _add_job(commands, "update", help, "update_table", "--model MODEL")
    parser.add_argument("--model", required=True, help=f"{_MODEL}. It is updated in place")
    parser.add_argument("--save-model", metavar="FILE", help="write the new model here instead")
    add_report_flags(parser)
    add_flags(parser, PartialFitParams, "updating", only=("decay", "k", "batch_id"))
    _add_input(parser, UPDATE_ROLES)


def _add_choose_k(commands: Any) -> None:
    help = "compare numbers of clusters on a table"
    parser = _add_job(commands, "choose-k", help, "choose_k", "[--k 2-10]")
    parser.add_argument("--k", "-k", type=_ranges, metavar="2-10", help="values and ranges, such as 2-8,12")
    parser.add_argument("--plot", metavar="PNG", help="draw the objective and the silhouette against k")
    add_report_flags(parser)
    parser.add_argument("--method", choices=METHODS, help="(default: kmeans)")
    parser.add_argument("--criterion", choices=CRITERIA, help="(default: silhouette, or bic for a mixture)")
    add_flags(parser, SilhouetteParams, "scoring", only=("sample",))
    offered = {"k", "init_centroids", "init_rows"}  # a given start would fix k
    for name, method in METHODS.items():
        own = method.params.options().keys() - offered
        add_flags(parser, method.params, f"options from {name}", method.settings({}), own)
        offered |= own
    _add_input(parser, _SCORING_ROLES)


def _add_silhouette(commands: Any) -> None:
    help, usage = "score clusters that are given", "--labels COLUMN | --assignments FILE"
    parser = _add_job(commands, "silhouette", help, "score_table", usage)
    parser.add_argument("--labels", metavar="COLUMN", help="the column that has each row's cluster")
    parser.add_argument("--assignments", metavar="FILE", help="or the assignments that a fit wrote")
    add_report_flags(parser, writes=False)
    add_flags(parser, SilhouetteParams, "scoring")
    _add_input(parser, _SCORING_ROLES)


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


def _job(function: str, **options: Any) -> Any:
    """The summary of one of the library's jobs, which is imported only now."""
    if "dataset" in options:
        options.setdefault("server", "local")
    found = getattr(clio_ml, function)(**options)
    return getattr(found, "summary", found)
