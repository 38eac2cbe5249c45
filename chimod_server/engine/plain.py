"""A fit or a prediction with no runtime: the caller's array, on the caller's thread."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from time import monotonic
from typing import TYPE_CHECKING

from chimod_server.devices.cuda import Gpu
from chimod_server.engine.modules import Modules
from chimod_server.engine.placement import fit_steps, predict_dtype, predict_steps, seed_of, threads_of
from chimod_server.module import FitContext
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.resources import FixedBudget, Resources
from chimod_server.passes.steps import Steps, finish
from clio_client.contract.blocks import Array, Csr
from clio_client.contract.options import Params
from clio_client.contract.results import Event, KMeansResult, Model, Prediction

if TYPE_CHECKING:
    from chimod_server.runtime.runtime import Runtime

modules = Modules()
_gpu = Gpu("auto", probes=[modules.probe])


def _resources(runtime: Runtime | None) -> Resources:
    """If the process has a runtime, its choice of device and its bound on memory hold here too."""
    if runtime is None:
        return Resources(device=_gpu.share())
    return Resources(FixedBudget(runtime.settings.memory // 2), device=runtime.gpu.share())


def fit(
    values: Array | Csr,
    weights: Array | None,
    params: Params,
    labels: bool,
    on_event: Callable[[Event], None] | None,
    runtime: Runtime | None,
) -> KMeansResult:
    module, resources = modules.get(params.module), _resources(runtime)
    resources.threads = threads_of(params)
    source = ArraySource(values, weights, resources)
    module.admit(source.info, params)
    steps = fit_steps(module, source, params, FitContext(seed_of(params), labels), resources)
    return reported(steps, on_event)


def reported[T](steps: Steps[T], on_event: Callable[[Event], None] | None) -> T:
    """Run to the end. Whatever interrupts that cancels the work."""
    started = monotonic()
    with closing(steps):
        while True:
            try:
                step = next(steps)
            except StopIteration as stop:
                result: T = stop.value
                return result
            if on_event and isinstance(step, Event):
                on_event(replace(step, elapsed=monotonic() - started))


def predict(model: Model, values: Array | Csr, runtime: Runtime | None) -> Prediction:
    module, resources = modules.get(model.module), _resources(runtime)
    module.admit_model(model)
    source = ArraySource(values, None, resources, dtype=predict_dtype(model, values.dtype))
    return finish(predict_steps(module, source, model, resources))
