"""Who gets in: tokens, tenants, TLS, and the rules on where a server may listen."""

import datetime
import ipaddress
import itertools
import signal
import stat
from contextlib import suppress

import grpc
import numpy as np
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from chimod_server.cli import main
from chimod_server.rpc.certificates import Certificates
from chimod_server.rpc.listening import Listening
from chimod_server.rpc.server import SERVICES
from clio_client import KMeansClient, KMeansParams, Model, errors
from clio_client.contract.address import Address
from clio_client.contract.backend import FitRequest
from clio_client.contract.blocks import Block
from clio_client.transport.settings import ConnectionSettings
from clio_client.v1.admin_pb2 import DESCRIPTOR
from clio_client.wire import schema
from clio_client.wire.codec import encode
from tests.chimod_server.runtime.toy import ToyParams
from tests.serving import eventually

X = np.arange(12, dtype=np.float32).reshape(6, 2)
PARAMS = KMeansParams(2, init="first")
PATHS = [
    "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    *(
        f"/{name}/{each.name}"
        for name in SERVICES
        for each in DESCRIPTOR.pool.FindServiceByName(name).methods
    ),
]


def operate(server, *words):
    return main(["tenant", *words, "--data-dir", str(server.data_dir)])


def test_every_call_needs_a_live_token_before_it_is_read(shared, tenant):
    revoked, live = tenant(), tenant()
    operate(shared, "revoke", revoked)
    refused = [None, "Bearer", "Bearer guess", f"Bearer {shared.tokens[revoked]}", shared.tokens[live]]
    with grpc.insecure_channel(shared.address) as channel:
        for path in PATHS:
            for header in [*refused, f"Bearer {shared.tokens[live]}"]:
                with pytest.raises(grpc.RpcError) as caught:
                    channel.unary_unary(path)(b"\xff", metadata=header and [("authorization", header)])
                assert caught.value.code().name == (
                    "UNAUTHENTICATED" if header in refused else "INVALID_ARGUMENT"
                )
    assert not any(token in shared.log() for token in shared.tokens.values())


def test_another_tenants_things_look_like_missing_ones(shared, tenant):
    owner, other = shared.client(tenant()), shared.client(tenant())
    owner.register(X, name="thing")
    owner.save_model(Model(X), "thing")
    job = owner.submit("thing", ToyParams(pause_at=1))
    backend = other._backend  # a client would look the job up first, and stop there
    for name, call in [
        *(("thing", method) for method in (other.dataset, other.drop, other.model, other.drop_model)),
        ("thing", lambda name: other.fit(name, PARAMS)),
        ("thing", lambda name: other.submit(name, PARAMS)),
        ("thing", lambda name: other.predict(name, X)),
        ("thing", lambda name: other.predict(Model(X), name)),
        *((job.id, method) for method in (backend.job, backend.result, backend.cancel)),
        (job.id, lambda name: list(backend.events(name))),
    ]:
        messages = set()
        for asked in (name, "nothing"):
            with pytest.raises(errors.NotFoundError) as caught:
                call(asked)
            messages.add(str(caught.value).replace(asked, ""))
        assert len(messages) == 1
    assert other.datasets() == other.models() == other.jobs() == []
    other.register(X[:2], name="thing")
    assert (owner.dataset("thing").rows, job.info().state) == (6, "running")
    job.cancel()


def test_a_fit_cannot_carry_enough_rows_to_hold_up_the_server(shared, tenant):
    request = {"params": PARAMS, "rows": Block(np.zeros((17 << 17, 1)))}
    with pytest.raises(errors.LimitError, match="16 MiB of rows"):
        shared.client(tenant())._backend.fit(request)


def test_open_streams_share_a_model_and_cannot_keep_any_number_in_memory(shared, tenant):
    def stream_on(name):
        streams.append(client.predict_stream(name, itertools.repeat(centers[:1])))
        return next(streams[-1]).labels[0]

    client, centers, streams = shared.client(tenant(memory=32 << 20)), np.zeros((1024, 256)), []  # 2 MiB
    for number in range(30):
        client.save_model(Model(centers), str(number))
    assert [stream_on("0") for _ in range(30)] == [0] * 30
    with pytest.raises(errors.ResourceError, match="of the 32 MiB allowed"):
        [stream_on(str(number)) for number in range(30)]
    for stream in streams:
        stream.close()

    def model():
        with suppress(errors.ResourceError):  # until the server has seen a stream end
            return client.model("0")

    assert eventually(model).centers.shape == centers.shape


