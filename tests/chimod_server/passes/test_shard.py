import threading

import numpy as np
import pytest

from chimod_server.devices.cpu.team import team_for
from chimod_server.devices.cpu.thread_pool import CORES, limited_to
from chimod_server.passes import array_source
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.resources import FixedBudget, Resources
from chimod_server.passes.row_state import RowState
from chimod_server.passes.rows import once
from chimod_server.passes.source import Magnitudes
from chimod_server.passes.steps import finish
from clio_client.contract.blocks import Csr
from clio_client.errors import DataError
from tests.chimod_server.modules.ml_kmeans.cases import shard_of
from tests.chimod_server.modules.scattered import Scattered

ROWS = np.arange(30_000, dtype=np.float32).reshape(-1, 3)
CALLS = []


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("deadline", [0, np.inf])
def test_a_scan_visits_each_row_once_and_yields_when_its_turn_is_over(threads, deadline):
    seen = []
    shard = shard_of(ROWS, resources=Resources(threads=threads, deadline=deadline))
    yields = len(list(shard.scan(lambda block, start, _: seen.append((start, block.values)), 1e-5)))
    assert np.array_equal(np.concatenate([values for _, values in sorted(seen, key=lambda s: s[0])]), ROWS)
    assert yields >= len(seen) / threads > 10 if deadline == 0 else yields == 1


def test_an_error_in_any_worker_ends_the_scan():
    def visit(block, start, _):
        if start <= 5000 < start + len(block):
            raise KeyError("row 5000")

    with pytest.raises(KeyError, match="row 5000"):
        finish(shard_of(ROWS).scan(visit, 1e-5))


def test_fetch_keeps_the_order_asked_for():
    positions = np.array([9999, 3, 3, 0, 500])
    assert np.array_equal(finish(shard_of(ROWS).fetch(positions)), ROWS[positions])
    sparse = Csr(np.float32([5, 7]), np.int32([2, 0]), np.int64([0, 1, 1, 2]), 3)
    assert finish(shard_of(sparse).fetch(np.array([2, 0]))).tolist() == [[7, 0, 0], [0, 0, 5]]


def test_an_array_in_order_is_read_in_place():
    with ArraySource(ROWS, None, Resources()).pin(10, 20) as block:
        assert np.shares_memory(block.values, ROWS)


def test_an_array_too_large_to_convert_is_converted_a_block_at_a_time(monkeypatch):
    monkeypatch.setattr(array_source, "WIDENED_BYTES", 1200)
    source = ArraySource(np.asfortranarray(ROWS.astype(">i2")), None, Resources(FixedBudget(0)))
    assert source.info.values == Magnitudes(29_999, 1)
    with source.pin(7, source.cut(7, 5000, 5000)) as block:
        assert block.values.tobytes() == ROWS[7:107].tobytes()


def test_the_first_bad_value_is_the_one_named():
    rows = np.zeros((3_000_000, 4), np.float32)
    rows[2_999_999, 0], rows[1_000_000, 3] = np.nan, -np.inf
    with pytest.raises(DataError, match="infinity at row 1000000, column 3"):
        shard_of(rows)


@pytest.mark.parametrize("spare", [0, 1000])
def test_row_state_starts_at_zero_and_keeps_what_is_written(spare):
    budget = FixedBudget(spare)
    state = RowState(budget, (10, 2), np.int32)
    with state.window(4, 6) as window:
        window += [[1, 2], [3, 4]]
    with state.window(3, 8, write=False) as window:
        assert window.tolist() == [[0, 0], [1, 2], [3, 4], [0, 0], [0, 0]]
    state.close()
    assert budget.spare == spare


def note_the_call(shard):
    CALLS.append(shard.first_row)
    yield
    return "done"


def test_work_that_needs_no_rows_runs_once_however_many_shards_there_are():
    assert (finish(once(Scattered(ROWS), note_the_call)), CALLS) == ("done", [0])


def test_a_limit_on_threads_holds_for_both_ways_to_use_the_cores():
    threads = set()
    with limited_to(1):
        shard = shard_of(ROWS)
        finish(shard.scan(lambda block, start, thread: threads.add(threading.get_ident()), 1e-5))
        assert (threads, team_for(1.0, CORES).size) == ({threading.get_ident()}, 1)
    assert shard_of(ROWS).threads == CORES
