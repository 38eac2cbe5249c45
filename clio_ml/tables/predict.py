"""Applying a saved model to another table."""

import os
from collections import deque
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import pyarrow as pa

from clio_client import KMeansResult, Model
from clio_client.errors import DataError, ParamsError
from clio_client.progress import Listener, listener
from clio_ml.tables.intake import intake_of
from clio_ml.tables.options import PREDICTION_ROLES, Place, Reading, Roles, taken
from clio_ml.tables.output import Outputs
from clio_ml.tables.place import connected, on_server
from clio_ml.tables.recipe import Recipe
from clio_ml.tables.results import Assignments, Out, TableResult, table_paths
from clio_ml.tables.upload import reported


def predict_table(
    model: Any,
    data: Any,
    out: Out = None,
    *,
    format: str = "csv",
    force: bool = False,
    progress: bool | Listener = False,
    **options: Any,
) -> TableResult:
    """Assign a table's rows to a model's clusters, with the model's columns and scaling.

    `model` is a result, a `Model`, a file, or a name on the server. `options` are the fields of `Reading`
    and `Place`, and those in `PREDICTION_ROLES`; `columns` says which stand for the model's, in its order.
    """
    reading, place = taken(Reading, options), taken(Place, options)
    roles = Roles(**{name: value for name, value in options.items() if value is not None})
    if extra := [name for name in roles.changed() if name not in PREDICTION_ROLES]:
        raise ParamsError(f"{extra[0]} is an option of a fit, not of a prediction")
    with (
        Outputs(table_paths(out, format, "assignments", "counts"), force, data) as outputs,
        ExitStack() as stack,
    ):
        if on_server(model, place):
            client = stack.enter_context(connected(place))
            model = client.model(model)
        else:
            model = _model(model)
            client = stack.enter_context(connected(place, model.centers.size))
        recipe = Recipe.of(model) or Recipe([], roles.sparse)
        if roles.missing == "mean" and recipe.means is None and not recipe.sparse:
            raise ParamsError("this model has no column means to fill in; give --missing drop")
        intake = stack.enter_context(
            intake_of(data, reading, replace(roles, sparse=recipe.sparse), recipe.columns)
        )
        if intake.pairs and recipe.means is not None:
            raise DataError(f"{intake.table.name} is sparse, but the model was fitted to dense columns")
        if not intake.pairs and len(intake.features) != model.centers.shape[1]:
            raise DataError(
                f"the model has {model.centers.shape[1]} columns, but {intake.table.name} has "
                f"{len(intake.features)}; choose them with --columns"
            )
        waiting: deque[pa.RecordBatch] = deque()  # as long as the rows that are on their way to the model
        assigner = Assignments(len(model.centers), iter(waiting.popleft, None) if intake.appended else None)
        blocks = reported(intake.blocks(waiting.append), stack.enter_context(listener(progress)))
        assignments = assigner.deliver(
            client.predict_stream(model, recipe.applied(blocks)), outputs, out is None
        )
    counts = {"rows": intake.rows, "k": len(model.centers), "counts": assigner.counts.tolist()}
    summary = intake.summary() | counts | {"files": outputs.names}
    return TableResult(assignments, assigner.count_table(), None, model, summary).framed(intake.kept_index())


def _model(model: Any) -> Model:
    if isinstance(model, str | os.PathLike):
        return Model.load(model)
    if not isinstance(model, Model | TableResult | KMeansResult):
        raise ParamsError(f"expected a model, its file or a result, not {type(model).__name__}")
    return model if isinstance(model, Model) else model.model
