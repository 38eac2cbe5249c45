"""The client that people use. It speaks to any Backend: a server, or a runtime in this process."""

import dataclasses
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain, islice
from typing import Any, Self, Unpack, cast

from clio_client import scope
from clio_client.contract.address import Address
from clio_client.contract.backend import (
    Backend,
    Dataset,
    DatasetOptions,
    FitRequest,
    JobInfo,
    ModelInfo,
    SaveAs,
    Status,
    check_name,
    check_top,
)
from clio_client.contract.blocks import Array, Block
from clio_client.contract.columnar import is_table
from clio_client.contract.inputs import is_rows, small_block, to_blocks
from clio_client.contract.numeric import is_vector
from clio_client.contract.options import Params
from clio_client.contract.params import KMeansParams
from clio_client.contract.partial_fit import PartialFitParams
from clio_client.contract.results import Event, KMeansResult, Model, Prediction, issue_warnings
from clio_client.contract.silhouette import SilhouetteParams, SilhouetteResult
from clio_client.errors import ClioError, DataError, NotFoundError, ParamsError
from clio_client.progress import Listener, listener

# grpc is slow to import, and a runtime in this process does without it.
lazy from clio_client.transport.backend import RemoteBackend
lazy from clio_client.transport.settings import ConnectionOptions, ConnectionSettings

type ModelLike = KMeansResult | Model | ModelInfo | str

_CLEAN_UP_SECONDS = 2.0


