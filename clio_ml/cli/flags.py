"""Flags, made from the fields of params classes."""

import argparse
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any, NoReturn

import numpy as np

from chimod_server.release import release
from clio_client.contract.options import Params
from clio_client.errors import ParamsError


class Parser(argparse.ArgumentParser):
    """A flag that is not given is left out of the result, so that its default lives in one place."""

    def __init__(self, **details: Any) -> None:
        super().__init__(argument_default=argparse.SUPPRESS, allow_abbrev=False, **details)

    def error(self, message: str) -> NoReturn:
        raise ParamsError(f"{message} (see `{self.prog} --help`)")


class ShowVersion(argparse.Action):
    """As argparse's own, but the version is looked up only if it is asked for."""

    def __init__(self, **details: Any) -> None:
        super().__init__(**details, nargs=0, help="print the version")

    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> NoReturn:
        print(f"clio {release()}")
        parser.exit()


def add_command(
    commands: Any, name: str, help: str, run: Callable[..., None], usage: str | None = None
) -> Parser:
    parser: Parser = commands.add_parser(name, help=help, description=f"{help[0].upper()}{help[1:]}.")
    parser.usage = usage and f"%(prog)s {usage}"
    parser.set_defaults(run=run)
    return parser


def whole_numbers(text: str) -> list[int]:
    return [int(each) for each in text.split(",")]


# Arrays have no general form on a command line, so any other has no flag.
_ARRAYS: dict[str, dict[str, Any]] = {
    "init_centroids": {"metavar": "FILE", "help": "a table of the centres to start from"},
    "init_rows": {"metavar": "ROWS", "type": whole_numbers},
}
_ALIASES = {"k": ["-k"], "init_centroids": ["--init-centers"], "standardize": ["--standardise"]}


def add_flags(
    parser: Parser,
    kind: type[Params],
    title: str,
    defaults: Mapping[str, Any] | None = None,
    only: Collection[str] | None = None,
) -> None:
    group = parser.add_argument_group(title)
    for name, rule in kind.options().items():
        if (only is not None and name not in only) or (rule.kind is np.ndarray and name not in _ARRAYS):
            continue
        default = (defaults or {}).get(name, getattr(kind, name, None))
        shown = "" if default is None or default is False or default == () else f" (default: {default})"
        details: dict[str, Any] = {"help": (rule.help + shown).replace("%", "%%")}
        if name in _ARRAYS:
            details |= _ARRAYS[name]
        elif rule.kind is bool:
            details["action"] = argparse.BooleanOptionalAction
        elif rule.kind is tuple:
            details |= {"metavar": "A,B", "action": "extend", "type": partial(rule.accept, name)}
        elif rule.choices:
            details["metavar"] = "{" + " ".join(rule.choices) + "}"
        elif rule.kind is not str:
            details |= {"type": rule.kind, "metavar": "N" if rule.kind is int else "X"}
        group.add_argument(f"--{name.replace('_', '-')}", *_ALIASES.get(name, ()), **details)


def add_report_flags(parser: Any, writes: bool = True) -> None:
    if writes:
        parser.add_argument("--force", action="store_true", help="replace outputs that exist")
    parser.add_argument("--json", action="store_true", help="print the summary as JSON")
    parser.add_argument(
        "--progress", action=argparse.BooleanOptionalAction, help="show progress; by default, on a terminal"
    )