def test_revoking_a_token_ends_its_open_streams(shared, tenant):
    name = tenant()

    def blocks():
        yield X
        operate(shared, "revoke", name)
        yield X

    with pytest.raises(errors.AuthError):
        shared.client(name).register(blocks(), name="d")


def test_tenants_take_effect_without_a_restart(serve, capsys, monkeypatch):
    server = serve("--listen", "127.0.0.1:0", "--no-auth")
    anyone = server.client()
    anyone.register(X, name="old")
    assert operate(server, "add", "ada", "--disk", "1GiB", "--weight", "2.5") == 0
    token = capsys.readouterr().out.splitlines()[-1]
    with pytest.raises(errors.AuthError, match="needs a token"):
        anyone.datasets()
    monkeypatch.setenv("CLIO_TOKEN", token + "\n")
    ada = server.client()
    assert ada.datasets() == []
    operate(server, "assign", "ada")
    assert ada.dataset("old").rows == 6
    operate(server, "revoke", "ada")
    for client in (ada, anyone):
        with pytest.raises(errors.AuthError):
            client.status()
    operate(server, "list")
    listed = capsys.readouterr().out.splitlines()[-1].split()
    assert (listed[:4], listed[-1]) == (["ada", "revoked", "1", "GiB"], "2.5")
    assert not any(token.encode() in path.read_bytes() for path in server.folder.rglob("*") if path.is_file())


def test_the_default_socket_is_private(serve, monkeypatch):
    server = serve()
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(server.folder))
    with KMeansClient() as client:
        assert client.datasets() == []
    socket = Address.parse(server.address).path
    assert [stat.S_IMODE(path.stat().st_mode) for path in (socket, socket.parent)] == [0o600, 0o700]
    socket.parent.chmod(0o777)
    with pytest.raises(errors.ConfigError, match="only you can open"):
        KMeansClient()


@pytest.mark.parametrize(
    ("flags", "has_tenants", "message"),
    [
        ({"listen": "127.0.0.1:0"}, False, "needs tenants"),
        ({"listen": "localhost:0", "tls_cert": "c", "tls_key": "k"}, False, "needs tenants"),
        ({"listen": "0.0.0.0:0"}, True, "needs tenants and TLS"),
        ({"listen": "[::]:0", "no_auth": True, "allow_cleartext": True}, False, "loopback only"),
        ({"listen": "0.0.0.0:0", "tls_cert": "c", "tls_key": "k"}, False, "needs tenants"),
        ({"listen": "0.0.0.0:0", "allow_cleartext": True}, False, "needs tenants"),
        ({"tls_client_ca": "ca"}, True, "--tls-cert"),
        ({"listen": "7411"}, True, "HOST:PORT"),
        ({"listen": "unix:/" + "x" * 120}, True, "103 bytes"),
    ],
)
def test_unsafe_ways_to_listen_are_refused(flags, has_tenants, message):
    with pytest.raises(errors.ConfigError, match=message):
        Listening(**flags).check_access(has_tenants)


def test_a_token_is_not_sent_in_clear_text_beyond_this_machine():
    """Settings alone connect to nothing."""
    for host in ("server.invalid", "127.0.0.1.invalid", "0.0.0.0"):
        address = Address.parse(f"{host}:1")
        with pytest.raises(errors.ConfigError, match="clear text"):
            ConnectionSettings(address, "secret")
        assert ConnectionSettings(address, "secret", tls=True).token == "secret"
        assert "secret" not in repr(ConnectionSettings(address, "secret", allow_cleartext=True))
    for host in ("localhost", "127.0.0.1", "[::1]"):
        assert not ConnectionSettings(Address.parse(f"{host}:1"), "secret").tls


