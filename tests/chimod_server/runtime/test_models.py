"""Saved models in memory: counted, given up when there is need, and never stale."""

import numpy as np
import pytest

from chimod_server.passes.resources import Resources
from chimod_server.runtime.objects import models
from chimod_server.runtime.scheduling.turns import Seat
from chimod_server.runtime.tenants import OWNER
from clio_client import KMeansParams, Model
from clio_client.errors import NotFoundError

CENTERS = np.random.default_rng(0).normal(size=(2000, 64)).astype(np.float32)


def label(client, row=5):
    return client.predict("m", CENTERS[row : row + 1]).labels.item()


def test_a_model_is_read_once_and_then_needs_no_job(runtime, owner, monkeypatch):
    owner.save_model(Model(CENTERS), "m")
    assert label(owner) == 5
    monkeypatch.setattr(models, "read_record", None)
    monkeypatch.setattr(runtime.scheduler, "run", None)
    assert label(owner, 9) == 9


def test_a_tenant_that_is_past_its_share_must_wait_for_turns(runtime, tenant, monkeypatch):
    client, turns = tenant("light", weight=1e-6), runtime.scheduler.turns
    client.save_model(Model(CENTERS), "m")
    assert label(client) == 5
    jobs, run = [], runtime.scheduler.run
    monkeypatch.setattr(runtime.scheduler, "run", lambda job: jobs.append(job) or run(job))
    charged = turns.seconds["light"]
    assert [label(client, row) for row in range(20)] == list(range(20))
    assert not jobs  # nobody else wants the cores
    assert turns.seconds["light"] > charged
    turns.take(rival := Seat(OWNER, Resources()))
    assert [label(client, row) for row in range(3)] == list(range(3))
    turns.leave(rival)
    assert jobs


def test_replacing_or_dropping_a_model_frees_it_even_while_it_is_read(runtime, owner):
    owner.save_model(Model(CENTERS), "m")
    assert label(owner) == 5
    assert owner.status().memory["used"] > 1.25 * CENTERS.nbytes  # with its filter
    stream = owner.predict_stream("m", iter([CENTERS[:1], CENTERS[1:2]]))
    next(stream)
    owner.save_model(Model(CENTERS[::-1]), "m", replace=True)
    assert next(stream).labels.item() == 1
    assert owner.status().memory["used"] == 0
    assert label(owner) == len(CENTERS) - 6
    owner.drop_model("m")
    assert owner.status().memory["used"] == 0
    with pytest.raises(NotFoundError):
        label(owner)


def test_tenants_do_not_see_each_others_models(tenant):
    first, second = tenant("first"), tenant("second")
    first.save_model(Model(CENTERS), "m")
    assert label(first) == 5
    with pytest.raises(NotFoundError):
        label(second)


def test_models_give_way_to_each_other_and_to_jobs(tenant):
    client = tenant("me", memory=12 << 20)
    for number in range(20):
        client.save_model(Model(np.roll(CENTERS, number, axis=0)), str(number))
        assert client.predict(str(number), CENTERS[:1]).labels.item() == number
        assert 0 < client.status().memory["used"] <= 12 << 20
    assert client.fit(CENTERS, KMeansParams(1500, 1)).iterations == 1
    assert client.predict("0", CENTERS[:1]).labels.item() == 0
