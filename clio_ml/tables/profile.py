"""What each cluster means: its columns' means and commonest categories, beside those of all the rows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from clio_client.contract.blocks import Array
from clio_client.contract.results import Prediction
from clio_ml.tables.features import Feature, spans
from clio_ml.tables.moments import by_column
from clio_ml.tables.preprocessing import signed_log
from clio_ml.tables.results import INDEX
from clio_ml.tables.streams import equal_runs
from clio_ml.tables.upload import Upload

MOST_TRAITS = 3  # named for each cluster
LEAST_DIFFERENCE = 0.25  # in standard deviations, for a column to be named
DOMINANT = 0.9  # the share of the variance from which one column is said to decide

SCHEMA = pa.schema(
    {
        INDEX: pa.int32(),
        "column": pa.string(),
        "mean": pa.float64(),
        "overall_mean": pa.float64(),
        "category": pa.string(),
        "share": pa.float64(),
        "overall_share": pa.float64(),
        "difference": pa.float64(),
    }
)


class Profile:
    """Weighted sums by cluster, of the values that are present. Vectors and pairs have none."""

    def __init__(self, k: int, upload: Upload) -> None:
        self._k, self._upload = k, upload
        features = upload.preprocessing.features if upload.rows else []
        self._columns = [each for each in spans(features) if each[0].kind != "vector"]
        # For a category, the weight of each value. Otherwise the sums of weights, values and logarithms.
        self._sums = [
            np.zeros((k, each.dims if each.kind == "category" else 3)) for each, _, _ in self._columns
        ]

    def watch(self, predictions: Iterable[Prediction]) -> Iterator[Prediction]:
        """Add up the rows as their labels go by, in runs that do not depend on the predictions' sizes."""
        width = sum(feature.width for feature in self._upload.preprocessing.features)
        runs = equal_runs(self._upload.rows, width)
        run, labels = next(runs, None), np.empty(0, np.intp)
        for found in predictions:
            yield found
            labels = np.concatenate([labels, found.labels]) if run else labels
            while run and len(labels) >= (size := sum(map(len, run))):
                weights = [block.weights for block in run if block.weights is not None]
                self._add(by_column(run), labels[:size], np.concatenate(weights) if weights else None)
                run, labels = next(runs, None), labels[size:]

    def _add(self, columns: Array, labels: Array, weights: Array | None) -> None:
        sizes = np.bincount(labels, weights, self._k)
        for (feature, read, _), sums in zip(self._columns, self._sums, strict=True):
            values, own, shares = columns[read.start], labels, weights
            if has_gaps := (gaps := np.isnan(values)).any():
                values, own, shares = (
                    values[~gaps],
                    labels[~gaps],
                    None if weights is None else weights[~gaps],
                )
            if feature.kind == "category":
                cells = own * feature.dims + values.astype(np.intp)
                sums += np.bincount(cells, shares, sums.size).reshape(sums.shape)
                continue
            sums[:, 0] += np.bincount(own, shares, self._k) if has_gaps else sizes
            for at, terms in enumerate(
                [values, signed_log(values)] if feature.kind == "log" else [values], 1
            ):
                sums[:, at] += np.bincount(own, terms if shares is None else terms * shares, self._k)

    def table(self) -> pa.Table:
        """A row for each cluster and column. `difference` is in standard deviations, as it was clustered."""
        if not self._columns or self._upload.moments is None:
            return SCHEMA.empty_table()
        spreads, shape = self._upload.moments.spreads, (self._k, len(self._columns))
        cells = {each.name: np.full(shape, None if each.type == pa.string() else np.nan) for each in SCHEMA}
        cells[INDEX] = np.indices(shape)[0]
        for at, ((feature, _, clustered), sums) in enumerate(zip(self._columns, self._sums, strict=True)):
            with np.errstate(divide="ignore", invalid="ignore"):
                for name, values in _described(feature, sums, spreads[clustered]).items():
                    cells[name][:, at] = values
            cells["column"][:, at] = feature.name
        columns = [pa.array(cells[each.name].ravel(), each.type, from_pandas=True) for each in SCHEMA]
        return pa.table(columns, schema=SCHEMA)


def _described(feature: Feature, sums: Array, spreads: Array) -> dict[str, Any]:
    if feature.kind == "category":
        shares, commonest = sums.max(axis=1) / sums.sum(axis=1), sums.argmax(axis=1)
        overall = (sums.sum(axis=0) / sums.sum())[commonest]
        names = np.array(feature.categories, object)[commonest]
        names[np.isnan(shares)] = None
        difference = (shares - overall) / np.where(spreads > 0, spreads, np.inf)[commonest]
        return {"category": names, "share": shares, "overall_share": overall, "difference": difference}
    means, overall = sums[:, 1:] / sums[:, :1], sums[:, 1:].sum(axis=0) / sums[:, 0].sum()
    difference = (means - overall)[:, int(feature.kind == "log")] / (spreads[0] or np.inf)
    return {"mean": means[:, 0], "overall_mean": overall[0], "difference": difference}


def differences(profile: pa.Table, k: int) -> Array:
    """As (k, columns), with 0 for an empty cluster."""
    return np.asarray(profile["difference"].fill_null(0)).reshape(k, -1)


def traits(profile: pa.Table, counts: Sequence[int]) -> list[dict[str, Any]]:
    """Each cluster's size, and the rows of its profile that set it apart most."""
    sizes = np.abs(differences(profile, len(counts)))
    clusters = []
    for label, count in enumerate(counts):
        strongest = np.argsort(-sizes[label], kind="stable")[:MOST_TRAITS]
        rows = label * sizes.shape[1] + strongest[sizes[label, strongest] >= LEAST_DIFFERENCE]
        found = profile.take(rows).drop_columns(INDEX).to_pylist() if len(rows) else []
        found = [{key: value for key, value in row.items() if value is not None} for row in found]
        clusters.append({INDEX: label, "cluster_count": count, "traits": found})
    return clusters


def dominance(upload: Upload) -> list[str]:
    """A remark, if one of several columns has nearly all the variance."""
    features = upload.preprocessing.features
    if upload.moments is None or upload.preprocessing.scales is not None or len(features) < 2:
        return []
    variances = np.square(upload.moments.spreads)
    shares = np.array([variances[clustered].sum() for _, _, clustered in spans(features)])
    if not shares.any() or (share := shares.max() / shares.sum()) < DOMINANT:
        return []
    return [
        f"Column {features[shares.argmax()].name!r} has {share:.1%} of the variance, "
        "so it decides the clusters; give --standardize to weigh the columns alike, or --exclude it"
    ]