class KMeansClient:
    """Safe to share between threads, and to use after `fork`.

    `data` is a dataset, its name, or anything that `register` takes. `timeout` is in seconds.
    """

    def __init__(
        self,
        address: str | None = None,
        token: str | None = None,
        *,
        backend: Backend | None = None,
        **options: Unpack[ConnectionOptions],
    ) -> None:
        """`address` is `host:port` or `unix:PATH`; by default, this user's local server."""
        self._remote = backend is None
        if backend is None:
            backend = RemoteBackend(ConnectionSettings(Address.parse(address), token, **options))
        self._backend = backend

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Drop this client's unnamed datasets and disconnect. Submitted jobs carry on."""
        with _cleaning_up():
            self._backend.close()

    def status(self) -> Status:
        return self._backend.status()

    def register(
        self,
        data: Any,
        name: str | None = None,
        cache_pages: int | None = None,
        page_rows: int | None = None,
        weights: Any = None,
        *,
        replace: bool = False,
        lifecycle_days: float | None = None,
        timeout: float | None = None,
    ) -> Dataset:
        """Store an array, a memmap, a data frame, a sparse matrix, or an iterator of such blocks."""
        options = DatasetOptions(name, cache_pages, page_rows, replace, lifecycle_days)
        with scope.limited(timeout):
            return self._backend.register(to_blocks(data, weights), options)

    def datasets(self) -> list[Dataset]:
        return self._backend.datasets()

    def dataset(self, name: Dataset | str) -> Dataset:
        """Whichever dataset has this name now."""
        return self._backend.dataset(_name(name))

    def drop(self, name: Dataset | str) -> None:
        self._backend.drop(_name(name), _id(name))

    def fit(
        self,
        data: Any,
        params: Params | None = None,
        *,
        weights: Any = None,
        labels: bool = False,
        progress: bool | Listener = False,
        save_as: str | None = None,
        replace: bool = False,
        lifecycle_days: float | None = None,
        timeout: float | None = None,
    ) -> KMeansResult:
        """Fit and wait. The job is cancelled if this call is interrupted or this process ends."""
        request = _request(params, labels, save_as, replace, lifecycle_days)
        with scope.limited(timeout), ExitStack() as temporaries, listener(progress) as on_event:
            request = self._with_rows(request, data, weights, temporaries, inline=True)
            result = self._backend.fit(request, on_event if self._remote else _within_scope(on_event))
            if labels and result.labels is None:
                rows = request.dataset if request.rows is None else to_blocks(request.rows)
                result = _labelled(self._backend, result, rows)
        issue_warnings(result)
        return result

    def submit(
        self,
        data: Any,
        params: Params | None = None,
        *,
        weights: Any = None,
        labels: bool = False,
        save_as: str | None = None,
        replace: bool = False,
        lifecycle_days: float | None = None,
    ) -> Job:
        """Start a fit that outlives this client, and a restart of the server."""
        request = _request(params, labels, save_as, replace, lifecycle_days)
        with ExitStack() as temporaries:
            info = self._backend.submit(self._with_rows(request, data, weights, temporaries, inline=False))
            if info.labels and not info.keeps_labels:
                temporaries.pop_all()  # the labels will come from this copy, since the caller's may change
        return Job(self._backend, info)

    def job(self, job_id: str) -> Job:
        return Job(self._backend, self._backend.job(check_name(job_id)))

    def jobs(self) -> list[JobInfo]:
        return self._backend.jobs()

    def predict(
        self, model: ModelLike | Array, data: Any, *, top: int | None = None, timeout: float | None = None
    ) -> Prediction:
        """Each row's nearest centroid, and its distance from it. With `top`, that many, the nearest first."""
        with scope.limited(timeout):
            return Prediction.joined(self.predict_stream(model, data, top=top))

    def predict_stream(
        self, model: ModelLike | Array, data: Any, *, top: int | None = None
    ) -> Iterator[Prediction]:
        """The same, a block at a time and in input order, in bounded memory."""
        which = _name(model) if isinstance(model, (ModelInfo, str)) else as_model(model, data)
        if isinstance(data, (Dataset, str)):
            return self._backend.predict(which, _name(data), _id(data), check_top(top))
        return self._backend.predict(which, self._blocks_for(which, data), top=check_top(top))

    def partial_fit(
        self,
        model: ModelLike | None,
        data: Any,
        weights: Any = None,
        decay: float = 1.0,
        *,
        k: int | None = None,
        metric: str | None = None,
        batch_id: str | None = None,
        labels: bool = False,
        timeout: float | None = None,
    ) -> KMeansResult:
        """The model after these rows too. A name updates that saved model atomically, once a `batch_id`."""
        params = PartialFitParams.of(model, decay=decay, k=k, metric=metric, batch_id=batch_id)
        return self.fit(params.features_of(data), params, weights=weights, labels=labels, timeout=timeout)

    def silhouette(
        self,
        data: Any,
        labels: Any,
        metric: str = "euclidean",
        sample: int | None = None,
        *,
        weights: Any = None,
        seed: int = 0,
        progress: bool | Listener = False,
        timeout: float | None = None,
    ) -> float:
        """The mean silhouette of these labels: of every row, or of a `sample` measured against all rows."""
        params = SilhouetteParams(labels, metric, sample, seed=seed)
        result = self.fit(data, params, weights=weights, progress=progress, timeout=timeout)
        return cast(SilhouetteResult, result).silhouette

    def save_model(
        self,
        model: KMeansResult | Model,
        name: str,
        *,
        replace: bool = False,
        lifecycle_days: float | None = None,
    ) -> ModelInfo:
        return self._backend.save_model(as_model(model), SaveAs(name, replace, lifecycle_days))

    def models(self) -> list[ModelInfo]:
        return self._backend.models()

    def model(self, name: ModelInfo | str) -> Model:
        """A saved model, which `Model.save` can write to a file."""
        return self._backend.model(_name(name))

    def drop_model(self, name: ModelInfo | str) -> None:
        self._backend.drop_model(_name(name))

    def _blocks_for(self, model: Model | str, data: Any) -> Iterable[Block]:
        """A saved model is fetched only if a table has columns that cannot be sent, which it may not use."""
        if isinstance(model, Model):
            return to_blocks(data, columns=model.columns)
        if isinstance(data, Iterator) or (isinstance(data, list | tuple) and data and is_table(data[0])):
            return self._stream_for(model, iter(data))
        try:
            return to_blocks(data)
        except DataError:
            if not is_table(data):
                raise
        return to_blocks(data, columns=self.model(model).columns)

    def _stream_for(self, name: str, parts: Iterator[Any]) -> Iterator[Block]:
        head, columns = list(islice(parts, 1)), None
        if head and is_table(head[0]):
            try:
                to_blocks(head[0])
            except DataError:
                columns = self.model(name).columns
        yield from to_blocks(chain(head, parts), columns=columns)

    def _with_rows(
        self, request: FitRequest, data: Any, weights: Any, temporaries: ExitStack, inline: bool
    ) -> FitRequest:
        """The request with its rows. A job keeps its rows to its end, even when their dataset is dropped."""
        if isinstance(data, Dataset | str):
            if weights is not None:
                raise ParamsError("a dataset has its own weights: give them when you register it")
            return dataclasses.replace(request, dataset=_name(data), dataset_id=_id(data))
        request = dataclasses.replace(request, params=request.params.for_array())
        blocks = to_blocks(data, weights)
        if inline and (rows := small_block(blocks)) is not None:
            return dataclasses.replace(request, rows=rows)
        dataset = self._backend.register(blocks, DatasetOptions())
        temporaries.callback(self._discard, dataset)
        return dataclasses.replace(request, dataset=dataset.name, dataset_id=dataset.id)

    def _discard(self, dataset: Dataset) -> None:
        with _cleaning_up():
            self.drop(dataset)


