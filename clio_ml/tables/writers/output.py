"""Writing tables, so that a job's files appear whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain, takewhile
from pathlib import Path
from typing import Any, Self

import pyarrow as pa

from clio_client.errors import DataError, InputError, NameTakenError, ParamsError
from clio_ml.tables.readers.sources import is_pattern, names_in, paths_in, table_stem
from clio_ml.tables.writers.formats import as_sheet, write_csv, write_parquet, write_workbook

WORKBOOK = "workbook"  # the output that has every table as a sheet


class Outputs:
    """Files are written under hidden names, and get their own together when the `with` block succeeds."""

    def __init__(self, paths: dict[str, Any], force: bool, source: Any = None) -> None:
        self.paths = {kind: Path(path) for kind, path in paths.items() if path is not None}
        self.names = {kind: str(path) for kind, path in self.paths.items()}
        self._force = force
        self._drafts: dict[Path, Path] = {}
        self._made: list[Path] = []
        self._sheets: dict[str, pa.Table] = {}
        read = {Path(os.path.realpath(path)) for path in paths_in(source)}
        patterns = [os.path.realpath(name) for name in names_in(source) if is_pattern(name)]
        real = [Path(os.path.realpath(path)) for path in self.paths.values()]
        for path, location in zip(self.paths.values(), real, strict=True):
            if real.count(location) > 1:
                raise ParamsError(f"two outputs would both be written to {path}")
            if location in read:
                raise ParamsError(f"{path} is the input; write the result somewhere else")
            if any(map(location.full_match, patterns)):
                raise ParamsError(f"{path} would match the input's pattern; write it somewhere else")
            if read.intersection(location.parents) and table_stem(location):
                raise ParamsError(f"{path} would be a table of the input's folder; write it somewhere else")
        self._check()

    def _check(self) -> None:
        for path in self.paths.values():
            with _writing(path):
                if path.exists() and not path.is_file():
                    raise InputError(f"cannot write {path}: it is not a file")
                if path.exists() and not self._force:
                    raise NameTakenError(f"{path} exists; give --force to replace it")
                folder = next(parent for parent in path.absolute().parents if parent.exists())
                if not folder.is_dir() or not os.access(folder, os.W_OK):
                    raise InputError(f"cannot write {path}: {folder} is not a folder that you can write in")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        try:
            if failure is None:
                if self._sheets:
                    with self.draft(WORKBOOK) as draft:
                        write_workbook(draft, self._sheets)
                self._check()
                try:
                    self._publish()
                except KeyboardInterrupt:  # too late: stopping now would mix old files with new
                    self._publish()
                    raise
        finally:
            for draft in self._drafts.values():
                draft.unlink(missing_ok=True)
            for folder in reversed(self._made):
                with suppress(OSError):  # not empty
                    folder.rmdir()

    def _publish(self) -> None:
        for path, draft in self._drafts.items():
            with _writing(path), suppress(FileNotFoundError):
                draft.replace(path)

    @contextmanager
    def draft(self, kind: str) -> Iterator[Path]:
        """Where to write this output."""
        path = Path(os.path.realpath(self.paths[kind]))
        with _writing(self.paths[kind]):
            self._made += reversed(list(takewhile(lambda folder: not folder.exists(), path.parents)))
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = self._drafts[path] = path.with_name(f".{uuid.uuid4().hex}.part")
            replaces = path.exists()  # and then a private file stays private
            draft.touch(0o600 if replaces else 0o666)
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            if replaces:
                shutil.copymode(path, draft)

    def write(self, kind: str, tables: Iterable[pa.Table]) -> None:
        """If it is wanted, one file from one or more tables: Parquet if its name says so, or else CSV."""
        if kind not in self.paths:
            if WORKBOOK in self.paths:
                with _writing(self.paths[WORKBOOK]):
                    self._sheets[kind] = as_sheet(tables)
            return
        write = write_parquet if self.is_parquet(kind) else write_csv
        with self.draft(kind) as draft, draft.open("wb") as file:
            rest = iter(tables)
            first = next(rest)
            write(file, first.schema, chain([first], rest))

    def is_parquet(self, kind: str) -> bool:
        return self.paths[kind].suffix.lower() == ".parquet"


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if isinstance(error, TimeoutError):
            raise
        raise InputError(f"cannot write {path}: {error.strerror or error}") from None
    except pa.ArrowException as error:
        raise DataError(f"cannot write {path}: {error}") from None
