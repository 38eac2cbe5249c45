"""A model as a file: a NumPy .npz archive of `centers` and a JSON `header`, with no pickle inside."""

import json
import os
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from clio_client.contract.blocks import Array
from clio_client.errors import DataError, InputError

FORMAT, VERSION = "clio-ml model", 1
_DAMAGE = (ValueError, KeyError, TypeError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


def write_model(path: str | os.PathLike[str], centers: Array, **details: Any) -> None:
    """Replace the file in one step, so that a failure leaves what was there."""
    header = json.dumps({"format": FORMAT, "version": VERSION, **details})
    draft = Path(path).parent / f".{uuid.uuid4().hex}.part"
    try:
        with draft.open("xb") as file:
            np.savez(file, header=np.array(header), centers=centers)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write the model to {path}: {error.strerror}") from None
    finally:
        if draft.exists():
            draft.unlink()


def read_model(path: str | os.PathLike[str], *details: str) -> list[Any]:
    """The centres, then each of these details."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            header = json.loads(str(archive["header"]))
            if header["format"] != FORMAT:
                raise ValueError(header["format"])
            if header["version"] <= VERSION:
                return [archive["centers"], *(header[name] for name in details)]
    except OSError as error:
        raise InputError(f"cannot read a model from {path}: {error.strerror}") from None
    except _DAMAGE as error:
        raise DataError(f"{path} is not a clio-ml model file, or is damaged") from error
    raise DataError(f"{path} has format version {header['version']}; this release reads up to {VERSION}")