class Job:
    """A submitted fit."""

    def __init__(self, backend: Backend, info: JobInfo) -> None:
        self.id = info.id
        self._backend, self._dataset = backend, info.dataset

    def __repr__(self) -> str:
        return f"Job({self.id!r})"

    def info(self) -> JobInfo:
        return self._backend.job(self.id)

    def events(self) -> Iterator[Event]:
        """One event an iteration, from the first, until the job ends."""
        return self._backend.events(self.id)

    def result(self, timeout: float | None = None) -> KMeansResult:
        """Wait for the job. It carries on if the timeout passes."""
        seconds = None if timeout is None else scope.SECONDS.accept("timeout", timeout)
        result = self._backend.result(self.id, seconds)
        if result.dataset_id:
            result = _labelled(self._backend, result, self._dataset)
        issue_warnings(result)
        return result

    def cancel(self) -> None:
        self._backend.cancel(self.id)


def _request(
    params: Params | None, labels: bool, save_as: str | None, replace: bool, lifecycle_days: float | None
) -> FitRequest:
    if not isinstance(params, Params | None):
        raise ParamsError(f"params must be KMeansParams or another module's, not {type(params).__name__}")
    if save_as is None and (replace or lifecycle_days is not None):
        raise ParamsError("replace and lifecycle_days apply to a saved model, so they need save_as")
    saving = None if save_as is None else SaveAs(save_as, replace, lifecycle_days)
    return FitRequest("", params or KMeansParams(), bool(labels), saving, uuid.uuid4().hex)


def _name(named: Dataset | ModelInfo | str) -> str:
    return named.name if isinstance(named, Dataset | ModelInfo) else check_name(named)


def _id(data: Any) -> str:
    return data.id if isinstance(data, Dataset) else ""


def as_model(model: Any, data: Any = None) -> Model:
    """From a Model, anything that has one, or bare centres. `data` is what the caller gave beside it."""
    if isinstance(own := getattr(model, "model", model), Model):
        return own
    if isinstance(data, KMeansResult | Model | ModelInfo):
        raise ParamsError("the model comes first: predict(model, X)")
    if not is_matrix(model):
        found = f"{type(model).__name__} of shape {model.shape}" if hasattr(model, "shape") else repr(model)
        raise ParamsError(f"expected a result, a Model or k x dims centres, not {found:.80}")
    return Model(model)


def is_matrix(value: Any) -> bool:
    return is_vector(value[0]) if isinstance(value, list | tuple) and value else is_rows(value)


def _labelled(backend: Backend, result: KMeansResult, rows: Iterable[Block] | str) -> KMeansResult:
    """A runtime leaves labels out of a result when it has no room for them all at once."""
    try:
        parts = backend.predict(result.model.bare(), rows, result.dataset_id)
        found = Prediction.joined(Prediction(part.labels, part.distances) for part in parts)
    except NotFoundError:
        lack = "there are no labels: they were too many to keep, and the rows have gone; use predict"
        return dataclasses.replace(result, warnings=(*result.warnings, lack))
    return dataclasses.replace(result, labels=found.labels, distances=found.distances, dataset_id="")


def _within_scope(on_event: Listener | None) -> Listener | None:
    """A runtime in this process knows nothing of scopes, but stops a fit whose listener raises."""
    if (limits := scope.current()) is None:
        return on_event

    def listen(event: Event) -> None:
        limits.check()
        if on_event:
            on_event(event)

    return listen


@contextmanager
def _cleaning_up() -> Iterator[None]:
    """Try briefly, even after a cancellation: what is left behind expires anyway."""
    with scope.entered(None), scope.limited(_CLEAN_UP_SECONDS), suppress(ClioError):
        yield
