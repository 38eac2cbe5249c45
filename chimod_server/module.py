"""What a module provides, and what it is handed."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

from chimod_server.devices.cuda import GpuShare
from chimod_server.passes.resources import Resources
from chimod_server.passes.rows import Rows
from chimod_server.passes.shard import Shard
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.backend import LABEL_BYTES, check_top
from clio_client.contract.blocks import Array, Csr
from clio_client.contract.options import Params
from clio_client.contract.results import KMeansResult, Model, Prediction
from clio_client.errors import ParamsError


@dataclass(frozen=True)
class FitContext:
    seed: int  # the caller's, or one that was drawn when the job was accepted
    labels: bool = False  # return labels and distances too; room for them has been set aside
    resume: Mapping[str, Array] = field(default_factory=dict)  # the last checkpoint, after a restart


class PreparedModel(Protocol):
    """What a module keeps of a model between predictions, to skip their setting up. Threads share it.

    Its `values` are rows as the caller has them: of any numeric type and layout, and not yet validated.
    """

    @property
    def nbytes(self) -> int:
        """What it holds now, beyond the model. It may grow, within what `admit_model` returned."""

    def seconds(self, values: Array | Csr, top: int | None) -> float:
        """About what the rows will cost one core; infinite if something must first be built or compiled."""

    def at_once(self, values: Array | Csr, top: int | None, threads: int) -> Prediction | None:
        """Like `predict`, but None unless that takes one short step and builds nothing."""

    def predict(self, values: Array | Csr, top: int | None, resources: Resources) -> Steps[Prediction | None]:
        """The module's own answer, bit for bit, or None to leave these rows to the module."""

    def on_card(self, rows: Shard, top: int | None) -> Steps[Prediction | None]:
        """Likewise for rows that have been validated, if a card should take them."""


class Module[P: Params](ABC):
    """One instance serves every job, so it keeps nothing about any of them."""

    params: type[P]

    def create(self) -> None:
        """Called once, when the runtime loads the module."""

    def probe(self, device: GpuShare) -> None:
        """Raise a DeviceError unless a card that has just been opened gives this module known answers."""

    def monitor(self) -> Mapping[str, float]:
        """Figures to publish with the runtime's metrics."""
        return {}

    def destroy(self) -> None:
        """Called once, after the last job."""

    @abstractmethod
    def admit(self, info: RowsInfo, params: P) -> int:
        """Refuse a fit that cannot work; otherwise return the least bytes of memory that it needs."""

    @abstractmethod
    def fit(self, rows: Rows, params: P, context: FitContext) -> Steps[KMeansResult]:
        """Run a fit that `admit` accepted."""

    def fit_at_once(
        self, rows: Array, params: P, context: FitContext, resources: Resources
    ) -> KMeansResult | None:
        """What `fit` would return, if that takes one short step; otherwise None.

        `rows` are float32 or float64, in C order and without weights. Nothing has validated or admitted them.
        """
        return None

    @abstractmethod
    def admit_model(self, model: Model) -> int:
        """Refuse a model that cannot be used; otherwise return the least bytes that predicting needs."""

    @abstractmethod
    def predict(self, rows: Rows, model: Model) -> Steps[Prediction]:
        """Label rows that are few enough for the answer to fit in memory."""

    def nearest(self, rows: Rows, model: Model, top: int) -> Steps[Prediction]:
        """Like `predict`, with each row's `top` nearest centres in order."""
        raise ParamsError(f"a model of {model.module} cannot rank its centres, so it takes no top")

    def answer_bytes(self, model: Model) -> int:
        """What `predict` returns for one row."""
        return LABEL_BYTES

    def prepare(self, model: Model) -> PreparedModel | None:
        """For a model that `admit_model` accepted. This must be quick: leave the work to the first use."""
        return None

    def predictions(self, rows: Rows, model: Model, top: int | None) -> Steps[Prediction]:
        """`predict` or `nearest`, whichever the caller asked for."""
        top = check_top(top, model)
        return self.predict(rows, model) if top is None else self.nearest(rows, model, top)
