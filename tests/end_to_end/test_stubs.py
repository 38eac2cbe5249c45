"""A client made from the protos' comments alone: it imports nothing of ours but the generated stubs."""

import struct
import threading

import grpc
import pytest
from google.protobuf.any_pb2 import Any
from google.protobuf.empty_pb2 import Empty

from clio_client.v1 import datasets_pb2_grpc, jobs_pb2_grpc, models_pb2_grpc
from clio_client.v1.common_pb2 import Array, Block, Csr, DropRequest
from clio_client.v1.datasets_pb2 import RegisterRequest
from clio_client.v1.jobs_pb2 import FitCall, ResultRequest, WatchRequest
from clio_client.v1.kmeans_pb2 import KMeansParams
from clio_client.v1.models_pb2 import PredictRequest, SaveRequest
from tests.serving import eventually

CODES = {"float32": "f", "float64": "d", "int32": "i", "int64": "q"}
Code = grpc.StatusCode


def array(dtype, values, *shape):
    data = struct.pack(f"<{len(values)}{CODES[dtype]}", *values)
    return Array(dtype=dtype, shape=shape or [len(values)], data=data)


def numbers(message):
    return [value for (value,) in struct.iter_unpack(f"<{CODES[message.dtype]}", message.data)]


def sparse(indices, indptr, dims=3):
    data = array("float32", [1] * len(indices))
    return Block(
        sparse=Csr(data=data, indices=array("int32", indices), indptr=array("int64", indptr), dims=dims)
    )


def packed(message):
    params = Any()
    params.Pack(message)
    return params


ROWS = array("float32", [0, 10, 1, 11], 4, 1)
START = RegisterRequest(start={"options": {"name": "d"}})
BLOCK = RegisterRequest(block={"dense": ROWS})
FINISH = RegisterRequest(finish={"rows": 4, "checksum": sum(struct.unpack("<4I", ROWS.data)) % 2**32})
PARAMS = packed(KMeansParams(k=2, iters=3, init="first"))


class Stubs:
    def __init__(self, channel, token):
        self.channel, self.metadata = channel, [("authorization", f"Bearer {token}")]
        self.datasets = datasets_pb2_grpc.DatasetsStub(channel)
        self.jobs, self.models = jobs_pb2_grpc.JobsStub(channel), models_pb2_grpc.ModelsStub(channel)

    def __call__(self, method, *requests):
        """Every reply to a call."""
        streams = isinstance(method, grpc.StreamStreamMultiCallable | grpc.StreamUnaryMultiCallable)
        replies = method(iter(requests) if streams else requests[0], metadata=self.metadata, timeout=120)
        return list(replies) if isinstance(replies, grpc.Call) else [replies]

    def refusal(self, method, *requests):
        with pytest.raises(grpc.RpcError) as caught:
            self(method, *requests)
        return caught.value


@pytest.fixture
def call(shared, tenant):
    with grpc.insecure_channel(shared.address) as channel:
        yield Stubs(channel, shared.tokens[tenant(memory=8 << 20, uploads=1)])
    assert "call failed" not in shared.log()


def test_the_whole_job(call):
    in_chunks = [RegisterRequest(chunk=ROWS.data[:5]), RegisterRequest(chunk=ROWS.data[5:])]
    in_chunks.append(RegisterRequest(block={"dense": {"dtype": "float32", "shape": [4, 1], "offset": 0}}))
    assert call(call.datasets.Register, START, *in_chunks, FINISH)[-1].dataset.rows == 4
    request = FitCall(request={"dataset": "d", "params": PARAMS, "save_as": {"name": "m"}, "request_id": "r"})
    (job,), (again,) = call(call.jobs.Submit, request), call(call.jobs.Submit, request)
    assert job.id == again.id
    result = call(call.jobs.GetResult, ResultRequest(id=job.id))[-1].result
    assert (numbers(result.centers), numbers(result.counts), result.objective) == ([0.5, 10.5], [2, 2], 1)
    updates = call(call.jobs.Watch, WatchRequest(id=job.id, cursor=1))
    assert [event.iteration for update in updates for event in update.events] == [2, 3]
    start, rows = PredictRequest(start={"model_name": "m"}), PredictRequest(block={"dense": ROWS})
    assert numbers(call(call.models.Predict, start, rows)[-1].prediction.labels) == [0, 1, 0, 1]
    (reply,) = call(call.models.Predict, PredictRequest(start={"model_name": "m", "rows": {"dense": ROWS}}))
    assert numbers(reply.prediction.labels) == [0, 1, 0, 1]
    refusal = call.refusal(call.datasets.Register, START)
    assert (refusal.code(), dict(refusal.trailing_metadata())["clio-reason"]) == (
        Code.ALREADY_EXISTS,
        "NAME_TAKEN",
    )


