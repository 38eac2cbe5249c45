"""Records as the named arrays of a checkpoint, and back."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from clio_client.contract.blocks import Array


def as_arrays(record: NamedTuple, prefix: str = "") -> dict[str, Array]:
    return {prefix + name: np.asarray(value) for name, value in record._asdict().items()}


def restored[N: NamedTuple](kind: type[N], saved: Mapping[str, Array], prefix: str = "") -> N:
    arrays = (saved[prefix + name] for name in kind._fields)
    return kind._make(array if array.ndim else array.item() for array in arrays)
