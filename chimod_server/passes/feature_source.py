"""Any source's rows as a model needs them: its columns, in its order and scaling."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from chimod_server.passes.description import described
from chimod_server.passes.resources import Resources
from chimod_server.passes.source import Source
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Block
from clio_client.contract.columns import positions_of
from clio_client.contract.features import check_applicable, features_for
from clio_client.contract.results import Model, Stats

BLOCK_VALUES = 1 << 17  # the most that are converted at once


def feature_source(source: Source, model: Model, resources: Resources, first_row: int = 0) -> Steps[Source]:
    """The source itself, if its rows will do as they are. Refuses those that the model cannot take."""
    info = source.info
    positions, sparse = positions_of(model.columns, info.columns), info.nonzeros is not None
    dims = info.dims if positions is None else len(positions)
    check_applicable(model, dims, sparse, info.fixed_width or not sparse)
    if positions is None and model.column_scales is None:
        return source
    features = _Features(source, model, first_row)
    features.info = yield from described(features, resources, first_row)
    return features


class _Features(Source):
    def __init__(self, source: Source, model: Model, first_row: int) -> None:
        self._source, self._model, self._first_row = source, model, first_row
        self._most = max(1, BLOCK_VALUES // source.info.dims)
        self.info, self.max_pins = source.info, source.max_pins

    @property
    def stats(self) -> Stats:
        return self._source.stats

    def cut(self, start: int, want: int, most: int) -> int:
        return self._source.cut(start, min(want, self._most), min(most, self._most))

    @contextmanager
    def pin(self, start: int, stop: int) -> Iterator[Block]:
        with self._source.pin(start, stop) as block:
            named = replace(block, columns=self._source.info.columns)
            yield features_for(self._model, named, self._first_row + start)
