import array
import sys
from types import SimpleNamespace

import dask.dataframe
import ml_dtypes
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.sparse as sp

from clio_client.contract.inputs import to_blocks, whole_block
from clio_client.errors import ClioWarning, DataError

X = np.arange(24, dtype=np.float32).reshape(6, 4)
FIXED = pa.FixedSizeListArray.from_arrays(X.reshape(-1), 4)
LISTS = FIXED.cast(pa.list_(pa.float32()))


@pytest.mark.parametrize(
    "column",
    [
        FIXED,
        LISTS,
        pa.chunked_array([FIXED]),
        pa.table({"embedding": LISTS}),
        pa.FixedShapeTensorArray.from_numpy_ndarray(X),
        pd.Series(FIXED, dtype=pd.ArrowDtype(FIXED.type)),
        pl.Series(FIXED),
        pl.DataFrame({"embedding": LISTS}),
    ],
    ids=lambda column: type(column).__name__,
)
def test_a_column_of_vectors_is_read_in_place(column):
    block = whole_block(column)
    assert (block.values.tolist(), block.values.dtype, block.columns) == (X.tolist(), X.dtype, None)
    assert np.shares_memory(block.values, X)
    assert whole_block(column[2:5]).values.tolist() == X[2:5].tolist()


@pytest.mark.parametrize(
    "column",
    [
        pd.Series(list(X), index=list("abcdef")),
        pd.Series(X.tolist()),
        pd.Series(list(X)).to_numpy(),
        pd.DataFrame({"embedding": list(X)}),
        pa.chunked_array([LISTS[:2], LISTS[:0], LISTS[2:]]),
        pa.table({"embedding": LISTS}).to_batches(4),
        [LISTS[:2], pl.Series(LISTS[2:3]), pd.Series(list(X[3:]))],
        pd.Series([array.array("f", row) for row in X]),
        pl.concat([pl.Series(LISTS[:2]), pl.Series(LISTS[2:])], rechunk=False),
    ],
    ids=lambda column: type(column).__name__,
)
def test_vectors_in_other_layouts_are_copied(column):
    assert np.concatenate([block.values for block in to_blocks(column)]).tolist() == X.tolist()


@pytest.mark.parametrize("make", [pd.Series, pa.array, pl.Series])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([[1.0, 2.0], [3.0], [4.0, 5.0, 6.0]], "row 1 has 1 values, but row 0 has 2"),
        ([[1.0, 2.0], None], "row 1 is missing"),
        ([["a"], ["b"]], "text"),
        ([[], []], "no columns"),
    ],
)
def test_bad_vectors_name_their_cause(make, rows, message):
    with pytest.raises(DataError, match=message):
        whole_block(make(rows))


@pytest.mark.parametrize("make", [pd.DataFrame, pa.table, pl.DataFrame])
def test_a_table_gives_its_names_and_refuses_what_is_no_number(make):
    block = whole_block(make({"b": [True, False], "a": [0.5, 2]}))
    assert (block.values.tolist(), block.columns) == ([[1, 0.5], [0, 2]], ("b", "a"))
    with pytest.raises(DataError, match="column 'e' holds vectors, beside other columns"):
        whole_block(make({"id": [1, 2], "e": [[1.0], [2.0]]}))
    with pytest.raises(DataError, match=r"column 'city' .* 'Oslo' at row 0"):
        whole_block(make({"id": [1], "city": ["Oslo"]}))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pd.Series(["[1, 2]"]), r"the text '\[1, 2\]' at row 0"),
        (pd.Series([sp.csr_array(X[:1])] * 2), "must hold real numbers"),
        (pd.DataFrame(X).to_records(), "must hold real numbers"),
        (iter(X), "if those are rows, pass a list"),
    ],
)
def test_only_plain_numbers_are_told_to_reshape(data, message):
    with pytest.raises(DataError, match=message):
        whole_block(data)


def test_a_missing_category_is_not_cast_to_an_integer():
    frame = pd.DataFrame({"a": pd.Categorical([1, None], np.int32([1])), "b": np.int32([1, 2])})
    assert np.isnan(whole_block(frame).values[1, 0])


def test_an_index_that_pandas_stored_is_no_feature():
    table = pa.table(pd.DataFrame(X, index=[9, 7, 1, 4, 3, 0], columns=list("abcd")))
    for given in table, pl.DataFrame(table):
        assert (whole_block(given).values.tolist(), whole_block(given).columns) == (X.tolist(), tuple("abcd"))


@pytest.mark.parametrize(
    "make",
    [
        np.array,
        lambda rows: pd.DataFrame(rows).assign(more=0.5),
        lambda rows: pl.DataFrame(rows, {"wide": pl.Int128}, orient="row"),
        lambda rows: [[*row, 0.5] for row in rows],
        lambda rows: np.array(rows, object),
    ],
)
def test_whole_numbers_that_rounding_makes_equal_are_not_passed_over(make):
    close = [[2**60], [2**60 + 50], [2**60 + 100]]
    with pytest.raises(DataError, match="rounding to float64"):
        whole_block(make(close))
    with pytest.warns(ClioWarning, match="rounding to float64"):
        whole_block(make([[0], *close]))
    assert len(whole_block(make([[2**60 + 1], [2**60 + 10**9]]))) == 2


@pytest.mark.parametrize("make", [pd.DataFrame, pa.table, pl.DataFrame])
def test_names_are_never_patterns_and_times_are_not_numbers(make):
    table = make({"^a.*$": [1], "ab": [2], "*": [3], "at": np.array(["2024-01-01"], "datetime64[ns]")})
    assert whole_block(table, columns=("*", "^a.*$")).values.tolist() == [[3, 1]]
    with pytest.raises(DataError, match="column 'at' must hold real numbers"):
        whole_block(table)


def test_a_lazy_frame_keeps_its_names():
    frame = dask.dataframe.from_pandas(pd.DataFrame(X, columns=list("abcd")), npartitions=2)
    assert whole_block(frame, columns=("d", "a")).values.tolist() == X[:, [3, 0]].tolist()


class Tensor:
    """As PyTorch's, which NumPy can read only without gradients and in a type that it knows."""

    def __init__(self, array, requires_grad=False):
        self.array, self.requires_grad, self.dtype = array, requires_grad, f"torch.{array.dtype}"

    def detach(self):
        return Tensor(self.array)

    def cpu(self):
        return self

    def view(self, dtype):
        return Tensor(self.array.view(dtype), self.requires_grad)

    def numpy(self, *_, **__):
        assert not self.requires_grad
        assert self.dtype != "torch.bfloat16"
        return self.array

    __array__ = numpy


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_tensors_are_rows(monkeypatch, dtype):
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(int16=np.int16))
    for given in Tensor(X.astype(dtype), True), [Tensor(row, True) for row in X.astype(dtype)]:
        rows = whole_block(given).values
        assert (rows.dtype, rows.tolist()) == (dtype, X.tolist())


@pytest.mark.parametrize("dtype", [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4])
def test_other_small_types_become_float32(dtype):
    (block,) = to_blocks((X % 4).astype(dtype))
    assert (block.values.dtype, block.values.tolist()) == (np.float32, (X % 4).tolist())
