"""The `clio` command. Nothing slow is imported until a command needs it."""

import atexit
import gc
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from clio_client.errors import ClioError, ClioWarning, InputError
from clio_ml.cli import clustering, manage, pai
from clio_ml.cli.flags import Parser, ShowVersion
from clio_ml.cli.report import printable


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command, and give its status: 2 for a mistake in the input, 1 for any other failure."""
    if argv is None:
        _own_the_process()
    parser = Parser(prog="clio", description="Cluster a table, in this process or on a server.")
    parser.add_argument("--version", action=ShowVersion)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for module in (clustering, pai, manage):
        module.add_commands(commands)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", ClioWarning)
            warnings.showwarning = lambda message, *_, **__: print(
                f"clio: warning: {message}", file=sys.stderr
            )
            arguments = vars(parser.parse_args(argv))
            arguments.pop("run")(**arguments)
            sys.stdout.flush()
    except ClioError as error:
        print(f"clio: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except MemoryError:
        print("clio: out of memory", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nclio: cancelled", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as with `clio jobs | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return 0


class _Unneeded:
    """Arrow imports pandas, and Numba SciPy, if they are installed. That takes as long as a small job."""

    @staticmethod
    def find_spec(name: str, *_: Any, **__: Any) -> None:
        if name in ("pandas", "scipy"):
            raise ModuleNotFoundError(name, name=name)


def _own_the_process() -> None:
    sys.meta_path.insert(0, _Unneeded())
    # Once glibc has freed a block this large, it reuses smaller ones instead of faulting each in anew.
    # That takes a fifth off the reading of a large CSV file.
    bytes(30 << 20)
    gc.set_threshold(200_000)  # imports make many objects and little garbage
    atexit.register(gc.freeze)
    for stop in (signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)):
        if signal.getsignal(stop) == signal.SIG_DFL:
            signal.signal(stop, signal.default_int_handler)  # so that temporary files are removed
    stdout: Any = sys.stdout
    stdout.reconfigure(errors="backslashreplace")
