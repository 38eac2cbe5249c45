"""The one seam between a client and a runtime, whether that is in this process or behind gRPC."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, Protocol

from clio_client.contract.blocks import Block
from clio_client.contract.options import Option, Params
from clio_client.contract.results import Event, KMeansResult, Model, Prediction
from clio_client.errors import LimitError, ParamsError

MAX_NAME = 200
MAX_REQUEST_BYTES = 16 << 20  # of rows: a server reads them while its other calls wait
UNARY_BYTES = 1 << 16  # the largest answer of the quickest call for a prediction
LABEL_BYTES = 12  # a label and its distance

_TOP = Option(int, "centroids for each row", low=1)
_RULES = {
    "cache_pages": Option(int, "most pages to keep in memory", low=1),
    "page_rows": Option(int, "rows in a page", low=1),
    "replace": Option(bool, "take the name from whatever has it"),
    "lifecycle_days": Option(float, "days to keep it", low=1e-9, high=1_000_000),
}


def check_name(name: Any) -> str:
    """Any printable text can name a dataset, a model or a job; a name never becomes a path."""
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME and name.isprintable()):
        raise ParamsError(f"a name must be 1 to {MAX_NAME} printable characters, not {name!r:.80}")
    return name


def check_top(top: Any, model: Model | None = None) -> int | None:
    """How many centroids to give for each row; None for the nearest alone, with no axis for it."""
    if top is None:
        return None
    count: int = top if type(top) is int and 0 < top <= _TOP.high else _TOP.accept("top", top)
    if model is not None and count > len(model.centers):
        raise ParamsError(f"top={count} is more than the model's {len(model.centers)} centres")
    return count


def parts_of(whole: Prediction, counts: list[int]) -> list[Prediction]:
    """The answers to requests of so many rows each, which were served as one."""
    arrays = {name: array for name, array in vars(whole).items() if array is not None}
    return [
        Prediction(**{name: array[start:stop] for name, array in arrays.items()})
        for start, stop in pairwise(accumulate(counts, initial=0))
    ]


def _check_options(options: DatasetOptions | SaveAs) -> None:
    for name, rule in _RULES.items():
        if (value := getattr(options, name, None)) is not None:
            object.__setattr__(options, name, rule.accept(name, value))


@dataclass(frozen=True)
class DatasetOptions:
    name: str | None = None  # None: the runtime makes one up, and the dataset is temporary
    cache_pages: int | None = None
    page_rows: int | None = None
    replace: bool = False
    lifecycle_days: float | None = None

    def __post_init__(self) -> None:
        if self.name is not None:
            check_name(self.name)
        _check_options(self)


@dataclass(frozen=True)
class Dataset:
    """Stands for exactly these rows, where a name stands for whichever rows have it now."""

    name: str
    rows: int
    dims: int
    pages: int
    page_rows: int
    cache_pages: int | None
    dtype: str
    sparse: bool
    weighted: bool
    nbytes: int
    id: str  # never reused


@dataclass(frozen=True)
class SaveAs:
    name: str
    replace: bool = False
    lifecycle_days: float | None = None

    def __post_init__(self) -> None:
        check_name(self.name)
        _check_options(self)


@dataclass(frozen=True)
class FitRequest:
    dataset: str
    params: Params
    labels: bool = False  # a wish: a result comes without labels when they do not fit in memory
    save_as: SaveAs | None = None
    request_id: str = ""  # the same id never starts a second job
    rows: Block | None = None  # a few megabytes to fit in place of a dataset; not for `submit`
    dataset_id: str = ""

    def __post_init__(self) -> None:
        if self.rows is not None and self.rows.nbytes > MAX_REQUEST_BYTES:
            raise LimitError(
                f"a request may hold {MAX_REQUEST_BYTES >> 20} MiB of rows; register larger data"
            )


@dataclass(frozen=True)
class JobInfo:
    id: str
    module: str
    dataset: str
    state: str  # queued, running, done, failed or cancelled
    iteration: int
    labels: bool  # were asked for
    keeps_labels: bool = False  # its result has room for them


@dataclass(frozen=True)
class ModelInfo:
    name: str
    module: str
    metric: str
    k: int
    dims: int


@dataclass(frozen=True)
class Status:
    version: str
    modules: tuple[str, ...]
    devices: tuple[str, ...]
    memory: dict[str, int] = field(default_factory=dict)  # bytes: limit, used, and their parts
    queue: dict[str, int] = field(default_factory=dict)  # jobs: running, queued


class Backend(Protocol):
    """A `dataset_id` beside a dataset's name makes it an error if other rows have taken that name."""

    def register(self, blocks: Iterable[Block], options: DatasetOptions) -> Dataset: ...
    def datasets(self) -> list[Dataset]: ...
    def dataset(self, name: str) -> Dataset: ...
    def drop(self, name: str, dataset_id: str = "") -> None: ...

    def fit(self, request: FitRequest, on_event: Callable[[Event], None] | None = None) -> KMeansResult:
        """Run a job that is cancelled if this call ends early. `on_event` sees every stage."""

    def submit(self, request: FitRequest) -> JobInfo:
        """Start a job that outlives the caller."""

    def jobs(self) -> list[JobInfo]: ...
    def job(self, job_id: str) -> JobInfo: ...
    def events(self, job_id: str) -> Iterator[Event]:
        """The job's iterations from the first, ending when the job does."""

    def result(self, job_id: str, timeout: float | None = None) -> KMeansResult: ...
    def cancel(self, job_id: str) -> None: ...

    def predict(
        self, model: Model | str, rows: Iterable[Block] | str, dataset_id: str = "", top: int | None = None
    ) -> Iterator[Prediction]:
        """Labels in input order, a block at a time. A string names a saved model or a dataset."""

    def save_model(self, model: Model, save_as: SaveAs) -> ModelInfo: ...
    def models(self) -> list[ModelInfo]: ...
    def model(self, name: str) -> Model: ...
    def drop_model(self, name: str) -> None: ...

    def status(self) -> Status: ...
    def close(self) -> None: ...
