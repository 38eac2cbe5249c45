"""Rows on one machine, and what is known about them."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from clio_client.contract.blocks import Array, Block, Names, dtype_named
from clio_client.contract.results import Stats


@dataclass(frozen=True, slots=True)
class Magnitudes:
    """The largest and the smallest magnitude among the values that are not zero."""

    largest: float = 0.0
    smallest: float = math.inf

    def __or__(self, other: Magnitudes) -> Magnitudes:
        return Magnitudes(max(self.largest, other.largest), min(self.smallest, other.smallest))


@dataclass(frozen=True, slots=True)
class RowsInfo:
    rows: int
    dims: int
    dtype: np.dtype[Any]  # float32 or float64: what the rows are computed in
    values: Magnitudes
    weights: Magnitudes | None = None  # None: the rows have no weights
    nonzeros: int | None = None  # None: the rows are dense
    columns: Names | None = None
    fixed_width: bool = False  # of sparse rows, as in `Csr`
    stored_as: np.dtype[Any] | None = None  # a narrow type in which the rows are held

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        return self.dtype if self.stored_as is None else self.stored_as

    def followed_by(self, other: RowsInfo) -> RowsInfo:
        """Describe two runs of rows of the same form as one."""
        return RowsInfo(
            self.rows + other.rows,
            max(self.dims, other.dims),
            self.dtype,
            self.values | other.values,
            self.weights and other.weights and self.weights | other.weights,
            None if self.nonzeros is None else self.nonzeros + (other.nonzeros or 0),
            self.columns or other.columns,
            self.fixed_width,
            self.stored_as if self.stored_dtype == other.stored_dtype else None,
        )

    def details(self) -> dict[str, Any]:
        """As plain values, for the catalog."""
        return {
            "rows": self.rows,
            "dims": self.dims,
            "dtype": self.dtype.str,
            "values": (self.values.largest, self.values.smallest),
            "weights": self.weights and (self.weights.largest, self.weights.smallest),
            "nonzeros": self.nonzeros,
            "columns": self.columns,
            "fixed_width": self.fixed_width,
            "stored_as": None if self.stored_as is None else self.stored_as.name,
        }

    @classmethod
    def from_details(cls, kept: dict[str, Any]) -> RowsInfo:
        """A directory of format 1 has no columns, fixed widths or narrow types."""
        return cls(
            kept["rows"],
            kept["dims"],
            np.dtype(kept["dtype"]),
            Magnitudes(*kept["values"]),
            kept["weights"] and Magnitudes(*kept["weights"]),
            kept["nonzeros"],
            tuple(kept["columns"]) if kept.get("columns") else None,
            kept.get("fixed_width", False),
            dtype_named(kept["stored_as"]) if kept.get("stored_as") else None,
        )


class Source(Protocol):
    """Rows on this machine: an array, or pages behind a cache. Safe to use from several threads."""

    info: RowsInfo
    max_pins: int  # how many blocks can be pinned at once
    cache_key: tuple[str, ...] = ()  # under which a device may keep these rows for later jobs, if it may
    on_card: bool = False  # the rows lie in a card's memory, and `pin` has to fetch them

    @property
    def streams(self) -> bool:
        """Whether some of the rows must be read from a file in every pass that needs them."""
        return False

    @property
    def stats(self) -> Stats:
        """What reading has done to a page cache so far."""
        return Stats()

    def cut(self, start: int, want: int, most: int) -> int:
        """Where a block from row `start` should stop: after about `want` rows, and at most `most`."""

    def pin(self, start: int, stop: int) -> AbstractContextManager[Block]:
        """Rows that lie within a range that `cut` allows. They are valid only inside the context."""

    def at_unit_length(self) -> Source | None:
        """The same rows normalized, if the source can do that where they lie and none is zero."""
        return None

    def take(self, positions: Array) -> Array | None:
        """These rows, if the source has a quicker way to them than `pin`."""
        return None

    def unwidened(self) -> Source:
        """The same rows, whose blocks may be in `info.stored_as`, for a reader that widens them itself."""
        return self
