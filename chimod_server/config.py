"""The operator's settings. One table gives both the command-line flags and the keys of the config file."""

import argparse
import difflib
import os
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from chimod_server.runtime.settings import DEVICES, parse_size
from clio_client.errors import ConfigError

LOG_LEVELS = ("debug", "info", "warning", "error")


@dataclass(frozen=True)
class Flag:
    read: Callable[[str], Any]  # `bool` marks a switch
    metavar: str
    help: str
    choices: tuple[str, ...] = ()
    unset: str | None = None  # the word that stands for None

    def value(self, name: str, given: Any, folder: Path) -> Any:
        """From the text of a flag or the value of a key. A relative path starts at `folder`."""
        if given == self.unset:
            return None
        try:
            if isinstance(given, bool) != (self.read is bool) or not isinstance(given, str | int | float):
                raise ValueError
            value = given if self.read is bool else self.read(str(given))
            if given == "" or (self.choices and value not in self.choices):
                raise ValueError
        except ValueError:
            wanted = ", ".join(self.choices) or _WANTED.get(self.read, "text")
            raise ConfigError(f"{name} takes {wanted}, not {given!r:.80}") from None
        return folder / value.expanduser() if isinstance(value, Path) else value


_WANTED: dict[object, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    parse_size: "a size such as 512MiB",
    Path: "a path",
}

SERVE = {
    "listen": Flag(str, "ADDR", "HOST:PORT or unix:PATH (default: a socket that only you can open)"),
    "data_dir": Flag(Path, "DIR", "where everything is stored (default: ~/.local/share/chimod)"),
    "memory": Flag(parse_size, "SIZE", "for pages, jobs and calls (default: half of RAM)"),
    "device": Flag(str, "|".join(DEVICES), "where fits run (default: auto, a GPU if one works)", DEVICES),
    "device_memory": Flag(parse_size, "SIZE", "the most GPU memory to use"),
    "scheduler": Flag(str, "ADDR", "a Dask scheduler, whose workers take large fits (default: none)"),
    "spread_from": Flag(parse_size, "SIZE", "the smallest dataset that goes to them (default: 32MiB)"),
    "no_auth": Flag(bool, "", "with no tenants, let everyone on this machine use a loopback port"),
    "tls_cert": Flag(Path, "FILE", "the server's certificate chain, in PEM"),
    "tls_key": Flag(Path, "FILE", "its private key, in PEM"),
    "tls_client_ca": Flag(Path, "FILE", "accept only clients with a certificate from this authority"),
    "allow_cleartext": Flag(bool, "", "listen beyond loopback without TLS, behind a proxy that provides it"),
    "no_warm": Flag(bool, "", "do not compile the common kernels in the background at start"),
    "metrics": Flag(str, "HOST:PORT", "serve Prometheus metrics here, with no token (default: off)"),
    "log_level": Flag(str, "LEVEL", "debug (adds every call), info (default), warning or error", LOG_LEVELS),
    "drain_seconds": Flag(float, "N", "how long calls in progress get after SIGTERM (default: 10)"),
    "checkpoint_seconds": Flag(
        float, "N", "the least time between a submitted job's checkpoints (default: 2)"
    ),
    "job_days": Flag(float, "N", "how long a submitted job is kept after it ends (default: 7)"),
    "temporary_days": Flag(float, "N", "how long an unnamed dataset is kept unused (default: 1)"),
}
QUOTA = {
    "disk": Flag(parse_size, "SIZE", "for datasets, models and jobs"),
    "memory": Flag(
        parse_size, "SIZE", "of host memory, or `default` for a share of the server's", unset="default"
    ),
    "device_memory": Flag(parse_size, "SIZE", "of GPU memory"),
    "jobs": Flag(int, "N", "fits running at once"),
    "queued": Flag(int, "N", "fits waiting to run"),
    "job_seconds": Flag(float, "N", "how long one job may run, or `none`", unset="none"),
    "uploads": Flag(int, "N", "uploads at once"),
    "streams": Flag(int, "N", "streaming calls at once"),
    "weight": Flag(float, "W", "share of the cores and the cache, against other tenants'"),
}


def flag_name(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def add_flags(parser: argparse.ArgumentParser, flags: Mapping[str, Flag]) -> None:
    for name, flag in flags.items():
        form: dict[str, Any] = {"action": "store_true"} if flag.read is bool else {"metavar": flag.metavar}
        parser.add_argument(flag_name(name), default=None, help=flag.help, **form)


def given_flags(arguments: argparse.Namespace, flags: Mapping[str, Flag]) -> dict[str, Any]:
    given = {name: value for name, value in vars(arguments).items() if name in flags and value is not None}
    return {name: flags[name].value(flag_name(name), value, Path.cwd()) for name, value in given.items()}


def settings(arguments: argparse.Namespace, flags: Mapping[str, Flag]) -> dict[str, Any]:
    """Flags win over the config file, and that over the defaults."""
    values = (read_file(arguments.config) if arguments.config else {}) | given_flags(arguments, flags)
    if "data_dir" not in values:
        values["data_dir"] = Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share", "chimod")
    return values


def read_file(path: Path) -> dict[str, Any]:
    try:
        table = tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read the config file {path}: {error}") from None
    for key in table:
        if key not in SERVE:
            close = difflib.get_close_matches(key, SERVE, n=1)
            hint = f"did you mean {close[0]!r}?" if close else f"the keys are {', '.join(SERVE)}"
            raise ConfigError(f"{path} has the unknown key {key!r}; {hint}")
    folder = path.absolute().parent
    return {key: SERVE[key].value(f"{key} in {path}", value, folder) for key, value in table.items()}


def part[T](kind: type[T], values: Mapping[str, Any]) -> T:
    """The dataclass made from those values that are its fields."""
    record: Any = kind
    return kind(**{each.name: values[each.name] for each in fields(record) if each.name in values})
