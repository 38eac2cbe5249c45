"""A model as a file: a NumPy .npz archive of its arrays and a JSON `header`, with no pickle inside.

Version 1 had `centers` alone. Version 2 lists its further arrays in the header.
"""

import json
import os
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from clio_client.errors import DataError, InputError

FORMAT, VERSION = "clio-ml model", 2
TABLE_NOTE = "table"  # where version 1 kept the columns and scaling of a model that was fitted to a table

_SCALING = ("column_means", "column_scales")
_DAMAGE = (ValueError, KeyError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


def write_model(path: str | os.PathLike[str], record: dict[str, Any]) -> None:
    """Replace the file in one step, so that a failure leaves what was there."""
    members = {name: value for name, value in record.items() if isinstance(value, np.ndarray)}
    header = {name: value for name, value in record.items() if name not in members}
    header |= {"format": FORMAT, "version": VERSION, "arrays": list(record["arrays"])}
    header |= {name: name in members for name in _SCALING}
    members |= {f"array{number}": array for number, array in enumerate(record["arrays"].values())}
    draft = Path(path).parent / f".{uuid.uuid4().hex}.part"
    try:
        with draft.open("xb") as file:
            np.savez(file, allow_pickle=False, header=np.array(json.dumps(header)), **members)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write the model to {path}: {error.strerror}") from None
    finally:
        if draft.exists():
            draft.unlink()


def read_model(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The fields that the file's version has."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            header = json.loads(str(archive["header"]))
            if header["format"] != FORMAT:
                raise ValueError(header["format"])
            if header["version"] <= VERSION:
                return _record(header, archive)
    except OSError as error:
        raise InputError(f"cannot read a model from {path}: {error.strerror}") from None
    except _DAMAGE as error:
        raise DataError(f"{path} is not a clio-ml model file, or is damaged") from error
    raise DataError(f"{path} has format version {header['version']}; this release reads up to {VERSION}")


def _record(header: dict[str, Any], archive: Any) -> dict[str, Any]:
    record = {"centers": archive["centers"]} | {name: header[name] for name in ("metric", "module", "notes")}
    if header["version"] > 1:
        record |= {name: header[name] for name in ("columns", "preprocessing")}
        record |= {name: archive[name] for name in _SCALING if header[name]}
        record["arrays"] = {name: archive[f"array{number}"] for number, name in enumerate(header["arrays"])}
    return record


def fields_in_table_note(notes: dict[str, str]) -> dict[str, Any]:
    """The columns and scaling that version 1 kept in a note. The name may also be a caller's own."""
    try:
        note = json.loads(notes[TABLE_NOTE])
        if note["version"] != 1 or note["sparse"]:  # the columns of a sparse table hold key:value text
            return {}
        return {"columns": note["columns"], "column_means": note["means"], "column_scales": note["scales"]}
    except ValueError, TypeError, KeyError:
        return {}
