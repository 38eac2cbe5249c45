"""One call from a table to its clusters' tables."""

import os
import warnings
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from clio_client import MAIN_STAGE, ClioWarning, Dataset, Event, KMeansClient, KMeansResult
from clio_client.contract.blocks import MAX_DIMS, Array
from clio_client.contract.options import Params
from clio_client.errors import NameTakenError, ParamsError
from clio_client.progress import Listener, listener
from clio_ml.tables import plots
from clio_ml.tables.execution import connected, on_server
from clio_ml.tables.input import Input, open_input
from clio_ml.tables.options import Execution, Method, Reading, Roles, sorted_out
from clio_ml.tables.output import Outputs
from clio_ml.tables.pairs import Pairs
from clio_ml.tables.preprocessing import Preprocessing
from clio_ml.tables.readers.table import made_up_names
from clio_ml.tables.results import (
    INDEX,
    Assignments,
    Out,
    TableResult,
    center_table,
    table_paths,
    write_communities,
)
from clio_ml.tables.sample import Sample
from clio_ml.tables.starts import centers_in, rows_with
from clio_ml.tables.streams import spool
from clio_ml.tables.upload import uploaded

File = str | os.PathLike[str] | None


def fit_table(
    data: Any = None,
    k: int | None = None,
    out: Out = None,
    *,
    dataset: str | Dataset | None = None,
    method: str = "kmeans",
    format: str = "csv",
    force: bool = False,
    save_model: File = None,
    plot: File = None,
    communities: File = None,
    progress: bool | Listener = False,
    **options: Any,
) -> TableResult:
    """Cluster a file, a folder, a data frame or an array; or `dataset`, which is already registered.

    The tables are written in the folder `out`, if one is given. `options` are the fields of the method's
    params and of `Reading`, `Roles` and `Execution`; `init_centroids` may be a table too.
    """
    job = _Job(*sorted_out(method, {"k": k, **options}))
    job.check(data, dataset, communities)
    stored_as = str(save_model) if on_server(save_model, job.execution) else None
    extras = {"model": None if stored_as else save_model, "plot": plot, "communities": communities}
    paths = table_paths(out, format, "assignments", "counts", "centers")
    sample = Sample(plots.SAMPLE_ROWS) if plot and dataset is None else None
    if plot:
        plots.check(plot)
    with Outputs(paths | extras, force, data) as outputs, ExitStack() as stack:
        reader = None if data is None else stack.enter_context(open_input(data, job.reading, job.roles))
        pairs = reader.pairs if reader else None
        params = job.params(reader)
        client = stack.enter_context(connected(job.execution, _centroid_values(params, reader)))
        if stored_as and not force and stored_as in (model.name for model in client.models()):
            raise NameTakenError(f"the server has a model called {stored_as!r}; give --force to replace it")
        appended = stack.enter_context(spool())
        if reader:
            upload = uploaded(client, reader, progress, sample, appended.append, means=bool(save_model))
            rows, preprocessing = stack.enter_context(upload)
        else:
            rows = client.dataset(dataset or "")
            pairs = Pairs(job.reading.item_delimiter, job.reading.kv_delimiter) if rows.sparse else None
            preprocessing = Preprocessing(["features"] if pairs else made_up_names(rows.dims), rows.sparse)

        params = job.started(params, preprocessing, appended)
        result, curve = _fit(client, rows, params, progress)
        refined = getattr(params, "refine", False)

        model = preprocessing.noted_in(result.model) if reader else result.model
        assigner = Assignments(len(result.centers), appended if reader and reader.appended else None)
        hold = out is None or communities is not None
        assignments = assigner.deliver(client.predict_stream(result, rows), outputs, hold)
        centers = center_table(preprocessing.unscaled(result.centers), preprocessing.columns, pairs)
        if "centers" in outputs.paths:
            outputs.write("centers", [centers])
        if communities and assignments is not None:
            ids, labels = assignments.column(0).combine_chunks(), assignments[INDEX].to_numpy()
            write_communities(outputs, ids, labels, len(centers))
        if plot:
            view = _view(client, sample, result, preprocessing) if sample else None
            curve = _unrefined(client, rows, params, result) if refined else curve
            with outputs.draft("plot") as draft:
                plots.plot_fit(draft, view, assigner.counts, curve)
        if stored_as:
            client.save_model(model, stored_as, replace=force)
        elif save_model:
            with outputs.draft("model") as draft:
                model.save(draft)
    summary = (reader.summary() if reader else {}) | _summary(result, preprocessing, assigner.counts)
    summary |= {"refined": refined, "files": outputs.names}
    kept = assignments if out is None else None
    found = TableResult(kept, assigner.count_table(), centers, model, summary, result)
    return found.framed(reader.kept_index()) if reader else found


