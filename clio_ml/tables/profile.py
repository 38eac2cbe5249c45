"""What each cluster means: its columns' means and commonest categories, beside those of all the rows."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from clio_client.contract.blocks import Array, Block
from clio_client.contract.results import Prediction
from clio_ml.tables.features import Feature, spans
from clio_ml.tables.preprocessing import signed_log
from clio_ml.tables.results import INDEX
from clio_ml.tables.streams import RUN_VALUES, Rebatcher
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
    """Weighted sums by cluster, of the values that are present. Vectors and pairs have none.

    Rows are added one by one, so that the sums do not depend on the sizes of blocks.
    """

    def __init__(self, k: int, upload: Upload) -> None:
        self._k, self._upload = k, upload
        features = upload.preprocessing.features if upload.profiled else []
        self._columns = [each for each in spans(features) if each[0].kind != "vector"]
        self._amounts = np.array([read.start for each, read, _ in self._columns if each.is_amount], np.intp)
        self._logs = np.flatnonzero([each.kind == "log" for each, _, _ in self._columns if each.is_amount])
        self._sizes = np.zeros(k)
        # By cluster and amount: its sum, the weight of its gaps, and the sum of its logarithms.
        self._sums, self._gaps, self._log_sums = np.zeros((3, k, len(self._amounts)))
        # By column of categories: the weight of each, in each cluster.
        self._shares = {
            read.start: np.zeros((k, each.dims)) for each, read, _ in self._columns if not each.is_amount
        }

    def watch(self, predictions: Iterable[Prediction]) -> Iterator[Prediction]:
        """Add up the rows as their labels go by."""
        rows = Rebatcher(piece for block in self._upload.rows for piece in block.pieces(8 * RUN_VALUES))
        for found in predictions:
            yield found
            labels = found.labels
            while count := min(len(labels), len(rows.peek())):
                self._add(rows.take(count)[0], labels[:count].astype(np.intp))
                labels = labels[count:]

    def take_means(self, means: Array, counts: Array) -> None:
        """In place of the rows, if they are all plain numbers of equal weight."""
        self._sizes, self._sums = counts, means * counts[:, None]

    def _add(self, block: Block, labels: Array) -> None:
        weights = np.ones(len(block)) if block.weights is None else block.weights
        np.add.at(self._sizes, labels, weights)
        for column, shares in self._shares.items():
            present = ~np.isnan(codes := block.array[:, column])
            np.add.at(shares, (labels[present], codes[present].astype(np.intp)), weights[present])
        every = len(self._amounts) == block.array.shape[1]
        values = np.asarray(block.array if every else block.array[:, self._amounts], np.float64)
        cells = labels[:, None] * values.shape[1] + np.arange(values.shape[1])

        def add(sums: Array, columns: Array | slice, terms: Array) -> None:
            weighted = terms if block.weights is None else terms * weights[:, None]
            np.add.at(sums.reshape(-1), cells[:, columns].reshape(-1), weighted.reshape(-1))

        if (gaps := np.isnan(values)).any():
            add(self._gaps, slice(None), gaps.astype(np.float64))
            values = np.where(gaps, 0, values)
        add(self._sums, slice(None), values)
        add(self._log_sums, self._logs, signed_log(values[:, self._logs]))

    def table(self) -> pa.Table:
        """A row for each cluster and column. `difference` is in standard deviations, as it was clustered."""
        if not self._columns or self._upload.moments is None:
            return SCHEMA.empty_table()
        spreads, shape = self._upload.moments.spreads, (self._k, len(self._columns))
        cells = {each.name: np.full(shape, None if each.type == pa.string() else np.nan) for each in SCHEMA}
        cells[INDEX] = np.indices(shape)[0]
        amounts = zip((self._sizes[:, None] - self._gaps).T, self._sums.T, self._log_sums.T, strict=True)
        for at, (feature, read, clustered) in enumerate(self._columns):
            with np.errstate(divide="ignore", invalid="ignore"):
                if feature.is_amount:
                    found = _means(feature, *next(amounts), spreads[clustered.start])
                else:
                    found = _commonest(feature, self._shares[read.start], spreads[clustered])
            for name, values in (found | {"column": feature.name}).items():
                cells[name][:, at] = values
        columns = [pa.array(cells[each.name].ravel(), each.type, from_pandas=True) for each in SCHEMA]
        return pa.table(columns, schema=SCHEMA)


def _means(feature: Feature, weights: Array, sums: Array, log_sums: Array, spread: float) -> dict[str, Any]:
    compared = log_sums if feature.kind == "log" else sums
    difference = (compared / weights - compared.sum() / weights.sum()) / (spread or np.inf)
    return {"mean": sums / weights, "overall_mean": sums.sum() / weights.sum(), "difference": difference}


def _commonest(feature: Feature, weights: Array, spreads: Array) -> dict[str, Any]:
    shares, commonest = weights.max(axis=1) / weights.sum(axis=1), weights.argmax(axis=1)
    overall = (weights.sum(axis=0) / weights.sum())[commonest]
    names = np.array(feature.categories, object)[commonest]
    names[np.isnan(shares)] = None
    difference = (shares - overall) / np.where(spreads > 0, spreads, np.inf)[commonest]
    return {"category": names, "share": shares, "overall_share": overall, "difference": difference}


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
