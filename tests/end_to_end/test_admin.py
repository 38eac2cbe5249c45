"""The operator's commands, beside a running server and with none."""

import signal

import numpy as np
import pytest

from chimod_server.cli import main
from chimod_server.storage.directory import UNFINISHED, Directory, write_format
from clio_client import KMeansClient, Model, errors
from tests.chimod_server.runtime.toy import ToyParams
from tests.serving import eventually

X = np.arange(12, dtype=np.float32).reshape(6, 2)
ENDLESS = ToyParams(steps=10**6, tag="slow")


@pytest.fixture
def operate(capsys):
    """Runs a command that must succeed, and returns the words of each line that it printed."""

    def run(server, *words):
        assert main([*map(str, words), "--data-dir", str(server.data_dir)]) == 0
        return [line.split() for line in capsys.readouterr().out.splitlines()]

    return run


def test_jobs_lists_every_tenants_and_cancels_one(shared, tenant, operate):
    ada, bob = tenant(jobs=1), tenant()
    jobs = [
        shared.client(name).submit(X, ToyParams(pause_at=2, steps=2, need=5 << 20))
        for name in (ada, ada, bob)
    ]
    eventually(lambda: jobs[0].info().iteration)
    listed = {line[0]: line[1:] for line in operate(shared, "jobs")}
    expected = [[ada, "running", "toy"], [ada, "queued", "toy"], [bob, "running", "toy"]]
    assert [listed[job.id][:3] for job in jobs] == expected
    assert (listed[jobs[0].id][3], listed[jobs[0].id][-3:-1]) == ("1", ["5", "MiB"])
    for job in jobs:
        operate(shared, "jobs", "--cancel", job.id)
        with pytest.raises(errors.JobCancelledError, match="the operator"):
            job.result(timeout=0)
    assert main(["jobs", "--cancel", jobs[0].id, "--data-dir", str(shared.data_dir)]) == 2
    logged = [
        (each["message"], each.get("state")) for each in shared.records() if each.get("job") == jobs[0].id
    ]
    assert logged == [("job started", None), ("job ended", "cancelled")]


def test_set_and_rotate_each_change_one_thing(shared, tenant, operate):
    def quotas():
        return next(line[2:] for line in operate(shared, "tenant", "list") if line[0] == name)

    name = tenant(jobs=1, weight=3)
    old, before = shared.client(name), quotas()
    first, second = (old.submit(X, ENDLESS) for _ in range(2))
    new = shared.client_with(operate(shared, "tenant", "rotate", name)[-1][0])
    with pytest.raises(errors.AuthError):
        old.status()
    assert (quotas(), [job.state for job in new.jobs()]) == (before, ["running", "queued"])
    operate(shared, "tenant", "set", name, "--jobs", 2)
    assert [(was, now) for was, now in zip(before, quotas(), strict=True) if was != now] == [("1", "2")]
    eventually(lambda: new.job(second.id).info().state == "running")
    operate(shared, "tenant", "set", name, "--job-seconds", 0.05)
    for job in first, second:
        with pytest.raises(errors.ResourceError, match=r"longer than the quota of 0\.05 s"):
            new.job(job.id).result(timeout=30)
    operate(shared, "tenant", "set", name, "--job-seconds", "none", "--jobs", 1)
    operate(shared, "tenant", "revoke", name)
    operate(shared, "tenant", "add", name)
    assert quotas() == before


def test_revoke_stops_jobs_and_remove_deletes_everything(shared, tenant, operate):
    name, before = tenant(jobs=1), set(shared.files())
    client = shared.client(name)
    client.save_model(Model(X), "secret")
    client.register(X, "secret")
    for _ in range(2):
        client.submit("secret", ENDLESS)
    operate(shared, "tenant", "revoke", name)
    client = shared.client_with(operate(shared, "tenant", "rotate", name)[-1][0])
    assert [job.state for job in client.jobs()] == ["cancelled", "cancelled"]
    client.submit("secret", ENDLESS)
    assert operate(shared, "tenant", "remove", name)[0][-1] == "5"
    assert set(shared.files()) <= before
    assert name not in [line[0] for line in operate(shared, "tenant", "list")]
    heir = shared.client_with(operate(shared, "tenant", "add", name)[-1][0])
    assert heir.datasets() == heir.models() == heir.jobs() == []


