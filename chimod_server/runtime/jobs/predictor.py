"""Prediction as a series of small jobs, so that a slow reader holds neither cores nor memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from chimod_server.engine.placement import predict_dtype, predict_steps
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.resources import Resources
from chimod_server.passes.source import Source
from chimod_server.passes.steps import Steps
from chimod_server.runtime.objects import models
from chimod_server.runtime.objects.datasets import Stored
from chimod_server.runtime.scheduling.job import ANSWER_BYTES, Job
from chimod_server.runtime.tenants import Tenant
from clio_client.contract.blocks import Block
from clio_client.contract.results import Model, Prediction

if TYPE_CHECKING:
    from chimod_server.runtime.runtime import Runtime

RUN_ROWS = 1 << 18  # the most rows of a dataset in one answer

Opener = Callable[[Resources], AbstractContextManager[Source]]


class Predictor:
    def __init__(
        self, runtime: Runtime, tenant: Tenant, model: Model | str, dataset: str | None, dataset_id: str
    ) -> None:
        self.runtime, self.tenant = runtime, tenant
        self._stored: Stored | None = None
        self._done = 0  # rows
        with ExitStack() as holds:
            if isinstance(model, str):
                entry = models.hold(runtime.store, tenant, model)
                holds.callback(runtime.store.release, entry)
                model = models.load(runtime.store, entry)
            self.model, self.module = model, runtime.modules.get(model.module)
            self._need = self.module.admit_model(model)
            if dataset is not None:
                self._stored = runtime.datasets.hold(tenant, dataset, dataset_id)
                holds.callback(runtime.datasets.release, self._stored)
                self._need += runtime.datasets.need(tenant, self._stored)
            runtime.ledger.check(tenant, self._need)
            self._holds = holds.pop_all()
        # The most rows whose answer is a small job, which need not wait behind large ones.
        self.run_rows = min(RUN_ROWS, runtime.ledger.limit(tenant) // (32 * ANSWER_BYTES) + 1)

    def job(self, block: Block) -> Job[Prediction]:
        """For the next block of rows that the caller sends."""
        first_row, dtype = self._done, predict_dtype(self.model, block.values.dtype)

        def opened(resources: Resources) -> AbstractContextManager[Source]:
            return nullcontext(ArraySource(block.values, None, resources, first_row, dtype))

        return self._job(opened, len(block))

    def next_job(self) -> Job[Prediction] | None:
        """For the next run of the dataset's rows, if any are left."""
        stored = self._stored
        assert stored is not None
        rows = range(self._done, min(self._done + self.run_rows, stored.info.rows))
        dtype = predict_dtype(self.model, stored.info.dtype)
        if not rows:
            return None
        return self._job(lambda _: self.runtime.datasets.open(self.tenant, stored, rows, dtype), len(rows))

    def _job(self, opened: Opener, rows: int) -> Job[Prediction]:
        job = _Predict(self, self._need + ANSWER_BYTES * rows, opened, self._done)
        self.runtime.scheduler.check(job)
        if stored := self._stored:  # a cancelled job may still be reading after `close`
            self.runtime.store.hold(lambda: stored.entry)
            job.subscribe(partial(self.runtime.datasets.release, stored), events=False)
        self._done += rows
        return job

    def start(self, block: Block) -> Job[Prediction]:
        return self.runtime.scheduler.start(self.job(block))

    def start_next(self) -> Job[Prediction] | None:
        job = self.next_job()
        return job and self.runtime.scheduler.start(job)

    def close(self) -> None:
        self._holds.close()


class _Predict(Job[Prediction]):
    def __init__(self, predictor: Predictor, need: int, opened: Opener, first_row: int) -> None:
        super().__init__(predictor.runtime.scheduler, predictor.tenant, need)
        self._module, self._model = predictor.module, predictor.model
        self._opened, self._first_row = opened, first_row

    def steps(self, resources: Resources) -> Steps[Prediction]:
        with self._opened(resources) as source:
            return (yield from predict_steps(self._module, source, self._model, resources, self._first_row))
