"""What a job costs in copies, waits, allocations and atomics, which the emulator can count."""

import ctypes
from contextlib import closing

import numpy as np
import pytest

from chimod_server.devices.cuda import Gpu
from chimod_server.modules.ml_kmeans.kernels.cuda import assigner, cuda_assigner
from chimod_server.passes.resources import Resources
from chimod_server.passes.steps import finish
from tests import oracle
from tests.chimod_server.modules.ml_kmeans.cases import Case, fit, rows_of, shard_of
from tests.chimod_server.modules.ml_kmeans.kernels.cuda.emulator.compiler import machine
from tests.chimod_server.modules.ml_kmeans.kernels.cuda.trials import assert_fits, assigning
from tests.chimod_server.modules.scattered import run


def counter(name):
    return ctypes.c_long.in_dll(machine(), name)


def costs(twin, job):
    twin.calls.clear()
    twin.uploaded = twin.downloaded = 0
    job()
    return np.array([twin.uploaded, twin.downloaded, twin.calls["stalls"]])


def test_an_iteration_moves_under_a_kibibyte_and_waits_at_most_once(twin, monkeypatch):
    monkeypatch.setattr(assigner, "FUSED_SECONDS", np.inf)
    gpu, rows = Gpu("cuda"), rows_of("noise", 500, 24)
    assert oracle.fit(rows, rows[:20], 6).centers.tolist() != oracle.fit(rows, rows[:20], 7).centers.tolist()
    short, long = (costs(twin, lambda n=n: assert_fits(gpu, Case(rows, 20, n))) for n in (2, 7))
    assert ((long - short) / 5 <= [0, 1024, 1]).all()
    monkeypatch.setattr(assigner, "BURST_SECONDS", 1e9)
    assert costs(twin, lambda: assert_fits(gpu, Case(rows, 20, 7)))[2] == short[2]


def test_a_second_job_of_the_same_shape_allocates_nothing(twin):
    gpu, rows = Gpu("cuda"), rows_of("noise", 200, 24)

    def jobs():
        fit(Case(rows, 20, 2), Resources(device=gpu.share()))
        shard = shard_of(rows, None, Resources(device=gpu.share()))
        with closing(shard), closing(cuda_assigner(shard, rows[:20], False)) as predictor:
            finish(predictor.evaluate(rows[:20], True))

    jobs()
    costs(twin, jobs)
    assert [twin.calls[name] for name in ("malloc", "hostAlloc", "free")] == [0, 0, 0]
    gpu.close()
    assert twin.used == 0
    assert [twin.calls[name] for name in ("streamDestroy", "moduleUnload")] == [2, 1]


def test_atomics_on_few_sums_do_not_grow_with_the_rows(twin):
    def first_pass(count):
        rows = rows_of("noise", count, 24)
        with assigning(Gpu("cuda"), rows, rows[:8]) as assign:
            counter("wide_atomics").value = 0
            assign(rows[:8])
        return counter("wide_atomics").value

    blocks, words = 2, 8 * (24 * 2 + 1)
    assert 0 < first_pass(500) <= first_pass(2000) <= blocks * words


@pytest.mark.parametrize("count", [128, 256], ids=["rows", "centroids"])
def test_the_filter_does_128_flop_for_each_byte_of_either_operand(twin, count):
    centroids = rows_of("noise", 256, 768)
    with assigning(Gpu("cuda"), centroids[:128], centroids) as assign:
        (halves,) = (each for each in twin.allocations.values() if each.size == count * 768 * 2)
        counter("watched_start").value = halves.address
        counter("watched_stop").value = halves.address + halves.size
        counter("products").value = counter("copied_bytes").value = 0
        assign(centroids)
    assert 2 * counter("products").value / counter("copied_bytes").value >= 128


def test_seeding_waits_once_for_many_centres(twin, monkeypatch):
    monkeypatch.setattr("chimod_server.modules.ml_kmeans.seeding.plus_plus.BRIEF_PASS", 0)
    share, rows = Gpu("cuda").share(), rows_of("blobs", 300, 3)

    def seeded(k):
        options = {"k": k, "iters": 1, "init": "kmeans++"}
        found = run(shard_of(rows, None, Resources(device=share)), **options)[0]
        oracle.assert_same(found, run(shard_of(rows), **options)[0])

    few, many = (costs(twin, lambda k=k: seeded(k))[2] for k in (2, 130))
    assert twin.calls["choose_centre"] >= 129
    assert many - few <= 128 / 32


def test_rows_whose_labels_are_proven_are_not_sent(twin):
    rows = rows_of("tight blobs", 3000, 100)
    centroids = rows[np.unique(rows[:, 0].round(-3), return_index=True)[1]][:2]
    with assigning(Gpu("cuda", 1 << 20), rows, centroids) as assign:
        assert costs(twin, lambda: assign(centroids))[0] > rows.nbytes
        assert costs(twin, lambda: assign(centroids + 1))[0] < 0.01 * rows.nbytes