def self_signed(folder, name, days=(-1, 90)):
    """The paths of a certificate for the loopback address, valid between these days, and of its key."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
    subject, day = x509.Name.from_rfc4514_string(f"CN={name}"), datetime.timedelta(1)
    draft = x509.CertificateBuilder(
        subject, subject, key.public_key(), 1, *(now + day * each for each in days)
    )
    draft = draft.add_extension(
        x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False
    )
    paths, pem = (folder / f"{name}.crt", folder / f"{name}.key"), serialization.Encoding.PEM
    paths[0].write_bytes(draft.sign(key, hashes.SHA256()).public_bytes(pem))
    paths[1].write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return paths


@pytest.mark.parametrize("mutual", [False, True])
def test_tls(serve, tmp_path, mutual):
    (cert, key), friend, stranger = (self_signed(tmp_path, name) for name in ("server", "friend", "stranger"))
    flags = ["--listen", "127.0.0.1:0", "--tls-cert", cert, "--tls-key", key]
    server = serve(*flags, *(["--tls-client-ca", friend[0]] if mutual else []), tenants=["ada"])
    good, bad = {"tls_ca": cert}, [{}, {"tls": True}, {"tls_ca": stranger[0]}]
    if mutual:
        bad += [good, good | {"tls_cert": stranger[0], "tls_key": stranger[1]}]
        good = {"tls_ca": cert.read_bytes(), "tls_cert": friend[0], "tls_key": friend[1]}
    assert server.client("ada", **good).register(X, name="d").rows == 6
    with pytest.raises(errors.AuthError):
        server.client(**good).status()
    for options in bad:
        with pytest.raises(errors.UnavailableError, match="TLS"):
            server.client("ada", retry_seconds=0, **options).status()


def test_sighup_replaces_certificates_unless_the_new_ones_are_bad(serve, tmp_path):
    def renew(days, logged):
        before = len(server.records())
        trusted = self_signed(tmp_path, "server", days)[0].read_bytes()
        server.process.send_signal(signal.SIGHUP)
        eventually(lambda: [each["message"] for each in server.records()[before:]] == logged)
        return trusted

    cert, key = self_signed(tmp_path, "server")
    server = serve("--listen", "127.0.0.1:0", "--tls-cert", cert, "--tls-key", key, "--no-auth")
    first = cert.read_bytes()
    connected = server.client(tls_ca=first)
    connected.register(X, name="d")
    second = renew((-1, 3), ["certificates reloaded", "certificate expires soon"])
    renew((-2, -1), ["certificates not reloaded"])
    assert connected.dataset("d") == server.client(tls_ca=second).dataset("d")


@pytest.mark.parametrize(("days", "message"), [((-2, -1), "expired on"), ((1, 2), "not valid until")])
def test_a_certificate_that_is_not_valid_now_is_refused(tmp_path, days, message):
    bad, good = self_signed(tmp_path, "bad", days), self_signed(tmp_path, "good")
    for files in (*bad, None), (*good, bad[0]):
        with pytest.raises(errors.ConfigError, match=f"bad.crt.* {message}"):
            Certificates(*files)


def test_results_that_are_not_read_are_counted_and_then_refused(shared, tenant):
    name = tenant(memory=32 << 20)
    client, fit = shared.client(name), schema.method("Jobs.Fit")
    client.register(np.ones((1, 2_000_000), np.float32), "wide")  # the toy's result is the sum: 8 MB
    (request,) = encode(fit.request, {"request": FitRequest("wide", ToyParams(need=8 << 20))})
    metadata = [("authorization", f"Bearer {shared.tokens[name]}")]
    with grpc.insecure_channel(shared.address, [("grpc.http2.bdp_probe", 0)]) as channel:
        calls = [channel.unary_stream(fit.path)(request, metadata=metadata) for _ in range(12)]
        eventually(lambda: "not being read" in shared.log() and not any(client.status().queue.values()))
        assert client.status().memory["calls"] > 16 << 20
        assert shared.client(tenant()).fit(X, ToyParams(need=100 << 20)).counts == [6]
        with pytest.raises(grpc.RpcError, match="results that are not being read"):
            [list(call) for call in calls]
    eventually(lambda: client.status().memory["calls"] == 0)
