"""Requests of awkward shapes for any module, drawn from what its params declare."""

import threading
import tracemalloc
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import scipy.sparse

from chimod_server.devices.cpu.thread_pool import CORES
from clio_client import errors
from clio_client.contract.backend import DatasetOptions, FitRequest
from clio_client.contract.inputs import to_blocks

MIB = 1 << 20
# What a job may allocate beyond its account: Python's objects, and scratch space for each thread's block.
# Only the job that has its turn holds that, so it does not add up.
UNCOUNTED_BYTES = 2 * MIB + 4 * MIB * CORES

# Rows, dims, k, and non-zeros in a row if the rows are sparse.
SHAPES = [
    (600_000, 1, 2, None),
    (100_000, 2, 20_000, None),
    (5_000, 3, 5_000, None),
    (40_000, 40, 300, None),
    (1_200, 1_200, 3, None),
    (400, 3_000, 400, None),
    (12, 100_000, 2, None),
    (300, 2_000_000, 2, 3),
    (4_000, 2_000, 500, 2),
    (300_000, 4, 3, 1),
    (6, 200_000, 3, 100_000),
]


@dataclass
class Request:
    rows: object
    weights: object
    page_rows: int | None
    params: object
    labels: bool

    def __str__(self):
        given = {
            name: getattr(value, "shape", value)
            for name, value in vars(self.params).items()
            if value is not getattr(type(self.params), name, None)
        }
        rows = f"{type(self.rows).__name__} {self.rows.shape} {self.rows.dtype}"
        more = f"weighted={self.weights is not None}, page_rows={self.page_rows}, labels={self.labels}"
        return f"{self.params.module} {given} on {rows}, {more}"


class Measured(NamedTuple):
    call: str
    allocated: int
    admitted: int
    request: str

    @property
    def is_within(self):
        return self.allocated <= self.admitted + UNCOUNTED_BYTES


def variants(params):
    """Options that between them take every choice and switch, and give every array."""
    found = [{}]
    for name, option in params.options().items():
        values = {bool: [True], np.ndarray: [np.ndarray]}.get(option.kind, option.choices)
        found += [{name: value} for value in values if value != getattr(params, name)]
    return found


def draw(rng, params, variant, dtypes=("float32", "float64", "int8")):
    """A request with these options, or None if `params` refuses the draw."""
    count, dims, k, nonzeros = SHAPES[rng.integers(len(SHAPES))]
    rows = _rows(rng, count, dims, nonzeros, rng.choice(dtypes))
    options = {
        name: value for name, value in {"k": k, "iters": 2, "seed": 0}.items() if name in params.options()
    }
    arrays = [name for name, option in params.options().items() if option.kind is np.ndarray]
    # An array may be centroids, positions of rows, or a label for each row; and it may not be optional.
    makers = (
        lambda: 1 + rng.random((k, min(dims, 4 * MIB // k)), np.float32),
        partial(np.arange, k),
        lambda: np.arange(count) % k,
    )
    options |= {name: value for name, value in variant.items() if name not in arrays}
    tries = [
        {name: make} for name in [name for name in arrays if name in variant] or arrays for make in makers
    ]
    for extra in tries if variant.keys() & arrays else [{}, *tries]:
        with suppress(errors.InputError):
            made = params(**options, **{name: make() for name, make in extra.items()})
            weights = rng.uniform(1, 2, count) if rng.random() < 0.25 else None
            page_rows = [None, None, count, max(1, count // 2000)][rng.integers(4)]
            return Request(rows, weights, page_rows, made, bool(rng.integers(2)))
    return None


def _rows(rng, count, dims, nonzeros, dtype):
    """Positive, as some metrics need. Floats are sometimes of very different sizes, or mostly equal."""
    values = (1 + 99 * rng.random((count, nonzeros or dims), np.float32)).astype(dtype)
    if values.dtype.kind == "f" and rng.random() < 0.25:
        values[::2] *= 1e-15
    if rng.random() < 0.2:
        values[count // 10 :] = values[0]
    if nonzeros is None:
        return values
    stride = dims // nonzeros
    columns = np.arange(nonzeros) * stride + rng.integers(stride, size=values.shape)
    starts = np.arange(count + 1) * nonzeros
    return scipy.sparse.csr_array((values.ravel(), columns.ravel(), starts), (count, dims))


def measure_calls(runtime, request, seconds):
    """Fit, and predict in several ways. Calls that the runtime refuses are left out."""
    backend, results, measured = runtime.backend(), [], []
    options = DatasetOptions(page_rows=request.page_rows)
    try:
        name = backend.register(to_blocks(request.rows, request.weights), options).name
    except errors.ResourceError:
        return []

    def fit():
        results.append(backend.fit(FitRequest(name, request.params, request.labels)))

    def predict(rows, top=None):
        for _ in backend.predict(results[0].model, rows, top=top):
            pass

    some = request.rows[: max(1, MIB // 4 // request.rows.shape[1])]
    wide_row = scipy.sparse.csr_array(([1.0], [1_999_999], [0, 1]), (1, 2_000_000), np.float32)
    unpadded = [_of_any_width(block) for block in to_blocks(wide_row)]
    calls = {
        "fit": fit,
        "predict a dataset": partial(predict, name),
        "predict rows": partial(predict, list(to_blocks(some))),
        "predict the nearest few": partial(predict, name, top=2),
        "predict a row wider than the model": partial(predict, unpadded),
    }
    try:
        for call, run in calls.items():
            if (results or run is fit) and (figures := _measured_warm(runtime, run, seconds)):
                measured.append(Measured(call, *figures, str(request)))
    finally:
        backend.drop(name)
    return measured


def _of_any_width(block):
    """As a table of key:value pairs gives its rows, which a model is padded to meet."""
    return replace(block, values=replace(block.values, fixed_width=False))


def _measured_warm(runtime, run, seconds):
    """Compiling allocates too, so an excess counts only if it is there again on later tries."""
    for _ in range(4):
        figures = _measured(runtime, run, seconds)
        if figures is None or figures[0] <= figures[1] + UNCOUNTED_BYTES:
            break
    return figures


def _measured(runtime, run, seconds):
    """The most that `run` allocates and the most that the ledger counts for it; None if it is refused."""
    pool, admitted = runtime.ledger.pool, [0]

    def charge(share, nbytes):
        type(pool).charge(pool, share, nbytes)
        admitted.append(share.charged)

    def cancel():
        for job in runtime.scheduler.jobs():
            runtime.scheduler.cancel(job)

    timer = threading.Timer(seconds, cancel)
    with (
        mock.patch.object(pool, "charge", charge),
        mock.patch("chimod_server.devices.cpu.memory.MOST_KEPT", 0),
    ):
        timer.start()
        tracemalloc.start()  # which sees NumPy's arrays and Numba's
        try:
            with suppress(errors.JobCancelledError):
                run()
            return tracemalloc.get_traced_memory()[1], max(admitted)
        except errors.InputError, errors.ResourceError:
            return None
        finally:
            tracemalloc.stop()
            timer.cancel()
