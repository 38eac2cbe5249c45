"""The `chimod-server` command."""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from chimod_server import config
from chimod_server.runtime.settings import format_size, parse_size
from chimod_server.runtime.tenants import Quota, Tenants
from clio_client.errors import ClioError, ConfigError, InputError

_DATA_DIR = {"data_dir": config.SERVE["data_dir"]}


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
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    serve = commands.add_parser("serve", help="run a server until it gets SIGTERM or Ctrl-C")
    config.add_flags(serve, config.SERVE)
    serve.set_defaults(run=_serve)
    verbs = commands.add_parser("tenant", help="add, list or revoke tenants; a server needs no restart")
    actions = verbs.add_subparsers(required=True, metavar="ACTION")
    for name, (act, text) in _TENANT_ACTIONS.items():
        action = actions.add_parser(name, help=text, description=text)
        action.set_defaults(run=_on_tenants, act=act)
        if act is not _list:
            action.add_argument("name", metavar="NAME")
        config.add_flags(action, _DATA_DIR)
    quotas = {
        name: replace(flag, help=f"{flag.help} (default: {_shown(Quota(), name)})")
        for name, flag in config.QUOTA.items()
    }
    config.add_flags(actions.choices["add"], quotas)
    for command in (serve, *actions.choices.values()):
        command.add_argument("--config", type=Path, metavar="FILE", help="a TOML file of the flags of serve")
    return parser


def _serve(arguments: argparse.Namespace) -> None:
    values = config.settings(arguments, config.SERVE)
    from chimod_server.app import serve  # only now, so that other commands start quickly

    serve(values)


def _on_tenants(arguments: argparse.Namespace) -> None:
    data_dir = config.settings(arguments, _DATA_DIR)["data_dir"]
    if arguments.act is not _add and not data_dir.is_dir():
        raise ConfigError(f"there is no data directory at {data_dir}")
    with Tenants.at(data_dir) as tenants:
        arguments.act(tenants, arguments)


def _add(tenants: Tenants, arguments: argparse.Namespace) -> None:
    token = tenants.add(arguments.name, Quota(**config.given_flags(arguments, config.QUOTA)))
    print(f"Added {arguments.name}. This token is shown only once:", file=sys.stderr, flush=True)
    print(token)


def _list(tenants: Tenants, _: argparse.Namespace) -> None:
    table = [["name", "state", *config.QUOTA]]
    for tenant in tenants.list():
        quota = (_shown(tenant.quota, name) for name in config.QUOTA)
        table.append([tenant.name, "revoked" if tenant.revoked else "active", *quota])
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        print("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())


def _revoke(tenants: Tenants, arguments: argparse.Namespace) -> None:
    tenants.revoke(arguments.name)
    print(f"Revoked {arguments.name}. Its data is kept; add it again to give it a new token.")


def _assign(tenants: Tenants, arguments: argparse.Namespace) -> None:
    print(f"Datasets, models and jobs given to {arguments.name}: {tenants.assign(arguments.name)}")


def _shown(quota: Quota, name: str) -> str:
    value = getattr(quota, name)
    return format_size(value) if config.QUOTA[name].read is parse_size else f"{value:g}"


_TENANT_ACTIONS: dict[str, tuple[Callable[[Tenants, argparse.Namespace], None], str]] = {
    "add": (_add, "add a tenant and print its token"),
    "list": (_list, "show the tenants and their quotas"),
    "revoke": (_revoke, "stop a tenant's token from working"),
    "assign": (_assign, "give a tenant what was stored before there were tenants"),
}
