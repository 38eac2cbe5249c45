"""A `partial_fit` of a saved model. Updates of one model take turns, and each replaces it whole."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
from xxhash import xxh64_intdigest

from chimod_server.passes.resources import Resources
from chimod_server.passes.steps import Steps
from chimod_server.runtime.jobs.fit import Fit
from chimod_server.runtime.jobs.services import JobServices
from chimod_server.runtime.objects.datasets import Stored
from chimod_server.runtime.tenants import Tenant
from chimod_server.storage.catalog import Entry
from clio_client.contract.backend import FitRequest, SaveAs
from clio_client.contract.blocks import Array, Block
from clio_client.contract.partial_fit import PartialFitParams
from clio_client.contract.results import KMeansResult, Model
from clio_client.errors import NotFoundError, ResourceError

# A saved model lists its latest batches among its arrays, so the list changes in the same write as it does.
BATCHES, MOST_BATCHES = "batches", 1024
WAIT_SECONDS = 0.02  # between two chances to be cancelled


def updated_model(request: FitRequest) -> str | None:
    """The name of the saved model that this fit replaces, if it is an `Update`."""
    return request.params.name if isinstance(request.params, PartialFitParams) else None


class Update(Fit):
    def __init__(
        self, services: JobServices, tenant: Tenant, request: FitRequest, rows: Stored | Block
    ) -> None:
        asked = request.params
        assert isinstance(asked, PartialFitParams)
        assert asked.name is not None
        self._asked, self._name, self._models = asked, asked.name, services.models
        self._saved: tuple[Entry, Model] | None = None
        self._ending = ExitStack()
        self._model_lock = services.models.update_lock(tenant, self._name)
        # The model is read here only to learn its size. Others may update it before this job's turn.
        now = self._params(self._read(tenant))
        super().__init__(services, tenant, replace(request, params=now), rows)
        self._admitted, self.request = self._module.admit(self._rows.info, now), request
        self._batch = np.uint64(xxh64_intdigest((asked.batch_id or request.request_id or self.id).encode()))

    def steps(self, resources: Resources) -> Steps[KMeansResult]:
        while not self._model_lock.acquire(blocking=False):
            self._services.scheduler.turns.leave(self.seat)
            if self._model_lock.acquire(timeout=WAIT_SECONDS):
                break
            yield None
        self._ending.callback(self._model_lock.release)
        self._services.scheduler.turns.leave(self.seat)
        self._saved = self._read(self.tenant)
        yield None
        params = self._params(self._saved, counted=self._batch in self._batches())
        if self._module.admit(self._rows.info, params) > self._admitted:
            raise ResourceError(f"the model {self._name!r} grew while this update waited; send it again")
        self.request = replace(self.request, params=params)
        return (yield from super().steps(resources))

    def conclude(self, value: KMeansResult | None, error: BaseException | None) -> KMeansResult | None:
        with self._ending:
            try:
                if value is not None and self._batch not in self._batches():
                    self._publish(value.model)
            except BaseException as failure:
                super().conclude(None, failure)
                raise
            finally:
                self._saved, self.request = None, replace(self.request, params=self._asked)
        return super().conclude(value, error)

    def _publish(self, new: Model) -> None:
        arrays = new.arrays | {BATCHES: np.append(self._batches(), self._batch)[-MOST_BATCHES:]}
        if self._saved is None:
            self._models.save(self.tenant, replace(new, arrays=arrays), SaveAs(self._name))
        else:
            entry, old = self._saved
            self._models.supersede(self.tenant, entry, replace(old, centers=new.centers, arrays=arrays))

    def _batches(self) -> Array:
        listed = self._saved[1].arrays.get(BATCHES, ()) if self._saved else ()
        return np.asarray(listed).astype(np.uint64).reshape(-1)

    def _read(self, tenant: Tenant) -> tuple[Entry, Model] | None:
        """None if there is no such model, and the caller has given k to make one."""
        try:
            return self._models.read(tenant, self._name)
        except NotFoundError:
            if self._asked.k is None:
                raise
            return None

    def _params(self, saved: tuple[Entry, Model] | None, counted: bool = False) -> PartialFitParams:
        options = vars(self._asked) | {"name": None, "batch_id": None, "counted": counted}
        return PartialFitParams.of(saved and saved[1], **options)
