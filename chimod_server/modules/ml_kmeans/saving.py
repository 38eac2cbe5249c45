"""Records as the named arrays of a checkpoint, and back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeVar

import numpy as np

from clio_client.contract.blocks import Array

N = TypeVar("N", bound=NamedTuple)


def as_arrays(record: NamedTuple, prefix: str = "") -> dict[str, Array]:
    return {prefix + name: np.asarray(value) for name, value in record._asdict().items()}


def restored(kind: type[N], saved: Mapping[str, Array], prefix: str = "") -> N:
    arrays = (saved[prefix + name] for name in kind._fields)
    return kind._make(array if array.ndim else array.item() for array in arrays)
