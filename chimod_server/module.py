"""What a module provides, and what it is handed."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field

from chimod_server.devices.cuda import GpuShare
from chimod_server.passes.rows import Rows
from chimod_server.passes.source import RowsInfo
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array
from clio_client.contract.options import Params
from clio_client.contract.results import KMeansResult, Model, Prediction


@dataclass(frozen=True)
class FitContext:
    seed: int  # the caller's, or one that was drawn when the job was accepted
    labels: bool = False  # return labels and distances too; room for them has been set aside
    resume: Mapping[str, Array] = field(default_factory=dict)  # the last checkpoint, after a restart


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

    @abstractmethod
    def admit_model(self, model: Model) -> int:
        """Refuse a model that cannot be used; otherwise return the least bytes that predicting needs."""

    @abstractmethod
    def predict(self, rows: Rows, model: Model) -> Steps[Prediction]:
        """Label rows that are few enough for the answer to fit in memory."""
