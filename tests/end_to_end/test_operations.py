"""What an operator meets: flags, the config file, health, reflection, metrics and logs."""

import signal
import subprocess
import sys
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import fields

import grpc
import numpy as np
import psutil
import pytest
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from prometheus_client.parser import text_string_to_metric_families

from chimod_server import config
from chimod_server.app import Operation
from chimod_server.cli import main
from chimod_server.engine import compiling
from chimod_server.rpc.listening import Listening
from chimod_server.runtime.settings import Settings
from chimod_server.runtime.tenants import Quota
from clio_client import ClioError, KMeansParams
from tests.chimod_server.runtime.toy import ToyParams
from tests.serving import COMMAND, ROOT, eventually

X = np.ones((3, 2), np.float32)


def test_every_setting_is_a_flag_and_is_in_the_manual():
    assert set(config.SERVE) == {
        each.name for kind in (Settings, Listening, Operation) for each in fields(kind)
    }
    assert set(config.QUOTA) == {each.name for each in fields(Quota)}
    manual = (ROOT / "docs/operating.md").read_text()
    assert [name for name in config.SERVE | config.QUOTA if f"`{config.flag_name(name)}" not in manual] == []


def test_flags_win_over_the_config_file(serve, tmp_path):
    file = tmp_path / "server.toml"
    file.write_bytes(b'\xef\xbb\xbfmemory = "64MiB"\r\ndata_dir = "here"\r\nlog_level = "debug"\r\n')
    server = serve("--config", file, "--log-level", "error")
    assert server.client().status().memory["limit"] == 64 << 20
    assert {record["level"] for record in server.records()} == {"error"}
    assert main(["tenant", "add", "ada", "--config", str(file)]) == 0
    assert (tmp_path / "here").is_dir()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('memroy = "1GiB"', "unknown key 'memroy'; did you mean 'memory'"),
        ('memory = "lots"', "takes a size"),
        ('no_auth = "false"', "takes true or false"),
        ("listen = true", "takes text"),
        ('device = "tpu"', "auto, cpu, cuda"),
        ("memory = ", "cannot read the config file"),
    ],
)
def test_a_bad_config_file_is_refused(tmp_path, capsys, text, message):
    (tmp_path / "server.toml").write_text(text)
    assert main(["serve", "--config", str(tmp_path / "server.toml")]) == 2
    assert message in capsys.readouterr().err


def test_a_second_server_leaves_the_first_alone(server, shared, tmp_path):
    for data_dir, flags, message in [
        (server.data_dir, [], "in use by another server"),
        (tmp_path, ["--listen", server.address], "in use by another server"),
        (tmp_path, ["--listen", shared.address, "--no-auth"], "in use"),
        (tmp_path, ["--listen", "127.0.0.1:0"], "needs tenants"),
    ]:
        command = [
            *COMMAND,
            "serve",
            "--data-dir",
            data_dir,
            "--device",
            "cpu",
            "--listen",
            server.address,
            *flags,
        ]
        done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, timeout=60)
        assert (done.returncode > 0, done.stdout) == (True, "")
        assert message in done.stderr.splitlines()[-1]
    assert server.client().status().devices == ("cpu",)


def test_health_needs_no_token(shared):
    with grpc.insecure_channel(shared.address) as channel:
        check = HealthStub(channel).Check
        for service in ("", "clio.v1.Jobs"):
            assert check(HealthCheckRequest(service=service)).status == HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
            check(HealthCheckRequest(service="other"))


def test_reflection_describes_the_api(server):
    with grpc.insecure_channel(server.address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert {"clio.v1.Jobs", "grpc.health.v1.Health"} < set(database.get_services())
        pool = DescriptorPool(database)
        assert "Fit" in pool.FindServiceByName("clio.v1.Jobs").methods_by_name
        assert "iters" in pool.FindMessageTypeByName("clio.v1.KMeansParams").fields_by_name


def test_metrics_and_logs_account_for_a_fit(shared, tenant):
    name = tenant()
    assert shared.client(name).fit(X, ToyParams(steps=2)).centers.tolist() == [[3, 3]]
    (address,) = (record["address"] for record in shared.records() if record["message"] == "serving metrics")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://{address}/metrics"
    ) as page:
        families = text_string_to_metric_families(page.read().decode())
    found = {(each.name, *sorted(each.labels.values())): each.value for f in families for each in f.samples}
    assert found["clio_jobs_ended_total", "done", name] == 1
    assert found["clio_rpc_total", "/clio.v1.Jobs/Fit", "OK"] >= 1
    assert found["clio_module_figure", "answer", "toy"] == 42
    assert found["clio_queue_wait_seconds_bucket", "+Inf", name] == 1
    assert found["clio_rpc_duration_seconds_count", "/clio.v1.Jobs/Fit"] >= 1
    assert (found["clio_quota_limit", "jobs", name], found["clio_quota_used", "jobs", name]) == (4, 0)
    assert found["clio_quota_limit", "memory", name] == 192 << 20
    logged = [record["message"] for record in shared.records() if record.get("tenant") == name]
    assert logged == ["job started", "job ended", "call ended"]


def test_an_internal_error_is_logged_and_not_sent(shared, tenant):
    with pytest.raises(ClioError) as caught:
        shared.client(tenant()).fit(X, ToyParams(tag="crash"))
    assert "secret" not in str(caught.value)
    assert any("a secret" in record.get("traceback", "") for record in shared.records())


def test_sighup_does_not_stop_a_server(shared):
    shared.process.send_signal(signal.SIGHUP)
    assert shared.client("first", retry_seconds=0).status().devices == ("cpu",)


def test_a_server_warms_its_kernels(serve):
    server = serve(warm=True)
    eventually(lambda: "kernels are warm" in server.log(), 280)


def test_a_server_compiles_in_a_child_that_ends_with_it(serve, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "file" / "kernels"))  # which cannot be written
    server = serve()
    with pytest.raises(ClioError, match="NaN at row 1"):
        server.client().register(np.array([[0.0], [np.nan]]))
    (child,) = psutil.Process(server.process.pid).children()
    assert "compiled in the server itself" not in server.log()
    server.stop(signal.SIGKILL)

    def has_ended():
        with suppress(psutil.NoSuchProcess):
            return child.status() == psutil.STATUS_ZOMBIE
        return True

    eventually(has_ended)


def test_a_stalled_compiler_holds_up_only_the_call_that_needs_it(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    server, bad = serve(), np.array([[0.0], [np.nan]])
    client = server.client(timeout=60)
    with pytest.raises(ClioError, match="NaN"):
        client.register(bad)
    (child,) = psutil.Process(server.process.pid).children()
    child.suspend()
    with ThreadPoolExecutor(1) as thread:
        try:
            fit = thread.submit(client.fit, bad.astype(np.float32), KMeansParams(1))
            time.sleep(0.3)
            assert server.client(timeout=10).status().devices == ("cpu",)
            assert not fit.done()
        finally:
            child.kill()
        with pytest.raises(ClioError, match="NaN at row 1"):
            fit.result()
    assert "compiled in the server itself" in server.log()


def test_a_compiler_that_hangs_is_ended(monkeypatch):
    monkeypatch.setattr(compiling, "HUNG_SECONDS", 0.05)
    sleeper = [sys.executable, "-c", "import time; time.sleep(20)"]
    child = subprocess.Popen(sleeper, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    monkeypatch.setattr(compiling, "_start_child", lambda: child)
    with closing(compiling.ChildCompiler()) as compiler:
        assert compiler("module", "kernel", ()) is None
    assert child.returncode == -signal.SIGKILL
