from dataclasses import dataclass, fields

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as arrays

import clio_client
from clio_client import KMeansParams, KMeansResult, errors
from clio_client.contract.backend import FitRequest
from clio_client.contract.options import Params
from clio_client.v1.jobs_pb2 import FitCall, JobUpdate
from clio_client.wire.codec import RECORDS, Decoder, encode
from clio_client.wire.errors import from_status, to_status
from clio_client.wire.schema import params_message

OUR_PARAMS = [
    kind for kind in vars(clio_client).values() if isinstance(kind, type) and issubclass(kind, Params)
]


@dataclass(frozen=True, eq=False, kw_only=True)
class Richer(KMeansResult):
    rows: np.ndarray
    score: float = 0.0
    method: str = ""


def sent(kind, **content):
    ((name, _),), decode = content.items(), Decoder({"clio.v1.KMeansParams": KMeansParams})
    for raw in encode(kind, content):
        assert len(raw) < 4 << 20
        decode.absorb(message := kind.FromString(raw))
    return decode(getattr(message, name))


def richer(rows):
    plain = {
        "centers": np.eye(2),
        "counts": np.ones(2, int),
        "objective": 0.0,
        "iterations": 0,
        "stop_reason": "",
    }
    return sent(JobUpdate, result=Richer(**plain, seed=0, rows=rows, score=1.5, method="swap"))


@pytest.mark.parametrize("kind", [*OUR_PARAMS, *RECORDS.values()])
def test_a_record_and_its_message_have_the_same_fields(kind):
    described = FitCall.DESCRIPTOR.file.pool.FindMessageTypeByName(f"clio.v1.{kind.__name__}")
    assert set(described.fields_by_name) - {"overflow"} == {each.name for each in fields(kind)}
    for each in fields(kind):
        if issubclass(kind, Params) or (each.default is None and each.name != "columns"):
            assert described.fields_by_name[each.name].has_presence


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(arrays.arrays(arrays.floating_dtypes() | arrays.integer_dtypes(), arrays.array_shapes(min_side=0)))
def test_arrays_keep_their_bits(array):
    found = richer(array.T).rows
    assert (found.shape, found.dtype) == (array.T.shape, array.dtype.newbyteorder("="))
    assert found.tobytes() == array.T.astype(found.dtype).tobytes()


def test_a_modules_own_result_keeps_its_class_and_fields():
    found = richer(np.arange(1_000_001))
    assert (type(found), found.score, found.method, found.seed, found.labels) == (
        Richer,
        1.5,
        "swap",
        0,
        None,
    )
    assert np.array_equal(found.rows, np.arange(1_000_001))


def test_params_keep_zeros_and_large_starts():
    start = np.random.default_rng(0).random((1024, 1025), np.float32)
    params = sent(FitCall, request=FitRequest("d", KMeansParams(1024, 3, 1, start, seed=0, tol=0))).params
    assert (params.k, params.seed, params.tol, params.accuracy, params.metric) == (
        1024,
        0,
        0,
        None,
        "euclidean",
    )
    assert np.array_equal(params.init_centroids, start)


def test_a_subclass_of_params_uses_its_modules_message():
    class Mine(KMeansParams):
        pass

    assert params_message(Mine) is params_message(KMeansParams)


@pytest.mark.parametrize("kind", [kind for kind in vars(errors).values() if hasattr(kind, "reason")])
def test_an_error_keeps_its_class_and_a_bounded_text(kind):
    found = from_status(*to_status(kind("é" * 10_000)), kind.reason)
    assert (type(found), str(found)) == (kind, "é" * 750)
