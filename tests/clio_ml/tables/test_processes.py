import gzip
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from clio_client import KMeansParams
from tests.clio_ml.tables.files import columns_of, numbers_of
from tests.end_to_end.test_access import self_signed
from tests.serving import ROOT, ServerProcess, eventually


def started(command, *python_flags):
    Path("tmp").mkdir()
    # A background job ignores SIGINT. Under a `preexec_fn`, gRPC's fork handlers can write to stderr.
    return subprocess.Popen(
        ["env", "--default-signal=INT", sys.executable, *python_flags, "-m", "clio_ml.cli", *command.split()],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": str(ROOT), "TMPDIR": os.path.abspath("tmp")},
    )


def test_help_imports_nothing_slow():
    out, imports = started("kmeans --help", "-X", "importtime").communicate()
    assert all(f"--{name.replace('_', '-')}".encode() in out for name in KMeansParams.options())
    assert not [name for name in (b"numba", b"pyarrow", b"grpc") if name in imports]


def test_compressed_standard_input(points):
    process = started("kmeans - --k 3 --init first --standardize --append name --out out --format parquet")
    _, errors = process.communicate(gzip.compress(Path("points.csv").read_bytes()))
    assert (process.returncode, errors, os.listdir("tmp")) == (0, b"", [])
    assert pq.read_table("out/assignments.parquet")["cluster_index"].to_pylist() == [0, 1, 2] * 20


@pytest.mark.parametrize(("how", "remote"), [(signal.SIGTERM, False), (signal.SIGINT, True)])
def test_an_interrupted_job_leaves_nothing(server, how, remote):
    noise = np.random.default_rng(0).normal(size=(8, 50_000))
    pq.write_table(pa.table(dict(zip("abcdefgh", noise, strict=True))), "noise.pq")
    place = f"--server {server.address}" if remote else ""
    with started(
        f"kmeans noise.pq --k 200 --init random --n-init 9999 --progress --out out {place}"
    ) as process:
        try:
            process.stderr.readline()  # the rows have been read
            process.stderr.read(1)  # the fit has begun
            process.send_signal(how)
            _, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 130
    assert errors.endswith(b"clio: cancelled\n")
    assert (sorted(os.listdir()), os.listdir("tmp")) == (["noise.pq", "tmp"], [])
    eventually(lambda: not server.client().status().queue["running"])


def test_a_server_gives_the_same_tables(clio, points, server):
    for out, place in (("here", ""), ("there", f"--server {server.address}")):
        flags = f"--k 5 --seed 3 --standardize --append name --out {out} --save-model {out}.m"
        clio(f"kmeans points.csv {flags} {place}")
        clio(f"predict points.csv --model {out}.m --append name --out {out}/new {place}")
    for table in ("assignments.csv", "counts.csv", "centers.csv", "profile.csv", "new/assignments.csv"):
        assert Path("here", table).read_bytes() == Path("there", table).read_bytes()
    Path("bad.csv").write_text("x,y\n1,2\n3,oops\n4,5\n")
    for command in ("kmeans bad.csv --k 1", "predict bad.csv --model here.m"):
        assert "line 3, column 'y'" in clio(f"{command} --out bad --server {server.address}", 2)


WITHOUT_POSIX = """
import mmap, os, signal, sys
del signal.SIGHUP, os.fork, os.getuid, os.register_at_fork, mmap.MADV_DONTNEED
sys.modules["fcntl"] = sys.modules["numba"] = None
from clio_ml.cli import main
sys.exit(main())
"""


def test_a_server_can_be_used_without_posix(points, server):
    command = f"kmeans points.csv --k 3 --init first --out out --server {server.address}".split()
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", WITHOUT_POSIX, *command], env=environment, check=True)
    assert columns_of("out/counts.csv")["cluster_count"] == ["20"] * 3


def test_looking_after_a_server(clio, points):
    (cert, key), (own, own_key) = (self_signed(Path.cwd(), name) for name in ("server", "ann"))
    tls = "--tls-cert", cert, "--tls-key", key, "--tls-client-ca", own
    with ServerProcess("--listen", "127.0.0.1:0", *tls, tenants=["ann"]) as server:
        at = f"--server {server.address} --tls-ca {cert} --tls-cert {own} --tls-key {own_key}"
        assert "token" in clio(f"datasets {at}", 1)
        at += f" --token={server.tokens['ann']}"
        client = server.client("ann", tls_ca=cert, tls_cert=own, tls_key=own_key)
        client.register(points, "events")
        clio(f"kmeans --dataset events --k 3 --init first --out out --plot p.png {at}")
        assert list(numbers_of("out/assignments.csv", "cluster_index")) == [0, 1, 2] * 20

        clio(f"kmeans points.csv --k 3 --standardize --out fit --save-model groups {at}")
        assert "--force" in clio(f"kmeans points.csv --k 3 --out again --save-model groups {at}", 2)
        clio(f"predict points.csv --model groups --out new {at}")
        assert columns_of("new/assignments.csv") == columns_of("fit/assignments.csv")

        job = client.submit("events", KMeansParams(k=3, init="random", n_init=10**9))
        assert [each["id"] for each in json.loads(clio(f"jobs --json {at}"))] == [job.id]
        clio(f"jobs --cancel {job.id} {at}")
        eventually(lambda: job.info().state == "cancelled")
        assert [line.split()[:2] for line in clio(f"datasets {at}").splitlines()[1:]] == [["events", "60"]]
        assert "groups" in clio(f"models {at}")
        assert clio(f"models --drop groups {at}") == "No models\n"
        assert "ml_kmeans" in clio(f"status {at}")
