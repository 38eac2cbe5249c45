"""The commands that look after a server, or after this installation."""

import json as json_text
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from clio_client import KMeansClient
from clio_ml.cli.flags import add_command, add_flags
from clio_ml.cli.report import aligned, printable
from clio_ml.tables.execution import connected
from clio_ml.tables.options import SERVER_OPTIONS, Execution
lazy from chimod_server.engine.warm import warm


@dataclass(frozen=True)
class _Listing:
    items: Callable[[KMeansClient], list[Any]]
    shown: tuple[str, ...]  # the fields in a table; JSON has them all
    verb: str
    end: Callable[[KMeansClient, str], None]


_LISTINGS = {
    "datasets": _Listing(
        KMeansClient.datasets,
        ("name", "rows", "dims", "dtype", "sparse", "nbytes"),
        "drop",
        KMeansClient.drop,
    ),
    "models": _Listing(
        KMeansClient.models, ("name", "module", "metric", "k", "dims"), "drop", KMeansClient.drop_model
    ),
    "jobs": _Listing(
        KMeansClient.jobs,
        ("id", "state", "iteration", "module", "dataset"),
        "cancel",
        lambda client, job: client.job(job).cancel(),
    ),
}


def add_commands(commands: Any) -> None:
    parsers = []
    for name, listing in _LISTINGS.items():
        parser = add_command(
            commands, name, f"list a server's {name}, or {listing.verb} one", partial(_list, name)
        )
        what = listing.shown[0].upper()
        parser.add_argument(
            f"--{listing.verb}", dest="ending", metavar=what, help=f"{listing.verb} this one first"
        )
        parsers.append(parser)
    parsers.append(add_command(commands, "status", "show a server's version, memory and queue", _status))
    for parser in parsers:
        parser.add_argument("--json", action="store_true", help="print JSON")
        add_flags(parser, Execution, "the server", {"server": "local"}, only=("server", *SERVER_OPTIONS))
        parser.set_defaults(server="local")
    add_command(commands, "warm", "compile the kernels now, so that no job waits for them", _warm)


def _warm() -> None:
    warm(everything=True, on_step=lambda step: print(f"Compiling {step}", flush=True))


def _list(name: str, ending: str | None = None, json: bool = False, **execution: Any) -> None:
    listing = _LISTINGS[name]
    with connected(Execution(**execution)) as client:
        if ending is not None:
            listing.end(client, ending)
        items = list(map(asdict, listing.items(client)))
    if json:
        print(json_text.dumps(items))
    elif items:
        print(
            "\n".join(map(printable, aligned([{key: item[key] for key in listing.shown} for item in items])))
        )
    else:
        print(f"No {name}")


def _status(json: bool = False, **execution: Any) -> None:
    with connected(Execution(**execution)) as client:
        status = client.status()
    if json:
        print(json_text.dumps(asdict(status)))
        return
    print(f"version  {status.version}")
    print(f"modules  {', '.join(status.modules)}")
    print(f"devices  {', '.join(status.devices)}")
    print(f"memory   {', '.join(f'{name} {size / 2**20:,.1f} MiB' for name, size in status.memory.items())}")
    print(f"jobs     {', '.join(f'{count} {name}' for name, count in status.queue.items())}")
