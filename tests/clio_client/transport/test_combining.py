"""Requests that wait share a call, and none suffers for another's error, cancellation or deadline."""

import asyncio
import time

import numpy as np

from clio_client.contract.blocks import Block
from clio_client.contract.results import Prediction
from clio_client.errors import DataError, DeadlineError
from clio_client.scope import Scope
from clio_client.transport import loop
from clio_client.transport.combining import MOST_IN_FLIGHT, Combiner

WAITERS = list(range(10, 14))


def run(meanwhile=None, bad=None, hurried=None):
    """Fills the places in flight, and queues WAITERS. Returns their outcomes, and the later calls' rows."""
    combiner, calls = Combiner(), []

    async def scenario():
        gates = asyncio.Event(), asyncio.Event()  # for the first calls, and for the later ones

        def call(block):
            calls.append(rows := block.array[:, 0].tolist())
            loop.wait(gates[rows[0] in WAITERS].wait())
            if bad in rows:
                raise DataError(f"row {rows.index(bad)}")
            return Prediction(np.array(rows), np.array(rows))

        def predict(row):
            limits = Scope(time.monotonic() + (0.001 if row == hurried else 60))
            return loop.run(
                lambda: combiner.predict("m", Block(np.array([[row]])), limits, call).labels.item()
            )

        tasks = {row: asyncio.create_task(predict(row)) for row in [*range(MOST_IN_FLIGHT), *WAITERS]}
        await asyncio.sleep(0)
        if hurried:
            await asyncio.wait([tasks[hurried]])
        gates[0].set()
        while len(calls) == MOST_IN_FLIGHT:
            await asyncio.sleep(0)
        if meanwhile:
            meanwhile(tasks)
        gates[1].set()
        return await asyncio.gather(*tasks.values(), return_exceptions=True)

    outcomes = asyncio.run(asyncio.wait_for(scenario(), 60))
    assert outcomes[:MOST_IN_FLIGHT] == list(range(MOST_IN_FLIGHT))
    assert not combiner._lines
    return outcomes[MOST_IN_FLIGHT:], calls[MOST_IN_FLIGHT:]


def test_waiting_requests_go_as_one_call():
    assert run() == (WAITERS, [WAITERS])


def test_an_error_reaches_only_its_own_caller_with_its_own_row_number():
    (first, second, error, last), _ = run(bad=12)
    assert (first, second, str(error), last) == (10, 11, "row 0", 13)


def test_the_others_go_on_if_the_caller_who_took_them_along_is_cancelled():
    (cancelled, *others), _ = run(lambda tasks: tasks[10].cancel())
    assert isinstance(cancelled, asyncio.CancelledError)
    assert others == WAITERS[1:]


def test_a_request_that_runs_out_of_time_leaves_the_line():
    (late, *others), calls = run(hurried=10)
    assert isinstance(late, DeadlineError)
    assert [others] == calls == [WAITERS[1:]]
