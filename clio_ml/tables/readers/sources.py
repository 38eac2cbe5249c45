"""From what the user names (files, folders, patterns, standard input, a data frame) to tables."""

import glob
import lzma
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Generator, Iterator
from compression import zstd
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from clio_client.errors import ClioError, DataError, InputError, ParamsError
from clio_ml.tables.options import Reading
from clio_ml.tables.readers.chunks import as_utf8
from clio_ml.tables.readers.delimited import read_delimited
from clio_ml.tables.readers.lines import read_jsonl, read_libsvm
from clio_ml.tables.readers.table import Table, folded
from clio_ml.tables.readers.typed import read_feather, read_npy, read_npz, read_object, read_parquet
from clio_ml.tables.readers.workbook import read_workbook
from clio_ml.tables.wording import listed

_READERS: dict[str, tuple[Callable[[BufferedReader, str, Reading], Table], str]] = {
    "csv": (read_delimited, ".csv .tsv .tab .txt .dat .data"),
    "jsonl": (read_jsonl, ".jsonl .ndjson .json"),
    "libsvm": (read_libsvm, ".libsvm .svm .svmlight"),
    "parquet": (read_parquet, ".parquet .pq"),
    "feather": (read_feather, ".feather .arrow .arrows .ipc"),
    "xlsx": (read_workbook, ".xlsx .xlsm .xls .ods"),
    "npy": (read_npy, ".npy"),
    "npz": (read_npz, ".npz"),
}
_STREAMED = ("csv", "jsonl", "libsvm")
_LAID_OUT = ("csv", "xlsx")
_FORMATS = {suffix: kind for kind, (_, suffixes) in _READERS.items() for suffix in suffixes.split()}
# How a file begins, for one whose name does not say what it is.
_BINARY_BEGINNINGS = {"parquet": rb"PAR1\x15", "feather": rb"ARROW1\0"}
_TEXT_BEGINNINGS = {"jsonl": rb'\s*(\[\s*)?\{\s*"', "libsvm": rb"[-+.\d]+( +\d+:[-+.\deE]+){2}"}
_UNPACKING = EOFError, zlib.error, lzma.LZMAError, zstd.ZstdError, zipfile.BadZipFile
_DAMAGE = OSError, ValueError, pa.ArrowException, *_UNPACKING


def names_in(source: Any) -> list[Path]:
    """The files, folders and patterns that this names; none if it is itself the data."""
    names = source if isinstance(source, list | tuple) else [source]
    return list(map(Path, names)) if all(isinstance(name, str | os.PathLike) for name in names) else []


def paths_in(source: Any) -> list[Path]:
    paths = []
    for path in names_in(source):
        if not is_pattern(path):
            paths.append(path)
        elif matches := glob.glob(str(path), recursive=True):
            paths += sorted(map(Path, matches), key=_natural)
        else:
            raise InputError(f"no file matches {path}")
    return paths


def is_pattern(path: Path) -> bool:
    return re.search(r"[*?[]", str(path)) is not None and not os.path.lexists(path)


def tables_of(source: Any, reading: Reading) -> Generator[Table]:
    """One table for each file that has rows. A file stays open until the next table is asked for."""
    paths = paths_in(source)
    if reading.partitions and not (paths and all(map(os.path.isdir, paths))):
        raise ParamsError(
            "--partitions chooses among the name=value folders of a folder, but this is not one"
        )
    found = False
    for table in _opened(paths, reading) if paths else _in_memory(source):
        if table.columns:
            found = True
            yield table
    if not found:
        raise DataError(
            f"{listed(list(map(_called, paths))) or 'the table'} is empty: it has no rows of data"
        )


@contextmanager
def reading_errors(name: str) -> Iterator[None]:
    """The one place where the readers' libraries' errors become ours."""
    try:
        yield
    except ClioError:
        raise
    except _DAMAGE as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"cannot read {name}: {error.strerror}") from None
        raise DataError(f"cannot read {name}: {error}") from None


