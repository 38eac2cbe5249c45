import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given, settings
from hypothesis import strategies as st

from chimod_server.storage.eviction import Pool
from chimod_server.storage.layout import Form
from chimod_server.storage.page_cache import Counts, PageCache
from chimod_server.storage.page_files import PageWriter, read_layout
from clio_client.contract.blocks import Block, Csr
from clio_client.errors import StorageError

ROWS = np.arange(4000, dtype=np.float32).reshape(1000, 4)


@contextmanager
def cached(folder, blocks, page_rows=10, most=None, spare=2, pool=None):
    form, pool = Form.of(blocks[0]), pool or Pool(1 << 30)
    writer = PageWriter(folder.joinpath, form, page_rows, 100, 400)
    for block in blocks:
        writer.append(block)
    layout = read_layout(folder.joinpath, form, writer.finish(enough_pages=5).checksum, "the rows")
    cache = PageCache(folder.joinpath, layout, "the rows", pool, pool.share(""), most or layout.pages, spare)
    cache.open()
    try:
        yield cache
    finally:
        cache.close()


def scan(cache, want=10**9):
    """Copies of the blocks of one pass, and what it cost."""
    counts, blocks, start, end = Counts(), [], 0, cache.layout.rows[-1]
    cache.grow(counts)
    while start < end:
        stop = cache.cut(start, min(want, end - start), min(want, end - start))
        with cache.pin(start, stop, counts) as block:
            blocks.append(Block(block.array.copy(), None if block.weights is None else block.weights.copy()))
        start = stop
    return blocks, counts


@settings(max_examples=120, derandomize=True, deadline=None, database=None)
@given(
    n=st.integers(1, 200),
    density=st.sampled_from([None, 0, 0.05, 0.6]),
    dtype=st.sampled_from([np.float32, np.float64]),
    weighted=st.booleans(),
    step=st.integers(1, 90),
    page_rows=st.none() | st.integers(1, 50),
    most=st.none() | st.integers(1, 8),
    want=st.integers(1, 300),
)
def test_rows_come_back_as_they_went_in(n, density, dtype, weighted, step, page_rows, most, want):
    rng = np.random.default_rng(n)
    values = dense = rng.normal(size=(n, 7)).astype(dtype)
    if density is not None:
        dense *= rng.random(dense.shape) < density
        sparse = scipy.sparse.csr_array(dense)
        values = Csr(sparse.data, sparse.indices, sparse.indptr.astype(np.int64), 7)
    whole = Block(values, rng.random(n) if weighted else None)
    pieces = [whole[start : start + step] for start in range(0, n, step)]
    with tempfile.TemporaryDirectory() as folder, cached(Path(folder), pieces, page_rows, most, 1) as cache:
        for _ in range(2):
            blocks, _ = scan(cache, want)
            assert np.array_equal(np.concatenate([block.values for block in blocks]), dense)
            if weighted:
                assert np.array_equal(np.concatenate([block.weights for block in blocks]), whole.weights)


@pytest.mark.parametrize(("most", "later_faults"), [(100, 0), (99, 3), (10, 92), (2, 100)])
def test_repeated_scans_hit_every_page_that_is_kept(tmp_path, most, later_faults):
    with cached(tmp_path, [Block(ROWS)], most=most) as cache:
        first, second = scan(cache)[1], scan(cache)[1]
    assert (first.faults, first.evicts) == (100, 100 - most)
    assert (second.faults, second.evicts) == (later_faults, later_faults)


@pytest.mark.parametrize(("rows", "pages"), [(100, 17), (101, 5)])
def test_pages_are_large_once_there_are_enough_of_them(tmp_path, rows, pages):
    with cached(tmp_path, [Block(ROWS[:rows])], page_rows=None) as cache:
        assert cache.layout.pages == pages
    assert sorted(path.name for path in tmp_path.iterdir()) == ["pages", "values"]


def test_kept_pages_make_one_block(tmp_path):
    with cached(tmp_path, [Block(ROWS)]) as cache:
        scan(cache)
        assert len(scan(cache)[0]) == 1


def test_many_threads_share_one_frame(tmp_path):
    def first_value(page):
        with cache.pin(10 * page, 10 * page + 10, Counts()) as block:
            return block.values[0, 0]

    with cached(tmp_path, [Block(ROWS)], most=1, spare=1) as cache, ThreadPoolExecutor(6) as threads:
        pages = list(itertools.chain(*[range(100)] * 5))
        assert list(threads.map(first_value, pages)) == [40 * page for page in pages]


def test_eviction_spares_rows_that_are_pinned_or_already_cut(tmp_path):
    pool = Pool(1 << 20)
    with cached(tmp_path, [Block(ROWS)], pool=pool) as cache:
        scan(cache)
        stop = cache.cut(500, 500, 500)
        with cache.pin(0, 500, Counts()) as block:
            pool.charge(pool.share(""), pool.limit)
            assert np.array_equal(block.values, ROWS[:500])
        with cache.pin(500, stop, Counts()) as block:
            assert np.array_equal(block.values, ROWS[500:])
        pool.charge(pool.share(""), -pool.limit)
        assert scan(cache)[1].faults == 100


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:8000] + b"\xff" + data[8001:], "page 50 of the rows.*checksum"),
        (lambda data: data[160:320] + data[:160] + data[320:], "page 0 of the rows.*checksum"),
        (lambda data: data[:-1], "page 99 of the rows.*cut short"),
    ],
)
def test_a_damaged_page_is_an_error_every_time(tmp_path, damage, message):
    with cached(tmp_path, [Block(ROWS)]) as cache:
        (tmp_path / "values").write_bytes(damage((tmp_path / "values").read_bytes()))
        for _ in range(2):
            with pytest.raises(StorageError, match=message):
                scan(cache)
