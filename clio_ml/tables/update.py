"""Adding a table's rows to a saved model."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any
lazy import fcntl

from clio_client.contract.partial_fit import PartialFitParams
from clio_client.errors import ParamsError
from clio_client.progress import Listener, listener
from clio_ml.tables.execution import on_server
from clio_ml.tables.options import UPDATE_ROLES, for_a_model
from clio_ml.tables.predict import input_for, with_model
from clio_ml.tables.readers.sources import reading_errors
from clio_ml.tables.rows.upload import located_errors, reported
from clio_ml.tables.streams import spool
from clio_ml.tables.writers.output import Outputs
from clio_ml.tables.writers.results import TableResult


def update_table(
    model: Any,
    data: Any,
    *,
    decay: float = 1.0,
    k: int | None = None,
    batch_id: str | None = None,
    save_model: Any = None,
    force: bool = False,
    progress: bool | Listener = False,
    **options: Any,
) -> TableResult:
    """`partial_fit` on a table's rows, with the model's columns and preprocessing.

    `model` is a result, a `Model`, a file, or a name on the server. A name is updated in place, and so is a
    file unless `save_model` gives another. `options` are as for `predict_table`, and `weight_column`.
    """
    reading, roles, execution = for_a_model(options, UPDATE_ROLES, "an update")
    name = model if on_server(model, execution) else None
    if name and save_model:
        raise ParamsError("a model on the server is updated in place, so it takes no save_model")
    is_file = not name and isinstance(model, str | os.PathLike)
    in_place = is_file and not save_model
    with (
        _locked(model) if is_file and os.name == "posix" else nullcontext(),
        Outputs({"model": model if in_place else save_model}, force or in_place, data) as outputs,
        with_model(model, execution) as (client, old),
        input_for(old, data, reading, roles) as (reader, preprocessing),
        spool() as origins,
        listener(progress) as on_event,
    ):
        params = PartialFitParams.of(name or old, decay=decay, k=k, batch_id=batch_id, prepared=True)
        with located_errors(origins, preprocessing.features or reader.features):
            result = client.fit(
                preprocessing.applied(reported(reader.blocks(origins.append), on_event)), params
            )
        new = replace(old, centers=result.centers, arrays=result.model.arrays)
        if outputs.paths:
            with outputs.draft("model") as draft:
                new.save(draft)
    summary = reader.summary() | {"added_rows": reader.rows, "rows": int(result.counts.sum())}
    summary |= {"k": len(new.centers), "counts": result.counts.tolist(), "files": outputs.names}
    return TableResult(assignments=None, counts=None, centers=None, model=new, summary=summary)


@contextmanager
def _locked(path: Any) -> Iterator[None]:
    """Wait for other updates of this file. Each replaces it, and then the new file has to be locked."""
    with ExitStack() as stack:
        with reading_errors(str(path)):
            while True:
                fcntl.flock(file := stack.enter_context(open(path, "rb")), fcntl.LOCK_EX)
                if os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                    break
                stack.close()
        yield
