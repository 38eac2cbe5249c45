"""A model that has been checked, with its module and whatever that keeps from one prediction to the next."""

from contextlib import closing
from copy import copy
from typing import Any

from chimod_server.engine.placement import predict_dtype
from chimod_server.module import Module
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.feature_source import feature_source
from chimod_server.passes.resources import Resources
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import Source
from chimod_server.passes.steps import Steps
from clio_client.contract.backend import check_top
from clio_client.contract.blocks import MAX_CENTROID_VALUES, Block, Csr
from clio_client.contract.columns import in_order
from clio_client.contract.features import features_for
from clio_client.contract.results import Model, Prediction
from clio_client.errors import LimitError

PADDED_VALUE_BYTES = 32  # for each zero that is added to a centre: its copies, and its place in a filter
COLUMN_BYTES = 8  # in the maps between the rows' columns and those in use
SCALED_BYTES = 4 << 20  # larger rows are scaled by a pass, as it reads them


class ReadyModel:
    """Threads may share one. It keeps no reference to the `Model` that it was given."""

    def __init__(self, model: Model, module: Module[Any]) -> None:
        self.model, self.module = copy(model), module
        self.need = module.admit_model(model)  # bytes, for a prediction
        self.prepared = module.prepare(self.model.bare())
        # The same, if it can take a caller's array with no step in between.
        self.for_arrays = self.prepared if model.column_scales is None and not model.preprocessing else None

    def answer_bytes(self, top: int | None) -> int:
        """For each row."""
        return self.module.answer_bytes(self.model) * (top or 1)

    def padding_bytes(self, dims: int, nonzeros: int) -> int:
        """What is needed beyond `need` for sparse rows, to whose columns in use the centres are padded."""
        k, own = self.model.centers.shape
        added = min(dims, 2 * (own + nonzeros)) - own
        if added <= 0:
            return 0
        if k * min(dims, own + nonzeros) > MAX_CENTROID_VALUES:
            raise LimitError(
                f"the rows have {dims:,} columns, and the model {own:,}; padding its {k:,} centres would "
                f"pass the limit of {MAX_CENTROID_VALUES:,} values"
            )
        return int(k * added) * PADDED_VALUE_BYTES + dims * COLUMN_BYTES

    def steps(
        self, block: Block, top: int | None, resources: Resources, first_row: int = 0
    ) -> Steps[Prediction]:
        """`first_row` is where rows count from in errors."""
        model, block = self.model, in_order(block, self.model.columns)
        check_top(top, model)
        if isinstance(block.values, Csr) and not block.values.fixed_width:
            self.padding_bytes(block.values.dims, len(block.values.data))  # refuses too many
        if self.prepared and (model.column_scales is None or block.nbytes <= SCALED_BYTES):
            features = features_for(model, block, first_row).values
            if found := (yield from self.prepared.predict(features, top, resources)):
                return found
        dtype = predict_dtype(model, block.values.dtype)
        source = ArraySource(block.values, None, resources, first_row, dtype)
        return (yield from self.pass_over(source, top, resources, first_row))

    def pass_over(
        self, source: Source, top: int | None, resources: Resources, first_row: int = 0
    ) -> Steps[Prediction]:
        source = yield from feature_source(source, self.model, resources, first_row)
        with closing(Shard(source, resources, first_row)) as rows:
            if self.prepared and (found := (yield from self.prepared.on_card(rows, top))):
                return found
            return (yield from self.module.predictions(rows, self.model, top))