def test_what_is_decided_while_no_server_runs_holds_when_one_starts(serve, operate):
    server = serve(tenants=["ada", "bob", "cy"])
    kept, cancelled, revoked, removed = (
        server.client(name).submit(X, ENDLESS).id for name in ("ada", "ada", "bob", "cy")
    )
    server.stop(signal.SIGKILL)
    assert [line[2] for line in operate(server, "jobs")[1:]] == ["parked"] * 4
    operate(server, "jobs", "--cancel", cancelled)
    operate(server, "tenant", "revoke", "bob")
    operate(server, "tenant", "remove", "cy")
    assert [line[0] for line in operate(server, "jobs")[1:]] == [kept]
    assert not any(removed in name for name in server.files())
    server.start()
    assert [line[0] for line in operate(server, "jobs")[1:]] == [kept]
    started = [each["job"] for each in server.records() if each["message"] == "job started"]
    assert (started.count(cancelled), started.count(revoked)) == (1, 1)
    for name in "ada", "bob":
        operate(server, "tenant", "remove", name)
    with pytest.raises(errors.AuthError):
        server.client().status()


def test_a_server_starts_from_a_backup_and_resumes_its_jobs(serve, operate, tmp_path):
    server = serve("--checkpoint-seconds", 0.01, tenants=["ada"])
    client = server.client("ada")
    client.save_model(Model(X), "model")
    done = client.submit(client.register(X, "kept"), ToyParams())
    done.result()
    running = client.submit(client.register(X + 1, "dropped"), ToyParams(steps=10**6, pause_at=9, tag="slow"))
    client.drop("dropped")
    eventually(lambda: f"{running.id}.checkpoint" in server.files())
    operate(server, "backup", tmp_path / "copy")
    assert (tmp_path / "copy").stat().st_mode & 0o777 == 0o700

    # What is dropped while a backup reads stays on disk until the backup ends.
    kept = client.dataset("kept")
    with Directory(server.data_dir).keeping_files():
        client.drop(kept)
        assert (client.datasets(), f"{kept.id}.values" in server.files()) == ([], True)
    eventually(lambda: f"{kept.id}.values" not in server.files())

    with KMeansClient(serve("--data-dir", tmp_path / "copy").address, server.tokens["ada"]) as restored:
        assert restored.datasets() == [kept]
        assert restored.model("model").centers.tolist() == X.tolist()
        assert restored.job(done.id).result().centers.tolist() == [[30, 36]]
        eventually(lambda: restored.job(running.id).info().iteration > 9)


def test_a_backup_overwrites_only_an_unfinished_one(shared, tmp_path, capsys):
    def backup(target):
        return main(["backup", str(target), "--data-dir", str(shared.data_dir)])

    assert (backup(tmp_path), backup(tmp_path), backup(shared.data_dir / "inside")) == (0, 2, 2)
    write_format(tmp_path, UNFINISHED)
    assert main(["tenant", "list", "--data-dir", str(tmp_path)]) == 1
    assert "never finished" in capsys.readouterr().err
    assert backup(tmp_path) == main(["tenant", "list", "--data-dir", str(tmp_path)]) == 0


@pytest.mark.parametrize(
    "words",
    [
        "tenant list",
        "tenant set a --jobs 1",
        *(f"tenant {action} a" for action in ("rotate", "revoke", "remove", "assign")),
        "jobs",
        "backup copy",
    ],
)
def test_a_folder_that_is_not_ours_is_left_as_it_is(tmp_path, capsys, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    tmp_path.chmod(0o755)
    assert main([*words.split(), "--data-dir", str(tmp_path)]) == 2
    assert "no data directory" in capsys.readouterr().err
    assert (tmp_path.stat().st_mode & 0o777, list(tmp_path.iterdir())) == (0o755, [])
