"""Narrow rows stay narrow, and give the bits of the same rows as float32."""

import platform
import tracemalloc

import ml_dtypes
import numpy as np
import pytest

import clio_ml as cm
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.resources import Resources
from chimod_server.passes.widen import widened
from clio_client import ClioError, KMeansClient, KMeansParams
from clio_ml._runtime import embedded
from clio_ml.estimators import KMeans
from tests.chimod_server.modules.ml_kmeans.kernels.dense.test_other_cpus import run_as

TYPES = [np.int8, np.uint8, np.int16, np.uint16, np.float16, ml_dtypes.bfloat16]
PARAMS = KMeansParams(5, 3, init="first")


def rows_of(dtype, count=20_001, dims=33):
    """More than one widened block, in a number of bytes that four does not divide."""
    values = np.random.default_rng(0).normal(0, 30, (count, dims)).clip(-127, 127)
    return (values + 128 * (np.dtype(dtype).kind == "u")).astype(dtype)


def same(first, second):
    pairs = ((getattr(first, name), getattr(second, name)) for name in ("centers", "labels", "distances"))
    return first.objective == second.objective and all(a.tobytes() == b.tobytes() for a, b in pairs)


@pytest.mark.parametrize("dtype", TYPES)
def test_every_value_widens_as_numpy_has_it(dtype):
    size = np.dtype(dtype).itemsize
    values = np.arange(256**size + 3).astype(f"u{size}").view(dtype)[None]
    with np.errstate(invalid="ignore"):
        found, expected = widened(values, np.dtype(np.float32)), values.astype(np.float32)
    assert np.array_equal(found, expected, equal_nan=True)
    assert np.array_equal(np.signbit(found), np.signbit(expected))


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 CPU")
def test_a_cpu_with_no_instruction_for_float16():
    script = """
import numpy as np
from chimod_server.passes.widen import widened
values = np.arange(2**16, dtype=np.uint16).view(np.float16)[None]
assert np.array_equal(widened(values, np.dtype(np.float32)), values, equal_nan=True)
"""
    run_as("x86-64", "", script)


@pytest.mark.parametrize("dtype", TYPES)
def test_every_interface_gives_the_bits_of_float32(server, dtype):
    rows = rows_of(dtype)
    expected = cm.fit(rows.astype(np.float32), PARAMS, labels=True)
    with KMeansClient(server.address) as client:
        dataset = client.register(rows, cache_pages=2, page_rows=3001)
        assert (dataset.dtype, dataset.nbytes) == (rows.dtype.name, rows.nbytes)
        for fit, data in (
            (cm.fit, rows),
            (cm.fit, np.asfortranarray(rows)),
            (client.fit, rows),
            (client.fit, dataset),
        ):
            assert same(fit(data, PARAMS, labels=True), expected)
        for centers in expected.centers, expected.centers.astype(np.float64):
            for predict, data in (cm.predict, rows), (client.predict, rows), (client.predict, dataset):
                assert np.array_equal(predict(cm.Model(centers), data).distances, expected.distances)


@pytest.mark.parametrize("later", [np.float32, np.uint8, np.float16])
def test_a_dataset_is_widened_when_a_later_block_needs_it(later):
    rows = np.abs(rows_of(np.int8, 70_001))
    weights = np.random.default_rng(1).random(len(rows))
    with embedded(device="cpu") as client:
        dataset = client.register([rows[:69_000], rows[69_000:-9].astype(later), rows[-9:]], weights=weights)
        assert dataset.dtype == "float32"
        assert same(
            client.fit(dataset, PARAMS, labels=True), cm.fit(rows, PARAMS, weights=weights, labels=True)
        )


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_a_bad_value_is_named(dtype):
    rows = rows_of(dtype)
    rows[19_000, 4] = np.inf
    with embedded(device="cpu") as client:
        for call in lambda: cm.fit(rows, PARAMS), lambda: client.register(rows):
            with pytest.raises(ClioError, match="infinity at row 19000, column 4"):
                call()


def test_a_device_can_read_the_rows_as_they_are():
    rows = rows_of(np.int8)
    with ArraySource(rows, None, Resources()).unwidened().pin(5, 9) as block:
        assert np.shares_memory(block.values, rows[5:9])


def test_the_estimator_makes_no_wide_copy():
    rows = np.random.default_rng(0).integers(-128, 128, (100_000, 128), np.int8)
    estimator = KMeans(4, init=rows[:4], max_iter=2).fit(rows[:100])  # compiles
    tracemalloc.start()
    estimator.fit(rows).predict(rows)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes
