"""Numbering the values of a categorical column."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clio_client.contract.blocks import Array
from clio_client.errors import LimitError
from clio_ml.tables.readers.numbers import is_missing
from clio_ml.tables.rows.features import Feature
from clio_ml.tables.wording import counted, listed

MOST_CATEGORIES = 1000  # in one column, since each becomes a column of its own
MOST_REPORTED = 20
UNSEEN = -1


def local_codes(cells: pa.Array, markers: Collection[str]) -> tuple[Array, list[str]]:
    """Each cell's place in a list of this batch's categories, or NaN for a blank or one of the `markers`."""
    encoded = pc.dictionary_encode(cells.cast(pa.string()).fill_null(""))
    names = [_spelled(cell) for cell in encoded.dictionary.to_pylist()]
    codes = np.array([np.nan if not name or name in markers else at for at, name in enumerate(names)])
    return codes[encoded.indices.to_numpy()], names


def _spelled(cell: str) -> str:
    """Programs write one boolean as TRUE, True or true, and one code as 3 or 3.0."""
    cell = cell.strip()
    return cell.lower() if cell.lower() in ("true", "false") else re.sub(r"^(-?\d+)\.0$", r"\1", cell)


class Categories:
    """In the order in which they first come. Those of a model are fixed, and any other is `UNSEEN`."""

    def __init__(self, feature: Feature) -> None:
        self._column, self._fixed = feature.name, bool(feature.categories)
        self.codes = {name: code for code, name in enumerate(feature.categories)}
        self._unseen: dict[str, None] = {}
        self._unseen_rows = 0

    def renumber(self, codes: Array, names: Sequence[str]) -> None:
        """Turn a batch's own codes into those of the whole input, in place."""
        present = ~np.isnan(codes)
        local = codes[present].astype(np.int64)
        overall = np.zeros(len(names))
        for at in pc.unique(local).to_pylist():
            overall[at] = self._code(names[at])
        codes[present] = overall[local]
        self._unseen_rows += int(np.count_nonzero(codes == UNSEEN))

    def _code(self, name: str) -> int:
        if name in self.codes:
            return self.codes[name]
        if self._fixed:
            if len(self._unseen) < MOST_REPORTED:
                self._unseen[name] = None
            return UNSEEN
        if len(self.codes) == MOST_CATEGORIES:
            raise LimitError(
                f"column {self._column!r} has more than {MOST_CATEGORIES:,} categories; "
                "merge the rare ones, or leave it out of --categorical"
            )
        return self.codes.setdefault(name, len(self.codes))

    def remarks(self) -> list[str]:
        markers = [repr(name) for name in self.codes if is_missing(name) and not self._fixed]
        return [
            f"column {self._column!r}: {each} was taken for a category, not for a gap" for each in markers
        ]

    def warnings(self) -> list[str]:
        if not self._unseen:
            return []
        return [
            f"column {self._column!r} has categories that the model has not seen, in "
            f"{counted(self._unseen_rows, 'row')}: {listed([f'{name!r:.60}' for name in self._unseen])}; "
            "they count as none of the model's"
        ]
