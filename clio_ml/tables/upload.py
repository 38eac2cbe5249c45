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
from clio_ml.tables.features import Feature, spans
from clio_ml.tables.input import Input, Origin
from clio_ml.tables.moments import Moments
from clio_ml.tables.preprocessing import Preprocessing
from clio_ml.tables.sample import Sample
from clio_ml.tables.streams import Spool, spool

WIDEST_PROFILED_MATRIX = 100  # columns; a wider one is taken for vectors, whose columns mean nothing alone


@dataclass(frozen=True)
class Upload:
    """What stays on this side of a dataset."""

    preprocessing: Preprocessing
    origins: Iterable[Origin]
    rows: Iterable[Block] = ()  # as they were read, if a copy was kept
    profiled: bool = False  # whether they have columns to describe
    moments: Moments | None = None  # of the encoded rows


@contextmanager
def uploaded(
    client: KMeansClient,
    reader: Input,
    progress: bool | Listener,
    sample: Sample | None = None,
    *,
    profile: bool = False,
    copy: bool = False,
    means: bool = False,
) -> Iterator[tuple[Dataset, Upload]]:
    """A temporary dataset of the preprocessed rows. An error about one is given its place in the input.

    With `profile`, columns that can be described are measured, and with `copy` kept on this side too.
    With `means`, vectors are measured as well.
    """
    roles, dense = reader.roles, not reader.pairs
    profiled = profile and any(feature.kind not in ("vector", "pairs") for feature in reader.features)
    profiled &= not (reader.table.is_matrix and reader.dims > WIDEST_PROFILED_MATRIX)
    needs_means = dense and (roles.standardize or roles.missing == "mean")
    with spool() as origins, spool() as rows:
        with listener(progress) as on_event:
            blocks: Iterable[Block] = reported(reader.blocks(origins.append), on_event)
            if needs_means or roles.categorical:  # no row can be sent before all have been seen
                for block in blocks:
                    rows.append(block)
                blocks = rows
            elif profiled and copy:
                blocks = _copied(blocks, rows)
            preprocessing = _planned(reader)
            moments = Moments(preprocessing.dims) if dense and (profiled or needs_means or means) else None
            blocks = preprocessing.encoded(blocks)
            blocks = moments.watch(blocks) if moments else blocks
            if moments and needs_means:
                for _ in blocks:
                    pass
                blocks = preprocessing.measured(moments, roles.standardize).applied(rows)
            with located_errors(origins, preprocessing.features):
                dataset = client.register(sample.watch(blocks) if sample else blocks)
        try:
            with suppress(DataError):  # rows that need no means may be too large to have them
                preprocessing = (
                    preprocessing.measured(moments, roles.standardize) if moments else preprocessing
                )
            with located_errors(origins, preprocessing.features):
                yield (
                    dataset,
                    Upload(preprocessing, origins, rows if profiled and copy else (), profiled, moments),
                )
        finally:
            with suppress(ClioError):  # it expires anyway
                client.drop(dataset)


def _planned(reader: Input) -> Preprocessing:
    for feature in reader.features:
        if not feature.dims:
            raise DataError(f"column {feature.name!r} has no categories: all its values are missing")
    return Preprocessing(reader.features, named=reader.table.named, id_column=reader.id_column)


def _copied(blocks: Iterable[Block], copy: Spool[Block]) -> Iterator[Block]:
    for block in blocks:
        copy.append(block)
        yield block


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
