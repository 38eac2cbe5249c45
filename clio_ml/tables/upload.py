"""From the input to a dataset."""

import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import pyarrow as pa

from clio_client import ClioError, Dataset, Event, KMeansClient
from clio_client.contract.blocks import Block
from clio_client.progress import Listener, listener
from clio_ml.tables.input import Input
from clio_ml.tables.preprocessing import Moments, Preprocessing
from clio_ml.tables.sample import Sample
from clio_ml.tables.streams import spool


@contextmanager
def uploaded(
    client: KMeansClient,
    reader: Input,
    progress: bool | Listener,
    sample: Sample | None,
    keep: Callable[[pa.RecordBatch], None] | None = None,
    means: bool = False,
) -> Iterator[tuple[Dataset, Preprocessing]]:
    """A temporary dataset of the rows, filled in and scaled. With `means`, those are always found."""
    rewrite = not reader.pairs and (reader.roles.standardize or reader.roles.missing == "mean")
    moments = Moments(reader.features) if rewrite or (means and not reader.pairs) else None
    with spool() as waiting, listener(progress) as on_event:
        blocks = reported(reader.blocks(keep), on_event)
        if moments:
            blocks = moments.watch(blocks)
        if moments and rewrite:
            for block in blocks:
                waiting.append(block)
            blocks = moments.preprocessing(reader.roles.standardize).applied(waiting)
        dataset = client.register(sample.watch(blocks) if sample else blocks)
    try:
        plain = Preprocessing(reader.features, sparse=bool(reader.pairs))
        yield dataset, moments.preprocessing(reader.roles.standardize) if moments else plain
    finally:
        with suppress(ClioError):  # it expires anyway
            client.drop(dataset)


def reported(blocks: Iterable[Block], on_event: Listener | None) -> Iterator[Block]:
    rows, start = 0, time.monotonic()
    for block in blocks:
        rows += len(block)
        if on_event:
            on_event(Event(rows, 0, time.monotonic() - start, stage="rows read"))
        yield block
