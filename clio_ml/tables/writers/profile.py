"""What each cluster means: its columns' means and commonest categories, beside those of all the rows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from clio_client.contract.blocks import Array, Block
from clio_client.contract.results import Prediction
from clio_ml.tables.rows.features import spans
from clio_ml.tables.rows.input import Input
from clio_ml.tables.rows.upload import Upload
from clio_ml.tables.streams import RUN_VALUES, Rebatcher
from clio_ml.tables.writers.results import INDEX

WIDEST_MATRIX = 100  # columns; a wider one is taken for vectors, whose columns mean nothing alone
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


def has_profile(reader: Input) -> bool:
    is_vectors = reader.table.is_matrix and reader.dims > WIDEST_MATRIX
    return not is_vectors and any(each.kind not in ("vector", "pairs") for each in reader.features)


class Profile:
    """Weighted sums by cluster, of the values that are present.

    Its terms are the encoded columns, and then the `log` columns as they were read. Rows are added one by
    one, so that the sums do not depend on the sizes of blocks.
    """

    def __init__(self, k: int, upload: Upload) -> None:
        self._upload, self._preprocessing = upload, upload.preprocessing
        self._logs = [
            read.start for each, read, _ in spans(upload.preprocessing.features) if each.kind == "log"
        ]
        self._sizes = np.zeros(k)
        self._sums, self._gaps = np.zeros((2, k, upload.preprocessing.dims + len(self._logs)))

    def watch(self, predictions: Iterable[Prediction]) -> Iterator[Prediction]:
        """Add up the rows as their labels go by."""
        rows, step = Rebatcher(self._upload.rows), max(1, RUN_VALUES // self._sums.shape[1])
        for found in predictions:
            yield found
            labels = found.labels
            while count := min(step, len(labels), len(rows.peek())):
                self._add(rows.take(count)[0], labels[:count].astype(np.intp))
                labels = labels[count:]

    def take_means(self, means: Array, counts: Array) -> None:
        """In place of the rows, if they are all plain numbers of equal weight."""
        self._sizes, self._sums = counts, means * counts[:, None]

    def _add(self, block: Block, labels: Array) -> None:
        terms = np.hstack([self._preprocessing.encode(block.array), block.array[:, self._logs]], dtype=float)
        cells = (labels[:, None] * terms.shape[1] + np.arange(terms.shape[1])).reshape(-1)
        np.add.at(self._sizes, labels, 1.0 if block.weights is None else block.weights)

        def add(sums: Array, terms: Array) -> None:
            weighted = terms if block.weights is None else terms * block.weights[:, None]
            np.add.at(sums.reshape(-1), cells, weighted.reshape(-1))

        if (gaps := np.isnan(terms)).any():
            add(self._gaps, gaps.astype(np.float64))
            terms[gaps] = 0
        add(self._sums, terms)

    @np.errstate(divide="ignore", invalid="ignore")
    def table(self) -> pa.Table:
        """A row for each cluster and feature. `difference` is in standard deviations, as it was clustered."""
        assert self._upload.moments
        spreads, weights = self._upload.moments.spreads, self._sizes[:, None] - self._gaps
        means, overall = self._sums / weights, self._sums.sum(axis=0) / weights.sum(axis=0)
        columns = [(each, at) for each, _, at in spans(self._preprocessing.features) if each.kind != "vector"]
        clusters, kinds = np.arange(len(means))[:, None], np.array([each.kind for each, _ in columns])
        # By cluster and feature: the term that is compared, and the one that is shown.
        compared = np.column_stack([at.start + self._sums[:, at].argmax(axis=1) for _, at in columns])
        shown = compared.copy()
        shown[:, kinds == "log"] = len(spreads) + np.arange(len(self._logs))
        categories = np.full(len(overall), None)
        for feature, at in columns:
            categories[at] = feature.categories or None
        ours, everyones, is_category = means[clusters, shown], overall[shown], kinds == "category"
        cells = {
            INDEX: clusters,
            "column": np.array([each.name for each, _ in columns], object),
            "mean": np.where(is_category, np.nan, ours),
            "overall_mean": np.where(is_category, np.nan, everyones),
            "category": np.where(np.isnan(ours), np.array(None), categories[shown]),
            "share": np.where(is_category, ours, np.nan),
            "overall_share": np.where(is_category, everyones, np.nan),
            "difference": (means - overall)[clusters, compared]
            / np.where(spreads, spreads, np.inf)[compared],
        }
        flat = (np.broadcast_to(values, shown.shape).ravel() for values in cells.values())
        return pa.table([pa.array(each, from_pandas=True) for each in flat], list(cells)).cast(SCHEMA)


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
    if not 0 < shares.sum() < np.inf or (share := shares.max() / shares.sum()) < DOMINANT:
        return []
    return [
        f"Column {features[shares.argmax()].name!r} has {share:.1%} of the variance, "
        "so it decides the clusters; give --standardize to weigh the columns alike, or --exclude it"
    ]
