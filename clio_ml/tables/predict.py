"""Applying a saved model to another table."""

import os
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from clio_client import KMeansClient, KMeansResult, Model
from clio_client.errors import DataError, ParamsError, warn
from clio_client.progress import Listener, listener
from clio_ml.tables.execution import connected, on_server
from clio_ml.tables.options import PREDICTION_ROLES, Execution, Reading, Roles, for_a_model
from clio_ml.tables.rows.input import Input, Origin, open_input
from clio_ml.tables.rows.preprocessing import Preprocessing
from clio_ml.tables.rows.upload import located_errors, reported
from clio_ml.tables.wording import listed
from clio_ml.tables.writers.assignments import Assignments
from clio_ml.tables.writers.output import Outputs
from clio_ml.tables.writers.results import Out, TableResult, table_paths


def predict_table(
    model: Any,
    data: Any,
    out: Out = None,
    *,
    format: str = "csv",
    force: bool = False,
    source: bool = False,
    nearest: int | None = None,
    progress: bool | Listener = False,
    **options: Any,
) -> TableResult:
    """Assign a table's rows to a model's clusters, with the model's columns and preprocessing.

    `model` is a result, a `Model`, a file, or a name on the server. `options` are the fields of `Reading`
    and `Execution`, and those in `PREDICTION_ROLES`; `columns` stand for the model's, in its order.
    """
    reading, roles, execution = for_a_model(options, PREDICTION_ROLES, "a prediction")
    paths = table_paths(out, format, nearest, "assignments", "counts")
    with Outputs(paths, force, data) as outputs, ExitStack() as stack:
        client, model = stack.enter_context(with_model(model, execution))
        reader, preprocessing = stack.enter_context(input_for(model, data, reading, roles))
        waiting: deque[Origin] = deque()  # of the rows that are on their way to the model
        blocks = reported(reader.blocks(waiting.append), stack.enter_context(listener(progress)))
        assignments = Assignments(len(model.centers), source, nearest, preprocessing.usual_distance)
        with located_errors(_snapshot(waiting), preprocessing.features or reader.features):
            predictions = client.predict_stream(model.bare(), preprocessing.applied(blocks))
            tables = assignments.deliver(predictions, _drained(waiting), outputs, out is None)
    summary = reader.summary()
    summary |= {"rows": reader.rows, "k": len(model.centers)}
    summary |= {"counts": assignments.counts.tolist(), "files": outputs.names}
    summary["warnings"] += assignments.warnings()
    for text in summary["warnings"]:
        warn(text)
    tables = {"assignments": None, "centers": None} | tables
    return TableResult(**tables, model=model, summary=summary).framed(reader.table.index)


@contextmanager
def with_model(model: Any, execution: Execution) -> Iterator[tuple[KMeansClient, Model]]:
    """A client, and the model that a result, a file or a name on the server stands for."""
    if on_server(model, execution):
        with connected(execution) as client:
            yield client, client.model(model)
        return
    if isinstance(model, str | os.PathLike):
        model = Model.load(model)
    elif isinstance(model, TableResult | KMeansResult):
        model = model.model
    elif not isinstance(model, Model):
        raise ParamsError(f"expected a model, its file or a result, not {type(model).__name__}")
    with connected(execution, model.centers.size) as client:
        yield client, model


@contextmanager
def input_for(
    model: Model, data: Any, reading: Reading, roles: Roles
) -> Iterator[tuple[Input, Preprocessing]]:
    """The table's columns that stand for the model's, and what turns them into the model's rows."""
    preprocessing = Preprocessing.of(model)
    if preprocessing.features:
        roles = replace(roles, sparse=preprocessing.sparse)
    if roles.missing == "mean" and preprocessing.means is None and not roles.sparse:
        raise ParamsError("this model has no column means to fill in; give --missing drop")
    with open_input(data, reading, roles, preprocessing.features, preprocessing.id_column) as reader:
        table, expected = reader.table, [feature.name for feature in preprocessing.features]
        by_position = not (table.named or table.is_matrix or roles.columns or reading.header is False)
        if by_position and preprocessing.named and expected:
            raise DataError(
                f"{table.name} has no header, and the model's columns are {listed(expected)}; "
                "give --no-header if they are in that order, or else --columns, as in --columns f1,f0"
            )
        if reader.pairs and preprocessing.means is not None:
            raise DataError(f"{table.name} is sparse, but the model was fitted to dense columns")
        if (
            not reader.pairs
            and (dims := sum(each.dims for each in reader.features)) != model.centers.shape[1]
        ):
            raise DataError(
                f"the model has {model.centers.shape[1]} columns, but {table.name} has {dims}; "
                "choose them with --columns"
            )
        yield reader, preprocessing


def _drained(waiting: deque[Origin]) -> Iterator[Origin]:
    """Each stays until the next is asked for, in case an error is about one of its rows."""
    while waiting:
        yield waiting[0]
        waiting.popleft()


def _snapshot(waiting: deque[Origin]) -> Iterator[Origin]:
    """Those that wait when the first is asked for. Another thread may still be adding to them."""
    yield from waiting.copy()
