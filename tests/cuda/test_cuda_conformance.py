"""The card gives the oracle's bits. These run under the emulator, and on a real card in scripts/gpu-check."""

from contextlib import closing

import numpy as np
import pytest

from chimod_server.modules.ml_kmeans import MODULE
from chimod_server.modules.ml_kmeans.kernels.cuda import cuda_assigner
from chimod_server.passes.resources import FixedBudget, Resources
from chimod_server.passes.steps import finish
from tests import oracle
from tests.cuda.trials import TRIALS, assert_fits
from tests.ml_kmeans.cases import CASES, KINDS, Case, rows_of, shard_of

MIB = 1 << 20


@pytest.mark.parametrize("name", CASES)
def test_case(open_gpu, name):
    assert_fits(open_gpu(), CASES[name])


@pytest.mark.parametrize("name", TRIALS)
def test_trial(open_gpu, name):
    TRIALS[name](open_gpu)


def test_probe_passes_in_the_least_memory(open_gpu):
    gpu = open_gpu(MIB, [MODULE().probe])
    gpu.start()
    assert gpu.names == ("cpu", "cuda")
    assert gpu.memory()["device_used"] == 0


@pytest.mark.parametrize("seed", range(40))
def test_drawn_case(open_gpu, seed):
    rng = np.random.default_rng(seed)
    n, dims = int(rng.integers(1, 600)), int(rng.choice([1, 2, 3, 16, 63, 64, 65, 128, 129]))
    rows = rows_of(KINDS[seed % len(KINDS)], n, dims, np.float64, seed)
    rows = (rows + rng.choice([0, 0, 100, 1e6])) * rng.choice([1, 1, 1e-20, 1e-9, 1e9, 1e20])
    weights = rng.exponential(size=n) if seed % 3 == 0 else None
    k = int(rng.integers(1, min(n, 140 if dims < 60 else 30) + 1))
    case = Case(rows.astype(rng.choice(["f4", "f8"])), k, 3, weights)
    assert_fits(open_gpu(rng.choice([None, 2 * MIB])), case)


@pytest.mark.parametrize("spare", [0, 1 << 30])
def test_labels_that_do_not_fit_on_the_card(open_gpu, spare):
    rows = rows_of("blobs", 45_000, 2)
    resources = Resources(FixedBudget(spare), device=open_gpu(MIB).share())
    with (
        closing(shard_of(rows, None, resources)) as shard,
        closing(cuda_assigner(shard, rows[:3], True)) as assigner,
    ):
        before = np.full(len(rows), -1)
        for centroids in (rows[:3], rows[3:6]):
            labels = oracle.nearest(rows, centroids)[0]
            totals = finish(assigner.assign(centroids))
            assert (totals.moved, totals.scored) == ((labels != before).sum(), 3 * len(rows))
            assert totals.counts.tolist() == np.bincount(labels).tolist()
            assert assigner.labels(7, 40_000).tolist() == labels[7:40_000].tolist()
            before = labels
    assert resources.budget.spare == spare


def test_one_measure_streams_and_keeps_nothing(open_gpu):
    rows = rows_of("blobs", 3000, 100)
    resources = Resources(device=open_gpu(MIB).share())
    with (
        closing(shard_of(rows, None, resources)) as shard,
        closing(cuda_assigner(shard, rows[:9], False)) as assigner,
    ):
        measure = finish(assigner.measure(rows[:9], True))
    labels, squares = oracle.nearest(rows, rows[:9])
    assert (measure.labels.tolist(), measure.distances.tobytes()) == (labels.tolist(), squares.tobytes())
