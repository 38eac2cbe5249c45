"""The card gives the oracle's bits. These run under the emulator, and on a real card in scripts/gpu-check."""

from contextlib import closing

import numpy as np
import pytest

from chimod_server.modules.ml_kmeans import MODULE
from chimod_server.modules.ml_kmeans.kernels.cuda import cuda_assigner, cuda_seeder
from chimod_server.modules.ml_kmeans.kernels.seeding.seeder import CpuSeeder
from chimod_server.passes.resources import FixedBudget, Resources
from chimod_server.passes.steps import finish
from tests import oracle
from tests.chimod_server.modules.ml_kmeans.cases import CASES, KINDS, Case, rows_of, shard_of
from tests.chimod_server.modules.ml_kmeans.kernels.cuda.trials import TRIALS, assert_fits
from tests.chimod_server.modules.scattered import Scattered, run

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


@pytest.mark.parametrize(
    ("kind", "dims", "dtype", "memory"),
    [
        ("blobs", 8, "f4", None),
        ("noise", 33, "f4", MIB),
        ("mixed scales", 6, "f8", MIB),
        ("ties", 3, "f4", None),
    ],
)
def test_seeding_steps_match_the_cpu(open_gpu, kind, dims, dtype, memory):
    rows, rng = rows_of(kind, 2500, dims, dtype), np.random.default_rng(0)
    weights = rng.choice([0, 0.3, 7], len(rows)) if memory else None
    shard = shard_of(rows, weights, Resources(device=open_gpu(memory).share()))
    with closing(shard), closing(cuda_seeder(shard)) as ours, closing(CpuSeeder(shard, None)) as theirs:
        scale = 0.0
        for centres, candidates in ((1, 0), (1, 14), (2, 7), (5, 1)):
            step = rows[:centres], rows[100 : 100 + candidates], scale
            got, known = finish(ours.trial(*step)), finish(theirs.trial(*step))
            assert (got.total, got.peak, got.gains.tolist()) == (
                known.total,
                known.peak,
                known.gains.tolist(),
            )
            scale = 2.0 ** (45 - np.ceil(np.log2(known.peak)))
        targets = np.r_[0, known.total - 1, rng.integers(known.total, size=60)]
        assert ours.locate(targets).tolist() == theirs.locate(targets).tolist()


@pytest.mark.parametrize(
    "options",
    [
        {"init": "kmeans++"},
        {"init": "kmeans++", "metric": "cosine"},
        {"init": "kmeans||", "refine": True, "tol": 0.0},
        {"init": "uniform", "on_empty": "farthest", "center": "median"},
    ],
    ids=lambda options: " ".join(map(str, options.values())),
)
def test_options_give_the_cpus_bits(open_gpu, monkeypatch, options):
    monkeypatch.setattr("chimod_server.modules.ml_kmeans.seeding.plus_plus.BRIEF_PASS", 0)
    rows, device = rows_of("blobs", 500, 24), open_gpu().share()
    mixed = Scattered(rows)  # as a cluster in which only some workers have a card
    for shard in mixed._shards[:2]:
        shard.resources.device = device
    places = shard_of(rows), shard_of(rows, None, Resources(device=device)), mixed
    known, *results = (run(place, k=12, iters=3, **options)[0] for place in places)
    beside_a_card = "cuda" if options["init"] == "kmeans++" else "cpu+cuda"
    assert [result.device for result in results] == [beside_a_card, "cpu+cuda"]
    for result in results:
        oracle.assert_same(result, known)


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
        measure = finish(assigner.evaluate(rows[:9], True))
        with pytest.raises(AssertionError, match="last span"):
            assigner.labels(0, len(rows))
    labels, squares = oracle.nearest(rows, rows[:9])
    assert (measure.labels.tolist(), measure.distances.tobytes()) == (labels.tolist(), squares.tobytes())
