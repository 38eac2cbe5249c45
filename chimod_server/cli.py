"""The `chimod-server` command."""

import argparse
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from chimod_server import config
from chimod_server.admin import Admin
from chimod_server.release import release
from chimod_server.runtime.settings import format_size
from chimod_server.runtime.tenants import DEFAULT_MEMORY_SHARE, Quota
from chimod_server.storage.backup import back_up
from chimod_server.storage.directory import Directory
from clio_client.errors import ClioError, ConfigError, InputError
lazy from chimod_server.app import serve
lazy from chimod_server.engine.warm import warm

type Run = Callable[[argparse.Namespace], None]

_DATA_DIR = {"data_dir": config.SERVE["data_dir"]}
_JOB_HEADING = "id tenant state module iteration age running on_cores memory dataset"
_UNSET = {"memory": f"{DEFAULT_MEMORY_SHARE:.0%}", "job_seconds": "none"}  # how a quota of None is shown


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        arguments.run(arguments)
    except ClioError as error:
        print(f"chimod-server: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="chimod-server", description="Serve k-means to many clients.")
    parser.add_argument("--version", action="version", version=f"chimod-server {release()}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    _command(commands, "serve", _serve, "run a server until it gets SIGTERM or Ctrl-C", config.SERVE)

    tenant = commands.add_parser("tenant", help="manage tenants; a server needs no restart")
    actions = tenant.add_subparsers(required=True, metavar="ACTION")
    with_defaults = {
        name: replace(flag, help=f"{flag.help} (default: {_shown(Quota(), name)})".replace("%", "%%"))
        for name, flag in config.QUOTA.items()
    }
    for name, run, text, quotas in (
        ("add", _add, "add a tenant and print its token", with_defaults),
        ("set", _set, "change the quotas that are given, and no others", config.QUOTA),
        ("rotate", _rotate, "print a new token, and stop the old one from working", {}),
        ("revoke", _revoke, "stop a tenant's token from working, and cancel its jobs", {}),
        ("remove", _remove, "delete a tenant with all its datasets, models and jobs", {}),
        ("assign", _assign, "give a tenant what was stored before there were tenants", {}),
    ):
        _command(actions, name, run, text, _DATA_DIR | quotas).add_argument("name", metavar="NAME")
    _command(actions, "list", _list, "show the tenants and their quotas")

    jobs = _command(commands, "jobs", _jobs, "show every tenant's queued and running fits, or cancel one")
    jobs.add_argument("--cancel", metavar="ID", help="cancel this job")
    backup = _command(commands, "backup", _backup, "make a copy that a server can start from")
    backup.add_argument("target", type=Path, metavar="DIR", help="a new or empty folder")
    _command(commands, "warm", _warm, "compile every kernel now, so that no call has to")
    return parser


def _command(
    commands: Any, name: str, run: Run, text: str, flags: Mapping[str, config.Flag] = _DATA_DIR
) -> argparse.ArgumentParser:
    command: argparse.ArgumentParser = commands.add_parser(name, help=text, description=text)
    config.add_flags(command, flags)
    command.add_argument("--config", type=Path, metavar="FILE", help="a TOML file of the flags of serve")
    command.set_defaults(run=run)
    return command


def _data_dir(arguments: argparse.Namespace) -> Path:
    data_dir: Path = config.settings(arguments, _DATA_DIR)["data_dir"]
    return data_dir


def _admin(arguments: argparse.Namespace, create: bool = False) -> AbstractContextManager[Admin]:
    return Admin.at(_data_dir(arguments), create)


def _serve(arguments: argparse.Namespace) -> None:
    serve(config.settings(arguments, config.SERVE))


def _warm(_: argparse.Namespace) -> None:
    warm(everything=True, on_step=partial(print, "Compiling", flush=True))
    print("The kernels are ready.")


def _backup(arguments: argparse.Namespace) -> None:
    count, nbytes = back_up(Directory(_data_dir(arguments), create=False), arguments.target)
    print(f"Backed up to {arguments.target}. Datasets, models and jobs: {count}, in {format_size(nbytes)}")


def _jobs(arguments: argparse.Namespace) -> None:
    with _admin(arguments) as admin:
        if arguments.cancel is not None:
            admin.cancel(arguments.cancel)
            print(f"Cancelled {arguments.cancel}.")
            return
        jobs = admin.jobs()
    _print_table([_JOB_HEADING.split(), *map(_job_row, jobs)])


def _job_row(job: Mapping[str, Any]) -> list[str]:
    figures = ["-"] * 5
    if job["state"] != "parked":
        times = (f"{job[name]:.1f} s" for name in ("age", "seconds", "turn_seconds"))
        figures = [str(job["iteration"]), *times, format_size(job["memory"])]
    return [job["id"], job["tenant"] or "-", job["state"], job["module"], *figures, job["dataset"] or "-"]


def _add(arguments: argparse.Namespace) -> None:
    quota = config.given_flags(arguments, config.QUOTA)
    with _admin(arguments, create=True) as admin:
        _print_token(f"Added {arguments.name}.", admin.add_tenant(arguments.name, **quota))


def _rotate(arguments: argparse.Namespace) -> None:
    with _admin(arguments) as admin:
        _print_token(f"{arguments.name}'s old token no longer works.", admin.tenants.rotate(arguments.name))


def _set(arguments: argparse.Namespace) -> None:
    if not (changes := config.given_flags(arguments, config.QUOTA)):
        raise ConfigError(f"give a quota to change: {', '.join(map(config.flag_name, config.QUOTA))}")
    with _admin(arguments) as admin:
        admin.set_quota(arguments.name, **changes)
        quota = admin.tenants.get(arguments.name).quota
    print(f"{arguments.name} now has", ", ".join(f"{name} {_shown(quota, name)}" for name in changes))


def _revoke(arguments: argparse.Namespace) -> None:
    with _admin(arguments) as admin:
        admin.revoke(arguments.name)
    print(
        f"Revoked {arguments.name}, and cancelled its jobs. It keeps its data; `rotate` gives it a new token."
    )


def _remove(arguments: argparse.Namespace) -> None:
    with _admin(arguments) as admin:
        print(f"Removed {arguments.name}. Datasets, models and jobs deleted: {admin.remove(arguments.name)}")


def _assign(arguments: argparse.Namespace) -> None:
    with _admin(arguments) as admin:
        print(f"Datasets, models and jobs given to {arguments.name}: {admin.tenants.assign(arguments.name)}")


def _list(arguments: argparse.Namespace) -> None:
    with _admin(arguments) as admin:
        tenants = admin.tenants.list()
    table = [["name", "state", *config.QUOTA]]
    for tenant in tenants:
        quota = (_shown(tenant.quota, name) for name in config.QUOTA)
        table.append([tenant.name, "revoked" if tenant.revoked else "active", *quota])
    _print_table(table)


def _shown(quota: Quota, name: str) -> str:
    if (value := getattr(quota, name)) is None:
        return _UNSET[name]
    return format_size(value) if config.QUOTA[name].metavar == "SIZE" else f"{value:g}"


def _print_token(news: str, token: str) -> None:
    print(f"{news} This token is shown only once:", file=sys.stderr, flush=True)
    print(token)


def _print_table(rows: list[list[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())
