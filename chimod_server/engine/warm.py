"""Compiling the kernels ahead of time, by running small jobs that need them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np

from chimod_server.engine.modules import Modules
from chimod_server.engine.placement import fit_steps
from chimod_server.engine.ready import ReadyModel
from chimod_server.module import FitContext
from chimod_server.passes.array_source import ArraySource
from chimod_server.passes.resources import Resources
from chimod_server.passes.steps import Steps
from clio_client.contract.balanced import BalancedParams
from clio_client.contract.bisecting import BisectingParams
from clio_client.contract.blocks import Array, Block, Csr
from clio_client.contract.kmedoids import KMedoidsParams
from clio_client.contract.options import Params
from clio_client.contract.params import METRICS, STARTS, KMeansParams
from clio_client.contract.partial_fit import PartialFitParams
from clio_client.contract.silhouette import SilhouetteParams
from clio_client.contract.soft import COVARIANCES, FuzzyParams, GaussianMixtureParams

ROWS, FEW_ROWS = 4000, 100  # with SOME centroids, enough to need bounds, and too few
NARROW, WIDE = 4, 128  # columns: rows that are read as they are, and rows that are worth quantizing
FEW, SOME, MANY = 4, 200, 1000  # centroids: on wide rows, each number gets another filter
SIBLINGS: tuple[Params, ...] = (
    BalancedParams(FEW, iters=1, n_init=1),
    BisectingParams(FEW),
    KMedoidsParams(FEW),
    PartialFitParams(k=FEW),
    SilhouetteParams(np.arange(ROWS) % FEW),
    *(GaussianMixtureParams(FEW, iters=1, covariance=covariance) for covariance in COVARIANCES),
    *(FuzzyParams(FEW, iters=1, m=m) for m in (2, 3)),
)

type Job = Callable[[], Steps[None]]


def warm(
    everything: bool = False,
    on_step: Callable[[str], None] | None = None,
    stop: threading.Event | None = None,
) -> None:
    """Compile or load the CPU's kernels for dense Euclidean k-means, or for `everything`.

    `on_step` is told what comes next. Once `stop` is set, this returns after the iteration that is running.
    """
    with closing(Modules()) as modules:
        for name, job in _jobs(modules, everything):
            if on_step:
                on_step(name)
            with closing(job()) as steps:
                for _ in steps:
                    if stop and stop.is_set():
                        return


def _jobs(modules: Modules, everything: bool) -> Iterator[tuple[str, Job]]:
    def job(rows: Array | Csr, *params: Params, weights: Array | None = None) -> Job:
        return partial(_fit_and_predict, modules, rows, weights, params)

    rng = np.random.default_rng(0)
    tables = {name: rng.uniform(1, 2, (ROWS, WIDE)).astype(name) for name in ("float32", "float64")}
    for name, wide in tables.items():
        starts = _kmeans(init="kmeans++"), _kmeans(init="random", tol=1e-4), KMeansParams(FEW)
        yield f"k-means on narrow {name} rows", job(wide[:, :NARROW].copy(), *starts, _kmeans(SOME))
        yield f"many centroids in a {name} plane", job(wide[:, :2].copy(), _kmeans(MANY))
        yield f"k-means on a few {name} rows", job(wide[:FEW_ROWS, :NARROW].copy(), *starts)
        yield f"k-means on wide {name} rows", job(wide, _kmeans(SOME), KMeansParams(MANY))
    for name, wide in tables.items() if everything else ():
        narrow, weights = wide[:, :NARROW].copy(), np.ones(ROWS)
        others = *(_kmeans(init=start) for start in STARTS), _kmeans(refine=True, on_empty="largest_sse")
        yield f"other starts on {name} rows", job(narrow, *others, weights=weights)
        metrics = [_kmeans(metric=metric, init="kmeans++") for metric in METRICS]
        yield f"other metrics on {name} rows", job(narrow, *metrics, _kmeans(SOME, metric="cityblock"))
        yield f"sparse {name} rows", job(_as_sparse(narrow), *metrics)
        yield f"other methods on {name} rows", job(narrow, *SIBLINGS)
    if everything:
        yield "bytes and half floats", job(tables["float32"].astype(np.float16), _kmeans())


def _kmeans(k: int = FEW, init: Any = "first", **options: Any) -> KMeansParams:
    return KMeansParams(k, iters=2, init=init, **options)


def _as_sparse(rows: Array) -> Csr:
    count, dims = rows.shape
    columns = np.tile(np.arange(dims, dtype=np.int32), count)
    return Csr(rows.reshape(-1), columns, np.arange(0, rows.size + 1, dims), dims)


def _fit_and_predict(
    modules: Modules, rows: Array | Csr, weights: Array | None, each: tuple[Params, ...]
) -> Steps[None]:
    resources = Resources()
    for params in each:
        module = modules.get(params.module)
        source, params = ArraySource(rows, weights, resources), params.for_array()
        module.admit(source.info, params)
        result = yield from fit_steps(module, source, params, FitContext(seed=0, labels=True), resources)
        if not isinstance(params, SilhouetteParams):  # a score has no model
            yield from ReadyModel(result.model, module).steps(Block(rows[:FEW_ROWS]), None, resources)
