"""Choosing k: one upload, a fit for each k, and two scores for each fit."""

import secrets
from collections.abc import Iterable
from typing import Any

import numpy as np

from clio_client import Model
from clio_client.contract.blocks import Array
from clio_client.errors import ParamsError
from clio_client.progress import Listener
from clio_ml._fit import predict
from clio_ml.tables import plots
from clio_ml.tables.execution import connected
from clio_ml.tables.input import open_input
from clio_ml.tables.options import sorted_out
from clio_ml.tables.output import Outputs
from clio_ml.tables.sample import Sample
from clio_ml.tables.upload import uploaded

SAMPLE_ROWS = 1000
SYMMETRIC = ("euclidean", "cosine", "cityblock")  # a silhouette under any other metric is Euclidean


def choose_k(
    data: Any,
    k: Iterable[int] = range(2, 11),
    *,
    method: str = "kmeans",
    plot: Any = None,
    force: bool = False,
    progress: bool | Listener = False,
    **options: Any,
) -> dict[str, Any]:
    """`scores` has each k's objective and sampled silhouette, and `best_k` has the highest silhouette.

    `options` are as for `fit_table`. Values of k above the number of rows are left out.
    """
    way, reading, roles, place, given = sorted_out(method, options)
    if roles.start_ids or given.keys() & {"init_centroids", "init_rows"}:
        raise ParamsError("a given start fixes k, so it cannot be used to choose k")
    if not isinstance(k, Iterable):
        raise ParamsError(f"k must list the values to try, such as range(2, 11), not {k!r:.80}")
    seed = given.setdefault("seed", secrets.randbits(31))
    trials: list[Any] = [way.params(**way.settings(given | {"k": each})) for each in sorted(set(k))]
    if not trials:
        raise ParamsError("there is no k to try")
    if plot:
        plots.check(plot)
    sample, scores = Sample(SAMPLE_ROWS), []
    with (
        Outputs({"plot": plot}, force, data) as outputs,
        open_input(data, reading, roles) as reader,
        connected(place, trials[-1].k * reader.dims) as client,
        uploaded(client, reader, progress, sample) as (dataset, _),
    ):
        rows, _, points = sample.finish()
        distances = None
        for params in [each for each in trials if each.k <= dataset.rows] or trials:
            result = client.fit(dataset, params, progress=progress)
            distances = _distances(points, result.metric) if distances is None else distances
            score = silhouette(distances, client.predict(result, rows).labels)
            scores.append({"k": params.k, "objective": result.objective, "silhouette": score})
        scored = [each for each in scores if each["silhouette"] is not None]
        best = max(scored, key=lambda each: each["silhouette"])["k"] if scored else None
        if plot:
            with outputs.draft("plot") as draft:
                plots.plot_sweep(draft, scores, best)
    found = {
        "scores": scores,
        "best_k": best,
        "seed": seed,
        "rows": dataset.rows,
        "sampled_rows": len(points),
    }
    return reader.summary() | found | {"files": outputs.names}


def _distances(points: Array, metric: str) -> Array:
    """Between every two rows. A model of one row measures them, so that no metric is defined twice."""
    metric = metric if metric in SYMMETRIC else "euclidean"
    distances = np.stack([predict(Model(point[None], metric), points).distances for point in points])
    np.fill_diagonal(distances, 0)
    return distances


def silhouette(distances: Array, labels: Array) -> float | None:
    """The mean over rows, with 0 for a row that is alone. None if there is only one cluster."""
    _, labels, sizes = np.unique(labels, return_inverse=True, return_counts=True)
    if len(sizes) < 2:
        return None
    own = labels[:, None] == np.arange(len(sizes))
    sums = distances @ own
    inside = sums[own] / np.maximum(sizes[labels] - 1, 1)
    outside = np.where(own, np.inf, sums / sizes).min(axis=1)
    larger = np.maximum(inside, outside)
    scores = np.divide(
        outside - inside, larger, out=np.zeros_like(larger), where=(sizes[labels] > 1) & (larger > 0)
    )
    return float(scores.mean())
