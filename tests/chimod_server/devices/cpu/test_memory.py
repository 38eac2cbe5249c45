import time
import weakref

import numpy as np
import pytest

from chimod_server.devices.cpu import memory
from chimod_server.devices.cpu.memory import address_of, aligned, reused

SHAPE, AMPLE = (1 << 18, 3), 1 << 40


@pytest.fixture
def pool(monkeypatch):
    monkeypatch.setattr(memory, "_pool", memory._BufferPool())
    return memory._pool


def test_arrays_start_on_a_cache_line(pool):
    arrays = [aligned((5, n), np.float32) for n in range(1, 9)] + [reused(SHAPE, np.int32, AMPLE)]
    assert [array.ctypes.data % 64 for array in arrays] == [0] * len(arrays)


def test_memory_is_reused_only_once_its_last_view_has_gone(pool):
    view = reused(SHAPE, np.int32, AMPLE)[0:][:, :]
    first = address_of(view)
    second = reused(SHAPE, np.float32, AMPLE)
    assert not np.shares_memory(view, second)
    view.fill(7)
    del view
    third = reused(SHAPE, np.int32, AMPLE)
    assert address_of(third) == first
    assert (third == 7).all()


def test_nothing_is_kept_when_memory_is_short_or_the_work_changes(pool):
    reused(SHAPE, np.int32, 4 << 20)
    assert not pool._kept
    reused(SHAPE, np.int32, AMPLE)
    kept = weakref.ref(pool._kept[0])
    other = reused(SHAPE, np.int64, AMPLE)
    assert (kept(), other.shape) == (None, SHAPE)


def test_what_is_kept_is_freed_after_a_while(pool, monkeypatch):
    monkeypatch.setattr(memory, "KEPT_SECONDS", 0.3)
    reused(SHAPE, np.int32, AMPLE)
    while pool._until:
        time.sleep(0.02)
    assert not pool._kept
