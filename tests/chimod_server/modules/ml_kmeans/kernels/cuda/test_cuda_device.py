"""Choosing the card, and what a pass costs in memory, copies, launches and waits."""

import logging
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from chimod_server.devices.cuda import Gpu
from chimod_server.devices.cuda import gpu as choosing
from chimod_server.devices.cuda.program import Text
from chimod_server.modules.ml_kmeans import MODULE
from chimod_server.modules.ml_kmeans.kernels.cuda import cuda_assigner, launches
from chimod_server.passes.resources import Resources
from chimod_server.passes.steps import finish
from clio_client.errors import DeviceError, ParamsError, ResourceError, StorageError
from tests import oracle
from tests.chimod_server.modules.ml_kmeans.cases import CASES, Case, fit, rows_of, shard_of
from tests.chimod_server.modules.ml_kmeans.kernels.cuda.trials import assert_fits, assigning

MIB = 1 << 20
SMALL = CASES["odd width"]
WIDE_ROWS = rows_of("blobs", 1000, 256)  # 1 MB


def device_of(gpu, case=SMALL):
    return fit(case, Resources(device=gpu.share())).device


def one_pass(share, key, rows=WIDE_ROWS):
    shard = shard_of(rows, None, Resources(device=share))
    shard.source.cache_key = key
    with closing(shard), closing(cuda_assigner(shard, rows[:2], True)) as made:
        assert (
            finish(made.assign(rows[:2])).counts.tolist()
            == np.bincount(oracle.nearest(rows, rows[:2])[0]).tolist()
        )


def in_use(twin, gpu):
    return twin.used - gpu.memory()["device_idle"]


def uploaded(twin, run, *args):
    """In whole copies of WIDE_ROWS."""
    before = twin.uploaded
    run(*args)
    return (twin.uploaded - before) / WIDE_ROWS.nbytes


def test_auto_opens_the_card_only_for_work_that_pays(twin, monkeypatch):
    gpu = Gpu("auto")
    assert (device_of(gpu), twin.calls) == ("cpu", {})
    monkeypatch.setattr(choosing, "LINK_SPEED", np.inf)
    monkeypatch.setattr(choosing, "WORTH_USING", 0)
    assert device_of(gpu) == "cpu"
    gpu.start()
    assert device_of(gpu) == "cuda"
    assert fit(SMALL, Resources(device=gpu.share("small", 1000))).device == "cpu"


