"""Scoring clusters that a table has already."""

import os
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from clio_client.contract.blocks import Array
from clio_client.contract.silhouette import SilhouetteParams
from clio_client.errors import DataError, ParamsError
from clio_client.progress import Listener
from clio_ml.tables.execution import connected
from clio_ml.tables.options import LABEL_SCORES, Execution, Reading, Roles, taken
from clio_ml.tables.rows.input import Origin, open_input
from clio_ml.tables.rows.upload import uploaded
from clio_ml.tables.writers.formats import as_text
from clio_ml.tables.writers.results import INDEX

# A fit's squared distances, over those from its clusters' means. No centres do better than the means.
LEAST_SQUARES, MOST_SQUARES = 0.99, 3


def score_table(
    data: Any,
    labels: str | None = None,
    assignments: str | os.PathLike[str] | None = None,
    *,
    progress: bool | Listener = False,
    **options: Any,
) -> dict[str, Any]:
    """The silhouette and two more scores, of the clusters in the column `labels` or in a fit's `assignments`.

    `options` are the fields of `SilhouetteParams`, `Reading`, `Roles` and `Execution`.
    """
    reading, roles, execution = taken(Reading, options), taken(Roles, options), taken(Execution, options)
    if (labels is None) == (assignments is None):
        raise ParamsError("give --labels or --assignments, but not both")
    params = SilhouetteParams(np.arange(2), **options)  # checked before any row is read
    if labels is not None:
        roles = replace(roles, append=(labels, *roles.append))
    with (
        open_input(data, reading, roles) as reader,
        connected(execution) as client,
        uploaded(client, reader, progress) as (dataset, upload),
    ):
        if labels is None:
            found, squares = _assigned(assignments, dataset.rows)
        else:
            found, squares = _in_column(reader.table.find(labels), upload.origins), None
        result = vars(client.fit(dataset, replace(params, labels=found), progress=progress))
    ratio = squares / result["objective"] if squares and result["objective"] else 1
    is_comparable = params.metric == "euclidean" and not (roles.columns or roles.weight_column)
    if is_comparable and not LEAST_SQUARES <= ratio <= MOST_SQUARES:
        raise DataError(
            f"the distances in {assignments} are not among these features; give the fit's flags again, "
            "such as --standardize and --metric, or name the features with --columns"
        )
    summary = reader.summary() | {"standardized": roles.standardize, "files": {}}
    summary |= {"rows": dataset.rows, "k": len(result["centers"]), "sampled_rows": result["scored_rows"]}
    return summary | {name: result[name] for name in LABEL_SCORES}


def _in_column(name: str, origins: Iterable[Origin]) -> Array:
    parts = []
    for origin in origins:
        cells = as_text(origin.appended[name])
        if (blank := np.asarray(pc.equal(cells, "")) & origin.kept).any():
            where = f"{origin.file}, {origin.unit} {origin.places[blank.argmax()]}, column {name!r}"
            raise DataError(f"{where}: the label is missing")
        parts.append(cells.filter(origin.kept))
    return np.asarray(pc.dictionary_encode(pa.concat_arrays(parts)).indices)


def _assigned(path: Any, rows: int) -> tuple[Array, float | None]:
    """The labels of the rows that the fit kept, and the sum of their squared distances if those are given."""
    reading = Reading(header=True, totals="keep")
    with open_input(path, reading, Roles(columns=(INDEX,), missing="drop")) as reader:
        columns = tuple(filter(reader.table.has, (INDEX, "distance")))
    with open_input(path, reading, Roles(columns=columns, missing="drop")) as reader:
        labels, *distances = np.concatenate([block.array for block in reader.blocks()]).T
    if len(labels) != rows:
        raise DataError(
            f"{path} has labels for {len(labels):,} rows, but the table has {rows:,}; "
            "give --missing and --totals as they were in the fit"
        )
    return labels, float(np.square(distances).sum()) if distances else None
