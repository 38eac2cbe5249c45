"""Each method of Backend as a call to a server."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

from clio_client import scope
from clio_client.contract.backend import (
    LABEL_BYTES,
    UNARY_BYTES,
    Dataset,
    DatasetOptions,
    FitRequest,
    JobInfo,
    ModelInfo,
    SaveAs,
    Status,
)
from clio_client.contract.blocks import Block, Csr
from clio_client.contract.inputs import small_block
from clio_client.contract.results import Event, KMeansResult, Model, Prediction
from clio_client.errors import LimitError, NotFoundError, UnavailableError
from clio_client.scope import Scope
from clio_client.transport.combining import MOST_TOGETHER
from clio_client.transport.connection import Connection, Reply
from clio_client.transport.settings import ConnectionSettings
from clio_client.transport.streams import predictions, upload
from clio_client.wire.arrays import REQUEST_INLINE_BYTES

_DELIVERY_SECONDS = 10.0  # for a result to arrive, beyond the time that its job was given to end


class RemoteBackend:
    def __init__(self, settings: ConnectionSettings) -> None:
        self._connection = Connection(settings)

    def close(self) -> None:
        try:
            if self._connection.channel.has_temporaries:
                self._all("Datasets.Release", {})
        finally:
            self._connection.close()

    def status(self) -> Status:
        return self._one(Status, "Admin.GetStatus", {})

    def register(self, blocks: Iterable[Block], options: DatasetOptions) -> Dataset:
        self._connection.channel.has_temporaries |= options.name is None
        return upload(self._connection, {"options": options, "request_id": uuid.uuid4().hex}, blocks)

    def datasets(self) -> list[Dataset]:
        return self._records("Datasets.List", {})

    def dataset(self, name: str) -> Dataset:
        return self._one(Dataset, "Datasets.Get", {"name": name})

    def drop(self, name: str, dataset_id: str = "") -> None:
        self._drop("Datasets.Drop", name=name, dataset_id=dataset_id)

    def fit(self, request: FitRequest, on_event: Callable[[Event], None] | None = None) -> KMeansResult:
        call = {"request": request, "progress": on_event is not None}
        return self._connection.retried(
            lambda limits: _result(self._connection.ask("Jobs.Fit", call, limits), on_event)
        )

    def submit(self, request: FitRequest) -> JobInfo:
        return self._one(JobInfo, "Jobs.Submit", {"request": request})

    def jobs(self) -> list[JobInfo]:
        return self._records("Jobs.List", {})

    def job(self, job_id: str) -> JobInfo:
        return self._one(JobInfo, "Jobs.Get", {"name": job_id})

    def events(self, job_id: str) -> Iterator[Event]:
        request = {"id": job_id, "cursor": 0}
        for update, decode in self._attached("Jobs.Watch", lambda: request):
            request["cursor"] = update.cursor
            yield from decode(update.events)

    def result(self, job_id: str, timeout: float | None = None) -> KMeansResult:
        wait = None if timeout is None else scope.shortened(timeout)

        def request() -> dict[str, Any]:
            return {"id": job_id, "timeout": wait.remaining if wait else None}

        with scope.limited(None if timeout is None else timeout + _DELIVERY_SECONDS):
            return _result(self._attached("Jobs.GetResult", request))

    def cancel(self, job_id: str) -> None:
        self._all("Jobs.Cancel", {"name": job_id})

    def predict(
        self, model: Model | str, rows: Iterable[Block] | str, dataset_id: str = "", top: int | None = None
    ) -> Iterator[Prediction]:
        start: dict[str, Any] = {"model_name" if isinstance(model, str) else "model": model, "top": top}
        if isinstance(rows, str):
            return self._predicted(start | {"dataset": rows, "dataset_id": dataset_id})
        if (block := small_block(rows)) is None:
            return predictions(self._connection, start, rows)
        answer_bytes = len(block) * (top or 1) * LABEL_BYTES
        per_call = min(REQUEST_INLINE_BYTES // block.nbytes, UNARY_BYTES // answer_bytes)  # such blocks
        if per_call and isinstance(model, str):
            return self._predicted_once(start, block, combinable=per_call >= MOST_TOGETHER)
        return self._predicted(start | {"rows": block})

    def _predicted_once(self, start: dict[str, Any], block: Block, combinable: bool) -> Iterator[Prediction]:
        def attempt(limits: Scope) -> Prediction:
            call = partial(self._call_once, start, limits)
            if not combinable or isinstance(block.values, Csr):
                return call(block)
            kind = *start.values(), block.values.dtype, block.values.shape[1], block.columns
            return self._connection.channel.combiner.predict(kind, block, limits, call)

        try:
            yield self._connection.retried(attempt)
        except LimitError:  # the request or its answer is too large after all
            yield from self._predicted(start | {"rows": block})

    def _call_once(self, start: dict[str, Any], limits: Scope, rows: Block) -> Prediction:
        reply, decode = self._connection.ask_once("Models.PredictOnce", start | {"rows": rows}, limits)
        prediction: Prediction = decode(reply.prediction)
        return prediction

    def _predicted(self, start: dict[str, Any]) -> Iterator[Prediction]:
        """Retried only until there is something to yield, since a named model may be replaced in between."""

        def attempt(limits: Scope) -> Iterator[Reply]:
            replies = self._connection.ask("Models.Predict", {"start": start}, limits)
            return chain(list(islice(replies, 2)), replies)  # a lone reply waits for the call's status

        for reply, decode in self._connection.retried(attempt):
            if reply.HasField("prediction"):
                yield decode(reply.prediction)

    def save_model(self, model: Model, save_as: SaveAs) -> ModelInfo:
        request = {"model": model, "save_as": save_as, "request_id": uuid.uuid4().hex}
        return self._one(ModelInfo, "Models.Save", request)

    def models(self) -> list[ModelInfo]:
        return self._records("Models.List", {})

    def model(self, name: str) -> Model:
        ((reply, decode),) = self._all("Models.Get", {"name": name})
        model: Model = decode(reply.model)
        return model

    def drop_model(self, name: str) -> None:
        self._drop("Models.Drop", name=name)

    def _all(self, name: str, request: Any) -> list[Reply]:
        return self._connection.retried(lambda limits: list(self._connection.ask(name, request, limits)))

    def _records(self, name: str, request: Any) -> list[Any]:
        return [decode(reply) for reply, decode in self._all(name, request)]

    def _one[T](self, _: type[T], name: str, request: Any) -> T:
        record: T = self._records(name, request)[0]
        return record

    def _drop(self, verb: str, **which: str) -> None:
        request, tried = {**which, "request_id": uuid.uuid4().hex}, False

        def attempt(limits: Scope) -> None:
            nonlocal tried
            again, tried = tried, True
            try:
                list(self._connection.ask(verb, request, limits))
            except NotFoundError:
                if not again:  # a server may have dropped it, and then died before it could reply
                    raise

        self._connection.retried(attempt)

    def _attached(self, name: str, request: Callable[[], Any]) -> Iterator[Reply]:
        """Replies about a submitted job, over any number of brief outages."""
        backoff = self._connection.backoff()
        while True:
            try:
                for reply in self._connection.ask(name, request(), backoff.limits):
                    backoff.renew()
                    yield reply
                return
            except UnavailableError as error:
                backoff.pause(error)


def _result(updates: Iterable[Reply], on_event: Callable[[Event], None] | None = None) -> KMeansResult:
    for update, decode in updates:
        if on_event:
            for event in decode(update.events):
                on_event(event)
        if update.HasField("result"):  # now, while the call's status is on its way
            result: KMeansResult = decode(update.result)
    return result