def test_a_repeated_drop_spares_what_took_the_name(call):
    for _ in range(2):
        call(call.datasets.Register, START, BLOCK, FINISH)
        call(call.datasets.Drop, DropRequest(name="d", request_id="once"))
    assert len(call(call.datasets.List, Empty())) == 1


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        ([], "no request"),
        ([BLOCK], "begin with"),
        ([START, BLOCK], "cut after 4 rows"),
        ([START, BLOCK, START], "cut after 4 rows"),
        ([START, BLOCK, BLOCK, FINISH], "4 rows with checksum"),
        ([START, BLOCK, RegisterRequest(finish={"rows": 4, "checksum": 1})], "checksum 00000001"),
        ([START, RegisterRequest(finish={})], "no rows"),
        ([START, RegisterRequest(chunk=b"x")], "no message"),
        ([RegisterRequest(start={"options": {"cache_pages": -1}})], "cache_pages"),
        ([RegisterRequest(start={"options": {"lifecycle_days": float("nan")}})], "lifecycle_days"),
        ([RegisterRequest(start={"request_id": "x" * 201})], "request id"),
    ],
)
def test_an_upload_that_is_not_whole_stores_nothing(call, requests, message):
    refusal = call.refusal(call.datasets.Register, *requests)
    assert refusal.code() == Code.INVALID_ARGUMENT
    assert message in refusal.details()
    assert call(call.datasets.Register, START, BLOCK, FINISH)[-1].dataset.rows == 4


@pytest.mark.parametrize(
    "block",
    [
        Block(),
        Block(dense=Array(dtype="object", shape=[1, 1], data=bytes(8))),
        Block(dense=Array(dtype="float32", shape=[2, 2], data=bytes(15))),
        Block(dense=Array(dtype="float32", shape=[2**63, 0], data=b"")),
        Block(dense=Array(dtype="float32", shape=[2**40, 0], data=b"")),
        Block(dense=Array(dtype="float32", shape=[0, 1], data=b"")),
        Block(dense=Array(dtype="float32", shape=[1] * 100, data=bytes(4))),
        Block(dense=Array(dtype="float32", shape=[1, 1], offset=2**64 - 1)),
        Block(dense=array("int32", [1, 2], 2, 1)),
        Block(dense=array("float32", [1, 2])),
        Block(dense=ROWS, weights=array("float64", [1])),
        Block(dense=ROWS, weights=array("float32", [1] * 4)),
        Block(sparse=Csr(dims=3)),
        sparse([0, 3], [0, 1, 2]),
        sparse([0, -1], [0, 1, 2]),
        sparse([1, 0], [0, 2, 2]),
        sparse([1, 1], [0, 2, 2]),
        sparse([0, 1], [0, 9, 2]),
        sparse([0, 1], [0, 1, 9]),
        sparse([], []),
        sparse([0, 1], [0, 1, 2], dims=2**40),
    ],
    ids=lambda _: "",
)
def test_a_malformed_block_never_reaches_a_kernel(call, block):
    model = {"centers": array("float32", [0] * 3, 1, 3)}
    for method, *requests in [
        (call.datasets.Register, START, RegisterRequest(block=block), FINISH),
        (call.jobs.Fit, FitCall(request={"rows": block, "params": PARAMS})),
        (call.models.Predict, PredictRequest(start={"model": model}), PredictRequest(block=block)),
        (call.models.Predict, PredictRequest(start={"model": model, "rows": block})),
    ]:
        assert call.refusal(method, *requests).code() == Code.INVALID_ARGUMENT


def test_malformed_requests_are_refused(call):
    def fit(params):
        return call.jobs.Fit, FitCall(request={"rows": {"dense": ROWS}, "params": params})

    for message, method, request in [
        ("lacks its params", call.jobs.Fit, FitCall()),
        ("no module takes", *fit(packed(Empty()))),
        ("k must be", *fit(packed(KMeansParams(k=0)))),
        ("metric must be", *fit(packed(KMeansParams(metric="é" * 100_000)))),
        ("no option number 500", *fit(Any(type_url=PARAMS.type_url, value=b"\xa0\x1f\x01"))),
        ("not a valid", *fit(Any(type_url=PARAMS.type_url, value=b"\xff"))),
        ("needs a dataset", call.jobs.Submit, fit(PARAMS)[1]),
        ("lacks its centers", call.models.Save, SaveRequest(save_as={"name": "m"})),
        ("must begin", call.models.Predict, PredictRequest()),
        (
            "not both",
            call.models.Predict,
            PredictRequest(start={"model_name": "m", "dataset": "d", "rows": {"dense": ROWS}}),
        ),
        ("clio-client", call.datasets.Release, Empty()),
        ("not a valid", call.channel.unary_unary("/clio.v1.Datasets/Get"), b"\xff\xff"),
    ]:
        assert message in call.refusal(method, request).details()


def test_oversized_messages_are_refused(call):
    assert call.refusal(call.jobs.Fit, FitCall(chunk=bytes(5 << 20))).code() == Code.RESOURCE_EXHAUSTED
    assert "8 MiB" in call.refusal(call.jobs.Fit, *[FitCall(chunk=bytes(1 << 20))] * 21).details()
    assert "no message" in call.refusal(call.jobs.Fit, *[FitCall(chunk=bytes(1 << 20))] * 8).details()


def test_a_cancelled_upload_leaves_no_file(call, shared):
    before, held = shared.files(), threading.Event()

    def stalling():
        yield from (START, BLOCK)
        held.wait()

    upload = call.datasets.Register(stalling(), metadata=call.metadata)
    partial = eventually(lambda: set(shared.files()) - set(before))
    assert call.refusal(call.datasets.Register, START).code() == Code.RESOURCE_EXHAUSTED
    upload.cancel()
    held.set()
    eventually(lambda: not partial & set(shared.files()))
    assert call(call.datasets.List, Empty()) == []
