import os

import pytest

from chimod_server.devices.cpu.machine import usable_cores, usable_memory

MIB, CORES = 1 << 20, 64
MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


@pytest.mark.parametrize(
    ("groups", "files", "memory", "cores"),
    [
        pytest.param("", {}, MEMORY, CORES, id="no control groups"),
        pytest.param("0::/", {"memory.max": "max", "cpu.max": "max 100000"}, MEMORY, CORES, id="no limits"),
        pytest.param("0::/", {"memory.max": MIB, "cpu.max": "150000 100000"}, MIB, 2, id="container"),
        pytest.param(
            "0::/slurm/job:7/step",
            {
                "slurm/job:7/memory.max": 3 * MIB,
                "slurm/job:7/step/memory.max": "max",
                "slurm/other/memory.max": MIB,
                "slurm/cpu.max": "400000 100000",
                "slurm/job:7/step/cpu.max": "800000 100000",
            },
            3 * MIB,
            4,
            id="nested",
        ),
        pytest.param("0::/unit", {"unit/memory.high": MIB}, MIB, CORES, id="throttled"),
        pytest.param(
            "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc\n1:name=systemd:/",
            {
                "memory/memory.limit_in_bytes": 2 * MIB,
                "cpu,cpuacct/cpu.cfs_quota_us": 5000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
            },
            2 * MIB,
            1,
            id="version 1 container",
        ),
        pytest.param(
            "4:memory:/\n2:cpu:/",
            {
                "memory/memory.limit_in_bytes": 9223372036854771712,
                "cpu/cpu.cfs_quota_us": -1,
                "cpu/cpu.cfs_period_us": 100000,
            },
            MEMORY,
            CORES,
            id="version 1 with no limits",
        ),
    ],
)
def test_the_tightest_limit_of_any_enclosing_group_holds(tmp_path, monkeypatch, groups, files, memory, cores):
    monkeypatch.setattr(os, "process_cpu_count", lambda: CORES)
    files = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n".lstrip())
    assert (usable_memory(tmp_path), usable_cores(tmp_path)) == (memory, cores)
