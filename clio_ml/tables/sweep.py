"""Choosing k: one upload, a fit for each k, and the scores of each fit."""

from collections.abc import Iterable
from operator import itemgetter
from typing import Any

import numpy as np

from clio_client import Dataset, KMeansClient, KMeansResult
from clio_client.contract.options import Option
from clio_client.contract.silhouette import SYMMETRIC_METRICS, SilhouetteParams
from clio_client.errors import ParamsError
from clio_client.progress import Listener
from clio_ml.tables.execution import connected
from clio_ml.tables.options import CRITERIA, LABEL_SCORES, sorted_out
from clio_ml.tables.rows.input import open_input
from clio_ml.tables.rows.upload import uploaded
from clio_ml.tables.writers import plots
from clio_ml.tables.writers.output import Outputs

# By default the silhouette takes as many rows as this work allows: a fraction of a second for each k.
SILHOUETTE_WORK, FEWEST_SAMPLED = 4e9, 1000
PAIR_OVERHEAD = 16  # what two rows cost beside their values, counted in values


def choose_k(
    data: Any,
    k: Iterable[int] = range(2, 11),
    *,
    method: str | None = None,
    criterion: str | None = None,
    sample: int | None = None,
    plot: Any = None,
    force: bool = False,
    progress: bool | Listener = False,
    **options: Any,
) -> dict[str, Any]:
    """`scores` has each k's objective and scores, and `best_k` is the best by `criterion`.

    That is "silhouette", or "bic" if `method` is "mixture", which "bic" implies. The silhouette is the mean
    of `sample` rows, each measured against all the rows. `options` are as for `fit_table`. Values of k above
    the number of rows are left out.
    """
    method = method or ("mixture" if criterion == "bic" else "kmeans")
    criterion = criterion or ("bic" if method == "mixture" else "silhouette")
    Option(str, "", choices=tuple(CRITERIA)).accept("criterion", criterion)
    way, reading, roles, execution, given = sorted_out(method, options)
    if criterion == "bic" and method != "mixture":
        raise ParamsError(f"only a mixture has a BIC, and the method is {method}")
    if roles.start_ids or given.keys() & {"init_centroids", "init_rows"}:
        raise ParamsError("a given start fixes k, so it cannot be used to choose k")
    if not isinstance(k, Iterable):
        raise ParamsError(f"k must list the values to try, such as range(2, 11), not {k!r:.80}")
    if sample is not None:
        sample = SilhouetteParams.options()["sample"].accept("sample", sample)
    seed = given.setdefault("seed", 0)
    trials: list[Any] = [way.params(**way.settings(given | {"k": each})) for each in sorted(set(k))]
    if not trials:
        raise ParamsError("there is no k to try")
    if plot:
        plots.check(plot)
    with (
        Outputs({"plot": plot}, force, data) as outputs,
        open_input(data, reading, roles) as reader,
        connected(execution, trials[-1].k * reader.dims) as client,
        uploaded(client, reader, progress) as (dataset, _),
    ):
        sample, scores = min(sample or _affordable_sample(dataset), dataset.rows), []
        for params in [each for each in trials if each.k <= dataset.rows] or trials:
            result = client.fit(dataset, params, labels=not params.labels_by_predict, progress=progress)
            scores.append({"k": params.k, "objective": result.objective})
            scores[-1] |= _label_scores(client, dataset, result, sample, seed, progress)
            scores[-1] |= {"bic": vars(result)["bic"]} if method == "mixture" else {}
        scored = [each for each in scores if each[criterion] is not None]
        best = CRITERIA[criterion](scored, key=itemgetter(criterion))["k"] if scored else None
        if plot:
            with outputs.draft("plot") as draft:
                plots.plot_sweep(draft, scores, best)
    found = {"scores": scores, "best_k": best, "criterion": criterion, "seed": seed}
    return reader.summary() | found | {"rows": dataset.rows, "sampled_rows": sample, "files": outputs.names}


def _affordable_sample(dataset: Dataset) -> int:
    values = (
        dataset.nbytes / np.dtype(dataset.dtype).itemsize if dataset.sparse else dataset.rows * dataset.dims
    )
    return max(FEWEST_SAMPLED, int(SILHOUETTE_WORK / (values + dataset.rows * PAIR_OVERHEAD)))


def _label_scores(
    client: KMeansClient,
    dataset: Dataset,
    fit: KMeansResult,
    sample: int,
    seed: int,
    progress: bool | Listener,
) -> dict[str, float | None]:
    """None if the rows are all in one cluster. Under a metric that is not symmetric, they are Euclidean."""
    labels, narrow = fit.labels, np.min_scalar_type(len(fit.centers))
    if labels is None:
        labels = np.concatenate([part.labels.astype(narrow) for part in client.predict_stream(fit, dataset)])
    weighed = fit.arrays.get("masses", fit.counts)
    if labels.min() == labels.max() or np.count_nonzero(weighed) < 2:
        return dict.fromkeys(LABEL_SCORES)
    metric = fit.metric if fit.metric in SYMMETRIC_METRICS else "euclidean"
    found = client.fit(dataset, SilhouetteParams(labels, metric, sample, seed=seed), progress=progress)
    return {name: getattr(found, name) for name in LABEL_SCORES}
