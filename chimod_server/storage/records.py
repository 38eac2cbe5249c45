"""Nested plain values and arrays in one checksummed file: NumPy's zip format, with no pickle inside."""

import json
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from chimod_server.storage.directory import sync
from chimod_server.storage.faults import storing
from clio_client.contract.blocks import Array
from clio_client.errors import StorageError


class Record:
    """A value on its way to a file. Lists come back as tuples."""

    def __init__(self, value: Mapping[str, Any]) -> None:
        self._arrays: dict[str, Any] = {}
        outline = json.dumps(self._outline(value))
        self._arrays["outline"] = np.frombuffer(outline.encode(), np.uint8)
        self.nbytes: int = sum(array.nbytes for array in self._arrays.values())

    def _outline(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            key = str(len(self._arrays))
            self._arrays[key] = value
            return {"array": key}
        if isinstance(value, Mapping):
            return {"map": {key: self._outline(item) for key, item in value.items()}}
        if isinstance(value, list | tuple):
            return [self._outline(item) for item in value]
        return value.item() if isinstance(value, np.generic) else value

    def write(self, path: Path, what: str, synced: bool) -> None:
        """After a crash the path holds either the old record or the new one."""
        new = path.with_suffix(".new")
        try:
            with storing(f"write {what}"):
                with zipfile.ZipFile(new, "w") as archive:
                    for key, array in self._arrays.items():
                        _write_array(archive, key, array)
                sync([new] if synced else [])
                new.replace(path)
                sync([path.parent] if synced else [])
        finally:
            new.unlink(missing_ok=True)


def _write_array(archive: zipfile.ZipFile, key: str, array: Array) -> None:
    """As `np.savez` does, but without its copy of up to 16 MiB."""
    array = np.asarray(array, order="C")
    with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, np.lib.format.header_data_from_array_1_0(array))
        member.write(array.reshape(-1).view(np.uint8).data)


def read_record(path: Path, what: str, only: Collection[str] | None = None) -> dict[str, Any]:
    """All its top-level keys, or `only` those, in which case no other array is read."""

    def filled(outline: Any) -> Any:
        if isinstance(outline, list):
            return tuple(map(filled, outline))
        if not isinstance(outline, dict):
            return outline
        if "array" in outline:
            return arrays[outline["array"]]
        return {key: filled(item) for key, item in outline["map"].items()}

    with storing(f"read {what}"), path.open("rb") as file:
        try:
            with np.load(file, allow_pickle=False) as arrays:
                outlines = json.loads(arrays["outline"].tobytes())["map"]
                return {key: filled(outlines[key]) for key in (outlines if only is None else only)}
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError, NotImplementedError) as error:
            raise StorageError(f"{what} is damaged") from error
