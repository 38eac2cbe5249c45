"""The CPU gives the oracle's bits, whatever the data and whatever the plan."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from chimod_server.devices.cpu import team as team
from chimod_server.module import FitContext
from chimod_server.modules.ml_kmeans import MODULE, reference
from chimod_server.modules.ml_kmeans.kernels.dense import assigner, small
from chimod_server.modules.ml_kmeans.kernels.dense.plan import Plan, quantizers_for
from chimod_server.modules.ml_kmeans.kernels.dense.projection import NO_AXES
from chimod_server.modules.ml_kmeans.kernels.dense.quantizers import Int16
from chimod_server.passes import shard
from chimod_server.passes.resources import FixedBudget, Resources
from chimod_server.passes.steps import Checkpoint, finish
from clio_client.contract.params import KMeansParams
from clio_client.contract.results import Event
from tests import oracle
from tests.chimod_server.modules.ml_kmeans.cases import CASES, KINDS, Case, fit, rows_of, shard_of


def expected(case):
    return oracle.fit(case.rows, case.rows[: case.k], case.iters, case.weights)


@pytest.mark.usefixtures("each_dense_assigner")
@pytest.mark.parametrize("name", CASES)
def test_case(name):
    oracle.assert_same(fit(CASES[name]), expected(CASES[name]))


@pytest.mark.parametrize("name", ["narrow", "ties", "float64", "mixed scales"])
def test_reference(name):
    case = CASES[name]
    oracle.assert_same(reference(case.rows, case.rows[: case.k], case.iters), expected(case))


@st.composite
def cases(draw):
    n, dims = draw(st.integers(1, 300)), draw(st.sampled_from([1, 2, 3, 8, 15, 16, 17, 40, 65]))
    dtype, seed = draw(st.sampled_from([np.float32, np.float64])), draw(st.integers(0, 99))
    rows = rows_of(draw(st.sampled_from(KINDS)), n, dims, np.float64, seed)
    rows = (rows + draw(st.sampled_from([0, 0, 100, 1e6]))) * draw(
        st.sampled_from([1, 1, 1e-20, 1e-9, 1e9, 1e20])
    )
    weights = np.random.default_rng(seed).exponential(size=n) if draw(st.booleans()) else None
    return Case(rows.astype(dtype), draw(st.integers(1, min(n, 80))), draw(st.integers(1, 6)), weights)


@settings(max_examples=250, derandomize=True, deadline=None, database=None)
@given(
    cases(),
    st.builds(
        Plan,
        st.lists(st.none(), min_size=1, max_size=3),
        st.booleans(),
        st.sampled_from([4, 8, 16, 32, 256]),
        st.sampled_from([16, 128]),
        st.sampled_from([1e-9, 1e-6, 1e-4]),  # many passes in a block, or many blocks in a pass
        st.just(NO_AXES),
    ),
    st.sampled_from([0, 1 << 30]),
    st.integers(1, 3),
    st.sampled_from([0, 0, 1, 17]),
)
def test_any_plan_budget_and_threads(case, plan, spare, threads, axes):
    def forced(info, *_):
        quantizers = quantizers_for(info)[-len(plan.quantizers) :]
        if not (axes and isinstance(quantizers[0], Int16)):
            return replace(plan, quantizers=quantizers)
        any_axes = np.linalg.qr(np.random.default_rng(0).normal(size=(info.dims, axes)))[0]
        return replace(plan, quantizers=quantizers, axes=np.ascontiguousarray(any_axes, np.float32))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(assigner, "plan_for", forced)
        patch.setattr(small, "MOST_TERMS", 0)
        patch.setattr(shard, "SHORTEST_BLOCK", 0)  # many small blocks, on every thread
        patch.setattr(shard, "SHORTEST_SHARE", 1e-12)
        patch.setattr(team, "SHORTEST_SHARE", 1e-12)
        resources = Resources(FixedBudget(spare), threads)
        result = fit(case, resources)
    oracle.assert_same(result, expected(case))
    assert resources.budget.spare == spare


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(cases())
def test_any_small_fit(case):
    case = case._replace(weights=None)
    oracle.assert_same(fit(case), expected(case))


@pytest.mark.usefixtures("each_dense_assigner")
def test_row_order_does_not_matter():
    rows = rows_of("mixed scales", 3000, 6)
    shuffled = np.concatenate([rows[:9], np.random.default_rng(0).permutation(rows[9:])])
    first, second = fit(Case(rows, 9, 8)), fit(Case(shuffled, 9, 8))
    assert (first.centers.tobytes(), first.objective) == (second.centers.tobytes(), second.objective)


@pytest.mark.usefixtures("each_dense_assigner")
@pytest.mark.parametrize(("block_seconds", "saved_after"), [(1e-9, [1, 2, 3, 4, 5, 6]), (1, [6])])
def test_events_count_moved_rows_and_any_checkpoint_resumes(block_seconds, saved_after, monkeypatch):
    monkeypatch.setattr(shard, "LONGEST_BLOCK", block_seconds)
    rows = rows_of("blobs", 500, 5)
    params, want = KMeansParams(12, 6, init_centroids=rows[:12]), oracle.fit(rows, rows[:12], 6)
    steps = list(MODULE().fit(shard_of(rows), params, FitContext(0)))
    assert [step.moved for step in steps if isinstance(step, Event)] == want.moved
    checkpoints = [step for step in steps if isinstance(step, Checkpoint)]
    for done, checkpoint in zip(saved_after, checkpoints, strict=True):
        context = FitContext(0, labels=True, resume=checkpoint.arrays)
        oracle.assert_same(finish(MODULE().fit(shard_of(rows), params, context)), want)
        rest = MODULE().fit(shard_of(rows), params, context)
        assert [step.moved for step in rest if isinstance(step, Event)] == want.moved[done:]
