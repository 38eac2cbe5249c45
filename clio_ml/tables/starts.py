"""Starts that are given in a table's terms: as a table of centres, or as the ids of rows."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clio_client.contract.blocks import Array, Block
from clio_client.contract.inputs import in_place
from clio_client.errors import ParamsError
from clio_ml.tables.options import Reading, Roles
from clio_ml.tables.readers.sources import reading_errors
from clio_ml.tables.rows.features import Feature
from clio_ml.tables.rows.input import Origin, open_input
from clio_ml.tables.rows.lists import Pairs
from clio_ml.tables.writers.formats import as_text
from clio_ml.tables.writers.results import INDEX


def centers_in(source: Any, features: Sequence[Feature], pairs: Pairs | None, reading: Reading) -> Any:
    """A table's rows as `Input` reads them, matched by name if it has names. An array is left as it is."""
    if not is_table(source):
        return source
    if _is_ours(source):
        style = Reading(header=True, skip_rows=0, decimal=".")
    else:
        style = Reading(encoding=reading.encoding, decimal=reading.decimal, header=reading.header or None)
    style = replace(style, totals="keep")
    if pairs:
        style = replace(style, item_delimiter=pairs.between, kv_delimiter=pairs.within)
    with open_input(source, style, Roles(sparse=bool(pairs)), features) as reader:
        return Block(in_place(reader.blocks())[0]).array


def is_table(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | Mapping) or hasattr(source, "columns")


def _is_ours(source: Any) -> bool:
    """Whether this is an earlier centers.csv, which is written in one way whatever the input's was."""
    if not (isinstance(source, str | os.PathLike) and os.path.isfile(source)):
        return False
    with reading_errors(str(source)), open(source, "rb") as file:
        return file.peek().startswith(f"{INDEX},".encode())


def rows_with(start_ids: Sequence[str], origins: Iterable[Origin]) -> Array:
    """The position of each id among the rows that are clustered. The ids are the first appended column."""
    found: dict[str, list[int]] = {each: [] for each in start_ids}
    if len(found) < len(start_ids):
        raise ParamsError("start_ids names a row twice")
    for origin in origins:
        ids = as_text(next(iter(origin.appended.values())).filter(origin.kept))
        for row in np.flatnonzero(pc.is_in(ids, pa.array(start_ids))).tolist():
            rows = found[ids[row].as_py()]
            rows.append(origin.start + row)
            if len(rows) > 1:
                raise ParamsError(f"the start id {ids[row].as_py()!r} is ambiguous: more than one row has it")
    if unknown := [each for each, rows in found.items() if not rows]:
        raise ParamsError(f"the start id {unknown[0]!r} is unknown: no row that is clustered has it")
    return np.concatenate(list(found.values()))