@dataclass(frozen=True)
class _Job:
    method: Method
    reading: Reading
    roles: Roles
    execution: Execution
    given: dict[str, Any]  # the options of the method

    def check(self, data: Any, dataset: Any, communities: File) -> None:
        if (data is None) == (dataset is None):
            raise ParamsError("give a table or a dataset to cluster, but not both")
        if dataset is not None and (roles := self.roles.changed()):
            raise ParamsError(f"{roles[0]} applies to a table; a dataset is clustered as it is")
        if (self.roles.start_ids or communities) and not self.roles.id_column:
            raise ParamsError("start ids and communities need the column of ids: give --id-column")
        if self.roles.start_ids and "init_rows" not in self.method.params.options():
            raise ParamsError("this method cannot start from given rows, so it takes no start ids")
        if self.roles.start_ids and "init_rows" in self.given:
            raise ParamsError("give one start, not both start_ids and init_rows")

    def params(self, reader: Input | None) -> Params:
        """Checked before any row is read. A start of known length stands in for a missing k."""
        given = dict(self.given)
        if ids := self.roles.start_ids:
            if given.get("k", len(ids)) != len(ids):
                raise ParamsError(f"there are {len(ids)} start ids, but k is {given['k']}")
            given["init_rows"] = np.arange(len(ids))  # until the ids have been found
        if "init_centroids" in given:
            features = reader.features if reader and reader.table.named else None
            centers = centers_in(
                given["init_centroids"], features, reader.pairs if reader else None, self.reading
            )
            given["init_centroids"] = centers
        for name, ndim in (("init_rows", 1), ("init_centroids", 2)):
            if "k" not in given and np.ndim(given.get(name, 0)) == ndim:
                given["k"] = len(given[name])
        return self.method.params(**self.method.settings(given))

    def started(
        self, params: Any, preprocessing: Preprocessing, appended: Iterable[pa.RecordBatch]
    ) -> Params:
        """The params, with their start in the terms of the uploaded rows."""
        start = {}
        if self.roles.start_ids:
            start["init_rows"] = rows_with(self.roles.start_ids, appended)
        elif "init_centroids" in self.given and params.init_centroids.shape[1] == len(preprocessing.columns):
            start["init_centroids"] = preprocessing.scaled(params.init_centroids)
        started: Params = replace(params, **start)
        return started


def _centroid_values(params: Any, reader: Input | None) -> int:
    return int(params.k) * (len(reader.features) if reader and not reader.pairs else MAX_DIMS)


def _fit(
    client: KMeansClient, rows: Dataset, params: Params, progress: bool | Listener
) -> tuple[KMeansResult, plots.Curve]:
    moved = []
    with listener(progress) as show:

        def on_event(event: Event) -> None:
            if event.stage == MAIN_STAGE:
                moved.append(event.moved)
            if show:
                show(event)

        return client.fit(rows, params, progress=on_event), plots.Curve(moved)


def _unrefined(client: KMeansClient, rows: Dataset, params: Any, result: KMeansResult) -> plots.Curve:
    """A refined fit reports only its last iterations, so the descent before them is run again."""
    with warnings.catch_warnings(action="ignore", category=ClioWarning):
        plain, curve = _fit(client, rows, replace(params, refine=False, seed=result.seed), False)
    return replace(curve, gain=1 - result.objective / plain.objective if plain.objective else 0.0)


def _view(
    client: KMeansClient, sample: Sample, result: KMeansResult, preprocessing: Preprocessing
) -> plots.View:
    rows, columns, points = sample.finish()
    labels, centers = client.predict(result, rows).labels, result.centers[:, columns]
    if result.metric == "cosine":  # only directions count: each centre is drawn among its unit rows
        points = points / np.linalg.norm(points, axis=1, keepdims=True)
        lengths = np.bincount(labels, (points * centers[labels]).sum(axis=1), len(centers))
        centers = centers * (lengths / np.bincount(labels, minlength=len(centers)).clip(1))[:, None]
    if preprocessing.sparse or len(columns) > 2 or result.metric == "cosine":
        return plots.projected(points, labels, centers)
    points, centers, names = (
        preprocessing.unscaled(points),
        preprocessing.unscaled(centers),
        preprocessing.columns,
    )
    if len(columns) == 1:
        points, centers = np.column_stack([points, labels]), np.column_stack([centers, range(len(centers))])
    return plots.View(points, labels, centers, [*names, "cluster"][:2])


def _summary(result: KMeansResult, preprocessing: Preprocessing, counts: Array) -> dict[str, Any]:
    reported = "objective", "iterations", "stop_reason", "seed", "metric", "device", "medoids", "sample_rows"
    return {
        "rows": int(counts.sum()),
        "k": len(counts),
        "counts": counts.tolist(),
        "standardized": preprocessing.scales is not None,
        **{name: np.asarray(getattr(result, name)).tolist() for name in reported if hasattr(result, name)},
        "warnings": list(result.warnings),
    }
