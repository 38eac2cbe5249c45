"""A team hands out each item once, whoever else is using the helpers."""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

from chimod_server.devices.cpu.team import ALONE, parallel_for, team_for
from chimod_server.devices.cpu.thread_pool import CORES


@numba.njit(nogil=True, _nrt=False)
def count_visits(team, step, spins, visits, threads):
    for at in parallel_for(team, len(visits), step):
        value = 1.5
        for _ in range(spins):
            value = np.sqrt(value + 1)
        visits[at] += value > 0
        threads[team.thread] = True
    return -1 if team.call else visits.sum()


def run(team, items, step=1, spins=0):
    visits, threads = np.zeros(items, np.int64), np.zeros(CORES, np.bool_)
    total = count_visits(team, step, spins, visits, threads)
    assert visits.tolist() == [int(at % step == 0) for at in range(items)]
    assert total == len(range(0, items, step))  # so the caller left last
    return threads.sum()


@pytest.mark.parametrize(("items", "step"), [(0, 1), (1, 1), (2, 1), (7, 3), (1000, 1), (1000, 64)])
def test_each_item_is_visited_once(items, step):
    assert run(ALONE, items, step) <= 1
    for _ in range(200):
        run(team_for(1.0, CORES), items, step, spins=100)


def helper_joins():
    time.sleep(0.05)  # long enough for the helpers to fall asleep
    assert any(run(team_for(1.0, 2), 200, spins=20_000) == 2 for _ in range(100))


@pytest.mark.skipif(CORES == 1, reason="needs a second core")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_sleeping_helper_is_woken_and_a_forked_child_gets_its_own():
    helper_joins()
    child = multiprocessing.get_context("fork").Process(target=helper_joins)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_callers_on_several_threads_share_the_helpers():
    with ThreadPoolExecutor(4) as pool:
        used = list(pool.map(lambda items: run(team_for(1.0, CORES), items, spins=300), range(1, 600)))
    assert min(used) >= 1


def test_brief_work_and_a_limit_on_threads_keep_a_team_small():
    assert team_for(1e-7, CORES) == team_for(1.0, 1) == ALONE
