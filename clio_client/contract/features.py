"""From the rows that a caller has to the rows that a model's centres are among."""

import numpy as np

from clio_client.contract.blocks import Array, Block, Csr
from clio_client.contract.columns import in_order
from clio_client.contract.results import Model
from clio_client.errors import DataError, LimitError


def features_for(model: Model, block: Block, first_row: int = 0) -> Block:
    """The model's columns, in its order and scaling: for `model.bare()`. Errors count from `first_row`."""
    block = in_order(block, model.columns)
    values = block.values
    if isinstance(values, Csr):
        check_applicable(model, values.dims, sparse=True, fixed_width=values.fixed_width)
        return block
    check_applicable(model, values.shape[1], sparse=False, fixed_width=True)
    if model.column_scales is None:
        return block
    return Block(_scaled(values, model, first_row), block.weights, block.columns)


def check_applicable(model: Model, dims: int, sparse: bool, fixed_width: bool) -> None:
    """Refuse rows of this form, unless `predict` can do all that the model asks."""
    if model.preprocessing:
        raise DataError(
            "the model's columns come from steps that predict cannot apply "
            f"({', '.join(model.preprocessing)}); use predict_table or `clio predict`"
        )
    if fixed_width and dims != model.centers.shape[1]:
        shape = model.centers.shape
        raise DataError(f"the model has {shape[1]} columns (shape {shape}), but the data has {dims}")
    if sparse and model.column_scales is not None:
        raise DataError("the model standardizes its columns, which sparse rows cannot hold; pass dense rows")


def _scaled(values: Array, model: Model, first_row: int) -> Array:
    assert model.column_means is not None
    assert model.column_scales is not None
    scaled = values.astype(np.float64, order="C")
    try:
        with np.errstate(over="raise", under="ignore", invalid="ignore"):
            scaled -= model.column_means
            scaled /= model.column_scales
    except FloatingPointError:
        row, column = np.argwhere(np.isinf(scaled))[0]
        place = f"row {first_row + row}, column {column}"
        raise LimitError(f"the value at {place} overflows float64 under the model's scaling") from None
    return scaled
