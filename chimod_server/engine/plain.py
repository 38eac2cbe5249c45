"""A fit or a prediction with no runtime: the caller's array, on the caller's thread."""

import weakref
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from time import monotonic
from typing import Any, Protocol

import numpy as np

from chimod_server.devices.cpu.thread_pool import CORES
from chimod_server.devices.cuda import Gpu
from chimod_server.engine.card_arrays import answered_in_kind, card_source
from chimod_server.engine.modules import Modules
from chimod_server.engine.placement import filled_in, fit_steps, seed_of, threads_of
from chimod_server.engine.ready import ReadyModel
from chimod_server.module import FitContext
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.resources import Resources
from chimod_server.passes.source import Source
from chimod_server.passes.steps import Step, Steps, finish
from chimod_server.passes.widen import widened
from clio_client.contract.backend import check_top
from clio_client.contract.blocks import compute_dtype
from clio_client.contract.inputs import whole_block
from clio_client.contract.options import Params
from clio_client.contract.results import Event, KMeansResult, Model, Prediction

SMALL_VALUES = 1 << 18  # up to which a module is offered the rows for `fit_at_once`

modules = Modules()
_gpu = Gpu("auto", probes=[modules.probe])
_ready: dict[int, ReadyModel] = {}  # by the model's id, which is quicker to look up than a weak key


class Host(Protocol):
    """The process's runtime, whose choice of device and bound on memory hold here too."""

    def resources(self) -> Resources: ...


def _resources(runtime: Host | None) -> Resources:
    return Resources(device=_gpu.share()) if runtime is None else runtime.resources()


def fit(
    data: Any,
    weights: Any,
    params: Params,
    labels: bool,
    on_event: Callable[[Event], None] | None,
    runtime: Host | None,
) -> KMeansResult:
    """`data` and `weights` are whatever the user gave."""
    module, context = modules.get(params.module), FitContext(seed_of(params), labels)
    resources = _resources(runtime)
    resources.threads = threads_of(params)

    def fit_source(source: Source) -> KMeansResult:
        module.admit(source.info, params)
        return reported(fit_steps(module, source, params, context, resources), on_event)

    if on_card := card_source(data, weights, resources):
        with closing(on_card):
            return answered_in_kind(fit_source(on_card), data)
    rows = whole_block(data, weights)
    values = rows.values
    is_small = isinstance(values, np.ndarray) and values.size <= SMALL_VALUES
    if is_small and rows.weights is None and on_event is None:
        values = widened(values, compute_dtype(values.dtype))
        if result := module.fit_at_once(values, params, context, resources):
            return answered_in_kind(filled_in(result, params, context, rows.columns), data)
    source = ArraySource(values, rows.weights, resources, columns=rows.columns)
    return answered_in_kind(fit_source(source), data)


def reported[T](steps: Steps[T], on_event: Callable[[Event], None] | None) -> T:
    """Run to the end. Whatever interrupts that cancels the work."""
    if on_event is None:
        return finish(steps)
    started = monotonic()

    def report(step: Step) -> None:
        if isinstance(step, Event):
            on_event(replace(step, elapsed=monotonic() - started))

    return finish(steps, report)


def predict(model: Model, data: Any, runtime: Host | None, top: int | None = None) -> Prediction:
    """`data` is whatever the user gave. The model is prepared once, for as long as it lives."""
    if (ready := _ready.get(id(model))) is None:
        ready = _ready[id(model)] = ReadyModel(model, modules.get(model.module))
        weakref.finalize(model, _ready.pop, id(model), None)
    top = None if top is None else check_top(top, model)
    # For a few rows, converting and checking them would take longer than all the rest.
    is_array = type(data) is np.ndarray and data.ndim == 2 and data.size
    if is_array and ready.for_arrays and (found := ready.for_arrays.at_once(data, top, CORES)):
        return found
    resources = _resources(runtime)
    if source := card_source(data, None, resources, compute_dtype(model.centers.dtype)):
        with closing(source):
            found = finish(ready.pass_over(source, top, resources))
    else:
        found = finish(ready.steps(whole_block(data, columns=model.columns), top, resources))
    return answered_in_kind(found, data)