def test_auto_without_a_driver_imports_nothing():
    code = """
import ctypes, sys
from chimod_server.devices.cuda import Gpu
def missing(name): raise OSError(name)
ctypes.CDLL, gpu = missing, Gpu()
gpu.start()
print(gpu.names, [name for name in sys.modules if name == "cupy" or name.endswith("cuda.card")])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "('cpu',) []\n"


def test_cpu_never_touches_the_card(twin):
    gpu = Gpu("cpu")
    gpu.start()
    assert (device_of(gpu), gpu.names, gpu.memory(), twin.calls) == ("cpu", ("cpu",), {}, {})


@pytest.mark.parametrize("trouble", ["probe", "old card", "no CuPy"])
def test_an_unusable_card(emulate, monkeypatch, caplog, trouble):
    twin = emulate(major=7 if trouble == "old card" else 9)
    reason = {"probe": "probe failed", "old card": "sm_70", "no CuPy": r"clio-ml[cuda12]"}[trouble]
    monkeypatch.setattr("chimod_server.modules.ml_kmeans.kernels.error.tensor_cores", lambda _: 2.0**-30)
    if trouble == "no CuPy":
        monkeypatch.setitem(sys.modules, "cupy.cuda", None)
    gpu = Gpu("auto", None, [MODULE().probe])
    with caplog.at_level(logging.WARNING):
        gpu.start()
    assert reason in caplog.text
    assert (gpu.names, twin.used) == (("cpu",), 0)
    with pytest.raises(DeviceError) as refusal:
        Gpu("cuda", None, [MODULE().probe]).start()
    assert reason in str(refusal.value)


def test_bad_options():
    with pytest.raises(ParamsError, match="auto, cpu, cuda"):
        Gpu("gpu")
    with pytest.raises(ParamsError, match="at least 1MiB"):
        Gpu("cuda", 1000)


def test_a_forked_child_leaves_the_card_alone(twin, monkeypatch):
    monkeypatch.setattr(choosing, "WORTH_USING", 0)
    auto, cuda = Gpu("auto"), Gpu("cuda")
    auto.start()
    cuda.start()
    monkeypatch.setattr(os, "getpid", lambda: 1 << 30)
    assert device_of(auto) == "cpu"
    with pytest.raises(DeviceError, match="fork"):
        device_of(cuda)


def test_auto_leaves_rows_to_the_cpu_if_the_link_would_lose(twin):
    gpu, rows = Gpu("auto", 64 * MIB), 1 << 30
    gpu.start()

    def on_card(k, passes, nbytes=rows):
        demand = choosing.Demand(k * rows / 4, rows=nbytes, passes=passes, threads=16)
        return gpu.share().card_for(demand) is not None

    assert [on_card(8, 10), on_card(8, 10, 32 * MIB), on_card(4096, 10), on_card(4096, 1)] == [
        False,
        True,
        True,
        True,
    ]


def test_pages_stay_cached_until_their_dataset_is_dropped(twin):
    gpu = Gpu("cuda", 8 * MIB)
    assert uploaded(twin, one_pass, gpu.share(), ("a",)) == pytest.approx(1, abs=0.01)
    assert uploaded(twin, one_pass, gpu.share(), ("a",)) < 0.01
    assert uploaded(twin, one_pass, gpu.share(), ("a", "doubled"), 2 * WIDE_ROWS) > 0.99
    assert gpu.memory()["device_pages"] == in_use(twin, gpu) > 2 * WIDE_ROWS.nbytes
    gpu.drop("a")
    assert gpu.memory()["device_used"] == twin.used == 0


def test_repeated_scans_keep_a_fixed_part_and_idle_datasets_give_way(twin):
    gpu, rows = Gpu("cuda", MIB), np.tile(WIDE_ROWS, (2, 1))
    twin.memory = int(MIB / 0.9) + 1
    for key in ("a", "b"):
        sent = [uploaded(twin, one_pass, gpu.share(), (key,), rows) for _ in range(3)]
        assert sent[0] > 1.99
        assert max(sent[1:]) < 1.35
        assert twin.used <= MIB


def test_a_tenant_keeps_to_its_quota(twin):
    gpu = Gpu("cuda", 8 * MIB)
    one_pass(gpu.share("ann", MIB // 2), ("a",))
    assert 0 < in_use(twin, gpu) <= MIB // 2
    with pytest.raises(ResourceError, match="the tenant's quota"):
        fit(Case(WIDE_ROWS, 200), Resources(device=gpu.share("ann", MIB // 2)))


def test_out_of_memory_evicts_and_retries_and_then_fails_one_job(twin):
    gpu = Gpu("cuda", 2 * MIB)
    one_pass(gpu.share(), ("a",))
    twin.memory = twin.used  # another program takes the rest of the card
    assert_fits(gpu, Case(WIDE_ROWS, 3, 1))
    for k, reason in ((50, "CUDA is out of memory"), (1000, "the limit leaves")):
        twin.memory = MIB // 2 if k == 50 else 1 << 30
        with pytest.raises(ResourceError, match=reason):
            fit(Case(np.tile(WIDE_ROWS, 2), k), Resources(device=gpu.share()))
        assert gpu.memory()["device_used"] == in_use(twin, gpu) == 0
    assert_fits(gpu, SMALL)


def test_a_page_that_cannot_be_read_is_not_cached(twin, monkeypatch):
    gpu = Gpu("cuda", 2 * MIB)
    shard = shard_of(WIDE_ROWS, None, Resources(device=gpu.share()))
    shard.source.cache_key, pin = ("a",), shard.source.pin

    def failing(start, stop):
        if stop > 500:
            raise StorageError("unreadable")
        return pin(start, stop)

    monkeypatch.setattr(shard.source, "pin", failing)
    with (
        closing(shard),
        closing(cuda_assigner(shard, WIDE_ROWS[:2], True)) as made,
        pytest.raises(StorageError),
    ):
        finish(made.assign(WIDE_ROWS[:2]))
    assert 0.5 < uploaded(twin, one_pass, gpu.share(), ("a",)) < 0.9
    gpu.drop("a")
    assert twin.used == 0


def test_jobs_take_turns_within_a_pass_and_evict_each_other(twin, monkeypatch):
    monkeypatch.setattr(launches, "LEAST_SPAN", 10)
    monkeypatch.setattr(launches, "SPAN_WORK", 0)
    gpu = Gpu("cuda", MIB)

    def job(seed):
        case = Case(rows_of("blobs", 400, 256, seed=seed), 2, 2)
        result = fit(case, Resources(deadline=0, device=gpu.share(str(seed))))
        oracle.assert_same(result, oracle.fit(case.rows, case.rows[:2], 2))

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(job, range(3)))
    assert in_use(twin, gpu) == 0


def test_jobs_that_wait_hold_no_frames(twin):
    share = Gpu("cuda", MIB).share()
    shards = [shard_of(WIDE_ROWS + job, None, Resources(deadline=0, device=share)) for job in range(6)]
    passes = [
        cuda_assigner(shard, WIDE_ROWS[:2] + job, True).assign(WIDE_ROWS[:2] + job)
        for job, shard in enumerate(shards)
    ]
    for _ in range(6):  # six jobs' frames would be more than the limit
        for steps in passes:
            next(steps)
    for job, steps in enumerate(passes):
        labels = oracle.nearest(WIDE_ROWS + job, WIDE_ROWS[:2] + job)[0]
        assert finish(steps).counts.tolist() == np.bincount(labels).tolist()


def test_a_sticky_fault_is_reported_once_and_ends_all_use(twin):
    faults = []
    gpu = Gpu("cuda", on_fault=faults.append)
    with assigning(gpu, SMALL.rows, SMALL.rows[:3]) as assign:
        twin.fault = 700
        with pytest.raises(DeviceError, match="faulted"):
            assign(SMALL.rows[:3])
    with pytest.raises(DeviceError, match="faulted"):
        device_of(gpu)
    assert faults == [gpu.fault]
    assert gpu.memory()["device_used"] == 0


def test_a_job_that_outlives_the_card_fails_and_frees_its_memory(twin):
    gpu = Gpu("cuda")
    with assigning(gpu, SMALL.rows, SMALL.rows[:3]) as assign:
        gpu.close()
        with pytest.raises(DeviceError, match="closed"):
            assign(SMALL.rows[:3])
    assert twin.used == 0


def test_a_damaged_cubin_on_disk_is_compiled_again(twin, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert_fits(Gpu("cuda"), SMALL)
    [kept] = (tmp_path / "clio-ml" / "cuda").iterdir()
    whole = kept.read_bytes()
    kept.write_bytes(whole[:1000])
    assert_fits(Gpu("cuda"), SMALL)
    assert kept.read_bytes() == whole


def test_records_are_checked():
    text = Text(launches.SOURCE, np.dtype(np.float32))
    floats = launches.DeviceArray(16, (1,), np.dtype(np.float32))
    for fields in ({"distances": floats}, {"distances": 1.0}, {"distances": None, "extra": 1}):
        with pytest.raises(TypeError):
            text.record("Output", accumulator=None, **fields)
