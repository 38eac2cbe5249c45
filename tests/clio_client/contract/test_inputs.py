import tracemalloc

import ml_dtypes
import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp

from clio_client.contract.blocks import Block, Csr
from clio_client.contract.checks import check_block
from clio_client.contract.inputs import in_place, to_blocks
from clio_client.errors import InputError

X = np.arange(24.0).reshape(6, 4) % 5


def csr(data, indices, indptr, dims=4):
    return Csr(np.array(data, np.float64), np.array(indices, np.int32), np.array(indptr, np.int64), dims)


@pytest.mark.parametrize(
    ("data", "dtype"),
    [
        (X, "float64"),
        (np.asfortranarray(X, "float32"), "float32"),
        (np.repeat(X, 2, axis=1)[:, ::2], "float64"),
        (X.astype(">f4"), "float32"),
        (X.astype("float16"), "float16"),
        (X.astype(">i2"), "int16"),
        (X.astype(ml_dtypes.bfloat16), "bfloat16"),
        (X.astype("uint32"), "float64"),
        (X.astype(object), "float64"),
        (X.tolist(), "float64"),
        (list(X), "float64"),
        (np.ma.masked_invalid(X), "float64"),
        (pd.DataFrame(X, dtype="float32"), "float32"),
        (pd.DataFrame(X).astype({0: "Int64", 1: "float32"}), "float64"),
        (sp.csr_matrix(X), "float64"),
        (sp.coo_array(X.astype("int8")), "float32"),
        (sp.dok_array(X), "float64"),
        ([X[:2], X[:0], X[2:].astype("float32")], "float64"),
        ([sp.csc_array(X[:2]), sp.lil_array(X[2:])], "float64"),
        (Block(X), "float64"),
    ],
)
def test_every_form_gives_the_same_rows(data, dtype):
    blocks = list(to_blocks(data, range(6)))
    for block in blocks:
        check_block(block)
        assert block.values.dtype == dtype
    assert np.array_equal(np.concatenate([block.array for block in blocks]), X)
    assert np.concatenate([block.weights for block in blocks]).tolist() == [0, 1, 2, 3, 4, 5]
    assert np.array_equal(Block(in_place(data)[0]).array, X)


@pytest.mark.parametrize("convert", [in_place, lambda *given: list(to_blocks(*given))])
@pytest.mark.parametrize(
    ("data", "weights", "message"),
    [
        ([[1, 2], [3]], None, "row 1 has 1 values, but row 0 has 2"),
        ([], None, "no rows"),
        (X[:0], None, "no rows"),
        (X[:, :0], None, "no columns"),
        ([[1, 2], [3, "4"]], None, "text '4' at row 1, column 1"),
        ([[1, None]], None, "None at row 0, column 1"),
        (X.astype(str), None, "text"),
        (X * 1j, None, "complex"),
        (X[0], None, "two-dimensional"),
        (X[None], None, "two-dimensional"),
        (None, None, "NoneType"),
        ("data.csv", None, "rows of numbers"),
        (np.ma.masked_equal(X, 3), None, "masked value at row 0, column 3"),
        (pd.DataFrame({"a": [1], "city": ["Oslo"]}), None, "column 'city'"),
        (sp.csr_array((1, 2_000_001)), None, "limit is 2,000,000"),
        (csr([1, 1], [2, 2], [0, 0, 2]), None, "column 2 repeats in row 1"),
        (csr([1], [4], [0, 1]), None, "row 0 has column 4"),
        (csr([1], [0], [0, 2, 1]), None, "offsets"),
        ([X, X[:, :3]], None, "row 6 has 3 columns"),
        ([X.astype("float32"), X], None, "float64, but earlier"),
        (X, [1, 2], "2 weights for 6 rows"),
        ([X], np.ones(7), "7 weights for 6 rows"),
        (X, np.ones((6, 1)), "one number a row"),
    ],
)
def test_bad_input_names_its_cause(convert, data, weights, message):
    with pytest.raises(InputError, match=message):
        convert(data, weights)


def test_an_array_is_read_in_place():
    odd = np.asfortranarray(X.astype(">i2"))
    assert in_place(odd)[0] is odd


def test_a_memmap_is_converted_a_little_at_a_time(tmp_path):
    rows = np.memmap(tmp_path / "rows", np.uint8, "w+", shape=(2**18, 64))
    tracemalloc.start()
    count = sum(len(block) for block in to_blocks(rows))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == len(rows)
    assert peak < 10 << 20


def test_unsorted_sparse_rows_are_sorted_in_a_copy():
    ours = csr([1, 2, 3], [3, 0, 1], [0, 2, 3])
    scipys = sp.csr_array(([0.5, 2, 0.5, 3], [3, 0, 3, 1], [0, 3, 4]), shape=(2, 4))
    for matrix in (ours, scipys):
        before = matrix.indices.tolist()
        rows, _ = in_place(matrix)
        assert (rows.indices.tolist(), rows.data.tolist()) == ([0, 3, 1], [2, 1, 3])
        assert matrix.indices.tolist() == before


def test_sparse_pieces_follow_the_non_zeros():
    matrix = sp.vstack([sp.csr_array((500, 300)), sp.csr_array(np.ones((5, 300)))])
    pieces = list(Block(in_place(matrix)[0]).pieces(1200))
    assert [len(piece) for piece in pieces] == [150, 150, 150, 50, 1, 1, 1, 1, 1]
