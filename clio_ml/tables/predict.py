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
from clio_ml.tables.execution import connected, on_server
from clio_ml.tables.input import open_input
from clio_ml.tables.options import PREDICTION_ROLES, Execution, Reading, Roles, taken
from clio_ml.tables.output import Outputs
from clio_ml.tables.preprocessing import Preprocessing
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
    and `Execution`, and those in `PREDICTION_ROLES`; `columns` stand for the model's, in its order.
    """
    reading, execution = taken(Reading, options), taken(Execution, options)
    roles = Roles(**{name: value for name, value in options.items() if value is not None})
    if extra := [name for name in roles.changed() if name not in PREDICTION_ROLES]:
        raise ParamsError(f"{extra[0]} is an option of a fit, not of a prediction")
    with (
        Outputs(table_paths(out, format, "assignments", "counts"), force, data) as outputs,
        ExitStack() as stack,
    ):
        if on_server(model, execution):
            client = stack.enter_context(connected(execution))
            model = client.model(model)
        else:
            model = _model(model)
            client = stack.enter_context(connected(execution, model.centers.size))
        preprocessing = Preprocessing.of(model) or Preprocessing([], roles.sparse)
        if roles.missing == "mean" and preprocessing.means is None and not preprocessing.sparse:
            raise ParamsError("this model has no column means to fill in; give --missing drop")
        reader = stack.enter_context(
            open_input(data, reading, replace(roles, sparse=preprocessing.sparse), preprocessing.columns)
        )
        if reader.pairs and preprocessing.means is not None:
            raise DataError(f"{reader.table.name} is sparse, but the model was fitted to dense columns")
        if not reader.pairs and len(reader.features) != model.centers.shape[1]:
            raise DataError(
                f"the model has {model.centers.shape[1]} columns, but {reader.table.name} has "
                f"{len(reader.features)}; choose them with --columns"
            )
        waiting: deque[pa.RecordBatch] = deque()  # as long as the rows that are on their way to the model
        assigner = Assignments(len(model.centers), iter(waiting.popleft, None) if reader.appended else None)
        blocks = reported(reader.blocks(waiting.append), stack.enter_context(listener(progress)))
        assignments = assigner.deliver(
            client.predict_stream(model.bare(), preprocessing.applied(blocks)), outputs, out is None
        )
    counts = {"rows": reader.rows, "k": len(model.centers), "counts": assigner.counts.tolist()}
    summary = reader.summary() | counts | {"files": outputs.names}
    return TableResult(assignments, assigner.count_table(), None, model, summary).framed(reader.kept_index())


def _model(model: Any) -> Model:
    if isinstance(model, str | os.PathLike):
        return Model.load(model)
    if not isinstance(model, Model | TableResult | KMeansResult):
        raise ParamsError(f"expected a model, its file or a result, not {type(model).__name__}")
    return model if isinstance(model, Model) else model.model