def table_stem(path: Path) -> str | None:
    """The name without its endings, if they are those of a table."""
    plain = _uncompressed(path)
    return plain.stem if plain.suffix.lower() in _FORMATS or not plain.suffix else None


def _uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in (".gz", ".bz2", ".xz", ".zst", ".zip") else path


def _called(path: Path) -> str:
    return "standard input" if str(path) == "-" else str(path)


def _in_memory(data: Any) -> Iterator[Table]:
    with reading_errors("the table"):
        yield read_object(data)


def _opened(paths: list[Path], reading: Reading) -> Iterator[Table]:
    files: dict[str, tuple[Path, dict[str, str]]] = {}
    for named in paths:
        found = _partitioned(named, reading.partitions) if os.path.isdir(named) else [(named, {})]
        for path, partition in found:
            files.setdefault(os.path.abspath(path), (path, partition))  # one that is named twice is read once
    is_first = True
    for path, partition in files.values():
        with reading_errors(_called(path)):
            piped = str(path) == "-"
            with open(sys.stdin.fileno() if piped else path, "rb", closefd=not piped) as file:
                table = _read(file, path, reading, is_first)
                is_first &= not table.columns
                table.partition = {key: value for key, value in partition.items() if key not in table.columns}
                table.labels += tuple(partition)
                yield table


def _read(file: BufferedReader, path: Path, reading: Reading, is_first: bool) -> Table:
    kind = reading.input_format or _FORMATS.get(_uncompressed(path).suffix.lower(), "csv")
    is_guess = kind == "csv" and not reading.input_format
    if is_guess:
        kind = _format_by(_BINARY_BEGINNINGS, file)
    if kind in _STREAMED:
        file = as_utf8(file, reading.encoding)
        kind = _format_by(_TEXT_BEGINNINGS, file) if is_guess else kind
    if kind not in _STREAMED and (str(path) == "-" or not file.seekable()):
        raise InputError(f"{kind} cannot be read from a pipe; save it as a file first")
    if kind not in _LAID_OUT and (reading.skip_rows or reading.footer):
        raise ParamsError(f"--skip-rows and --footer are for CSV and workbooks, not for {kind}")
    if kind == "csv":
        return read_delimited(file, _called(path), reading, is_first)
    return _READERS[kind][0](file, _called(path), reading)


def _format_by(beginnings: dict[str, bytes], file: BufferedReader) -> str:
    return next((kind for kind, start in beginnings.items() if re.match(start, file.peek())), "csv")


def _partitioned(folder: Path, wanted: tuple[str, ...]) -> list[tuple[Path, dict[str, str]]]:
    """The folder's tables in natural order, less the markers and lock files that programs leave there."""

    def refuse(error: OSError) -> None:
        raise error

    files = []
    with reading_errors(str(folder)):
        for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
            folders[:] = [name for name in folders if "=" in name or not name.startswith((".", "_"))]
            partition = _pairs(Path(parent).relative_to(folder).as_posix())
            shown = (Path(parent, name) for name in names if not name.startswith((".", "_", "~$")))
            files += [(path, partition) for path in shown if table_stem(path)]
    chosen = set()
    for spec in wanted:
        pairs = {(folded(key), value.strip(" '\"")) for key, value in _pairs(spec).items()}
        matches = {path for path, held in files if pairs <= {(folded(k), v) for k, v in held.items()}}
        if not matches or len(pairs) != len(spec.strip("/").split("/")):
            known = sorted({"/".join(map("=".join, held.items())) for _, held in files if held})
            raise ParamsError(f"{folder} has no partition {spec!r}; it has {listed(known) or 'none'}")
        chosen |= matches
    return sorted((each for each in files if not wanted or each[0] in chosen), key=lambda f: _natural(f[0]))


def _pairs(path: str) -> dict[str, str]:
    parts = (part.partition("=") for part in path.split("/"))
    return {unquote(key): unquote(value) for key, equals, value in parts if equals}


def _natural(path: Path) -> tuple[str, Path]:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), path
