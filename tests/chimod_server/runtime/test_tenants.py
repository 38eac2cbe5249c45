from contextlib import ExitStack

import numpy as np
import pytest

from chimod_server.admin import Admin
from chimod_server.runtime.tenants import OWNER, Quota
from clio_client.contract.backend import DatasetOptions
from clio_client.errors import NameTakenError, NotFoundError, ParamsError, ResourceError
from tests.chimod_server.runtime.toy import ToyParams

X = np.ones((1024, 8), np.float32)
MIB = 1 << 20


def test_tokens_work_at_once_are_not_stored_and_revoking_does_not_open_the_runtime(runtime):
    authenticate, folder = runtime.tenants.authenticate, runtime.settings.data_dir
    assert authenticate(None) is OWNER
    with Admin.at(folder) as admin:
        operator = admin.tenants
        token = operator.add("ada", Quota(jobs=2))
        assert authenticate(token).quota.jobs == 2
        assert [authenticate(wrong) for wrong in (None, "", token[:-1], "\ud800")] == [None] * 4
        with pytest.raises(NameTakenError):
            operator.add("ada")
        operator.revoke("ada")
        assert (authenticate(token), authenticate(None)) == (None, None)
        assert [(each.name, each.revoked) for each in operator.list()] == [("ada", True)]
        assert authenticate(operator.add("ada")).name == "ada"
        assert authenticate(token) is None
    assert not any(token.encode() in path.read_bytes() for path in folder.glob("catalog*"))


@pytest.mark.parametrize("make", [lambda t: t.add(""), lambda t: t.add("a/b"), lambda t: Quota(weight=0)])
def test_bad_names_and_quotas_are_refused(runtime, make):
    with pytest.raises(ParamsError):
        make(runtime.tenants)


@pytest.mark.parametrize("pause_at", [None, 1])
def test_another_tenants_objects_look_like_none(tenant, pause_at):
    ada, bob = tenant("ada"), tenant("bob")
    ada.fit(ada.register(X, "secret"), ToyParams(), save_as="secret")
    job = ada.submit("secret", ToyParams(pause_at=pause_at))
    if not pause_at:
        job.result()
    backend, model = bob._backend, ada.model("secret")
    by_name = [bob.dataset, bob.drop, bob.model, bob.drop_model, lambda name: bob.predict(name, X)]
    by_name += [lambda name, call=call: call(name, ToyParams()) for call in (bob.fit, bob.submit)]
    by_name += [lambda name: bob.predict(model, name)]
    by_id = [backend.job, backend.cancel, backend.result, lambda name: list(backend.events(name))]
    for calls, theirs in (by_name, "secret"), (by_id, job.id):
        for call in calls:
            messages = set()
            for name in theirs, "absent":
                with pytest.raises(NotFoundError) as raised:
                    call(name)
                messages.add(str(raised.value).replace(name, ""))
            assert len(messages) == 1
    assert bob.datasets() == bob.models() == bob.jobs() == []
    assert (bob.status().memory["used"], bob.status().queue) == (0, {"running": 0, "queued": 0})
    assert bob.register(X[:5], "secret").rows == 5
    assert ada.dataset("secret").rows == 1024


def test_data_from_before_tenants_is_nobodys_until_assigned(runtime, owner, tenant):
    owner.register(X, "old")
    ada, bob = tenant("ada"), tenant("bob")
    bob.register(X, "old")
    assert ada.datasets() == []
    with pytest.raises(NameTakenError, match="'bob' already has a dataset named 'old'"):
        runtime.tenants.assign("bob")
    assert runtime.tenants.assign("ada") == 1
    assert ada.fit("old", ToyParams()).counts == [1024]


def test_the_disk_quota_counts_datasets_open_uploads_and_spills(runtime, tenant, toy, files):
    ada = tenant("ada", disk=int(2.5 * X.nbytes))
    ada.register(X, "first")
    with pytest.raises(ResourceError, match="disk quota of 80 KiB"):
        ada.register(iter([X, X]), "second")
    toy.on_step = lambda _, resources: resources.budget.spill_file(2 * X.nbytes)
    with pytest.raises(ResourceError, match="disk quota"):
        ada.fit("first", ToyParams())
    toy.on_step = lambda _, resources: resources.budget.spill_file(X.nbytes).close()
    ada.fit("first", ToyParams(steps=3))
    ada.register(X, "second")
    assert len(files()) == 4


def test_uploads_and_streams_are_limited_for_each_tenant(tenant):
    ada, bob = (tenant(name, uploads=1, streams=1)._backend for name in ("ada", "bob"))
    for _ in range(2):
        with ExitStack() as opened:
            for backend in ada, bob:
                opened.callback(backend.upload(DatasetOptions()).abort)
                opened.enter_context(backend.stream())
            with pytest.raises(ResourceError, match="1 uploads"):
                ada.upload(DatasetOptions())
            with pytest.raises(ResourceError, match="1 streams"):
                opened.enter_context(ada.stream())


def test_jobs_past_the_quota_queue_and_then_are_refused(tenant, toy):
    ada, bob = tenant("ada", jobs=1, queued=2), tenant("bob")
    jobs = [ada.submit(X, ToyParams(pause_at=1)) for _ in range(3)]
    assert [job.info().state for job in jobs] == ["running", "queued", "queued"]
    with pytest.raises(ResourceError, match="1 running and 2 queued"):
        ada.submit(X, ToyParams())
    assert bob.fit(X, ToyParams()).counts == [1024]
    jobs[1].cancel()
    toy.gate.set()
    jobs[2].result()
    assert [job.state for job in ada.jobs()] == ["done", "cancelled", "done"]


def test_a_job_that_can_never_fit_is_refused_with_the_numbers(owner, tenant, files):
    with pytest.raises(ResourceError, match=r"needs 100 MiB.*runtime's memory is 64 MiB"):
        owner.submit(X, ToyParams(need=100 * MIB))
    with pytest.raises(ResourceError, match=r"needs 20 MiB.*quota is 16 MiB"):
        tenant("ada", memory=16 * MIB).fit(X, ToyParams(need=20 * MIB))
    assert not files()


def test_caches_leave_room_for_other_tenants_jobs_and_caches(tenant, toy):
    taken = {}

    def take_all(tag, resources):
        spare = resources.budget.spare
        assert resources.budget.take(spare)
        assert not resources.budget.take(1)
        taken.setdefault(tag, spare)

    toy.on_step = take_all
    ada, bob = tenant("ada"), tenant("bob")
    ada.submit(X, ToyParams(steps=2, pause_at=2, tag="ada"))
    assert toy.paused.acquire(timeout=30)
    bob.fit(X, ToyParams(need=30 * MIB, tag="bob"))
    assert taken == {"ada": 16 * MIB, "bob": 8 * MIB}
    assert bob.status().memory["used"] == 0
