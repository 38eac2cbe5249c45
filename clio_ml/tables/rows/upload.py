"""From the input to a dataset."""

import re
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import numpy as np

from clio_client import ClioError, Dataset, Event, KMeansClient
from clio_client.contract.blocks import Block
from clio_client.errors import DataError, InputError
from clio_client.progress import Listener, listener
from clio_ml.tables.rows.features import Feature, spans
from clio_ml.tables.rows.input import Input, Origin
from clio_ml.tables.rows.preprocessing import Moments, Preprocessing
from clio_ml.tables.streams import exhaust, spool


@dataclass(frozen=True)
class Upload:
    """What stays on this side of a dataset."""

    preprocessing: Preprocessing
    origins: Iterable[Origin]
    rows: Iterable[Block] = ()  # as they were read, if a copy was kept
    moments: Moments | None = None  # of the encoded rows


@contextmanager
def uploaded(
    client: KMeansClient,
    reader: Input,
    progress: bool | Listener,
    *,
    measure: bool = False,
    copy: bool = False,
) -> Iterator[tuple[Dataset, Upload]]:
    """A temporary dataset of the preprocessed rows. An error about one is given its place in the input.

    With `measure`, dense rows have their moments found. With `copy`, they are kept on this side too.
    """
    roles, dense = reader.roles, not reader.pairs
    needs_means = dense and (roles.standardize or roles.missing == "mean")
    with spool() as origins, spool() as rows:
        with listener(progress) as on_event:
            blocks: Iterable[Block] = reported(reader.blocks(origins.append), on_event)
            if needs_means or roles.categorical:  # no row can be sent before all have been seen
                exhaust(rows.watch(blocks))
                blocks = rows
            elif copy:
                blocks = rows.watch(blocks)
            planned = _planned(reader)
            moments = Moments(planned.dims) if needs_means or (dense and measure) else None
            blocks = moments.watch(planned.encoded(blocks)) if moments else planned.encoded(blocks)
            if moments and needs_means:
                exhaust(blocks)
                blocks = planned.measured(moments, roles.standardize).applied(rows)
            with located_errors(origins, planned.features):
                dataset = client.register(blocks)
        try:
            with suppress(DataError):  # rows that need no means may be too large to have them
                planned = planned.measured(moments, roles.standardize) if moments else planned
            with located_errors(origins, planned.features):
                yield dataset, Upload(planned, origins, rows if copy else (), moments)
        finally:
            with suppress(ClioError):  # it expires anyway
                client.drop(dataset)


def _planned(reader: Input) -> Preprocessing:
    for feature in reader.features:
        if not feature.dims:
            raise DataError(f"column {feature.name!r} has no categories: all its values are missing")
    return Preprocessing(reader.features, named=reader.table.named, id_column=reader.id_column)


def reported(blocks: Iterable[Block], on_event: Listener | None) -> Iterator[Block]:
    rows, start = 0, time.monotonic()
    for block in blocks:
        rows += len(block)
        if on_event:
            on_event(Event(rows, 0, time.monotonic() - start, stage="rows read"))
        yield block


@contextmanager
def located_errors(origins: Iterable[Origin], features: Sequence[Feature]) -> Iterator[None]:
    """A module knows only the positions of rows and columns. This gives their file, line and name."""
    try:
        yield
    except InputError as error:
        found = re.fullmatch(r"(the data has .*?) (?:at|in) row (\d+)(?:, column (\d+))?(.*)", str(error))
        if found is None:
            raise
        fault, row, column, rest = found.groups()
        for origin in origins:
            if 0 <= int(row) - origin.start < len(kept := np.flatnonzero(origin.kept)):
                where = f"{origin.file}, {origin.unit} {origin.places[kept[int(row) - origin.start]]}"
                where += _column_at(int(column), features) if column else ""
                raise type(error)(f"{where}: {fault}{rest}") from None
        raise


def _column_at(position: int, features: Sequence[Feature]) -> str:
    if features[0].kind == "pairs":
        return f", key {position}"
    return next(
        f", column {each.name!r}" for each, _, clustered in spans(features) if position < clustered.stop
    )
