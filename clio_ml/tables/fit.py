"""One call from a table to its clusters' tables."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from clio_client import MAIN_STAGE, Dataset, Event, KMeansClient, KMeansParams, KMeansResult, Prediction
from clio_client.contract.blocks import MAX_DIMS, Array, Block
from clio_client.contract.options import Params
from clio_client.errors import NameTakenError, ParamsError
from clio_client.progress import Listener, listener
from clio_ml.tables.execution import connected, on_server
from clio_ml.tables.options import Execution, Method, Reading, Roles, sorted_out
from clio_ml.tables.readers.table import made_up_names
from clio_ml.tables.rows.features import Feature
from clio_ml.tables.rows.input import Input, Origin, open_input
from clio_ml.tables.rows.lists import Pairs
from clio_ml.tables.rows.preprocessing import Preprocessing
from clio_ml.tables.rows.upload import Upload, uploaded
from clio_ml.tables.starts import centers_in, is_table, rows_with
from clio_ml.tables.writers import plots
from clio_ml.tables.writers.assignments import Assignments
from clio_ml.tables.writers.formats import check_sheet_rows
from clio_ml.tables.writers.output import WORKBOOK, Outputs
from clio_ml.tables.writers.profile import SCHEMA, Profile, dominance, has_profile, traits
from clio_ml.tables.writers.results import (
    INDEX,
    Out,
    TableResult,
    center_table,
    table_paths,
    write_communities,
)
from clio_ml.tables.writers.sample import view_of

type File = str | os.PathLike[str] | None

MOST_HELD_LABELS = 8_000_000  # of more rows, a fit leaves its labels to a prediction, which streams them
ORIGIN_ROWS = 1 << 16  # of a dataset, written at a time
# The fields of a result that its summary has too, where the method has them.
REPORTED = (
    *("objective", "iterations", "stop_reason", "seed", "metric", "device"),
    *("medoids", "sample_rows", "log_likelihood", "bic", "aic", "covariance", "m"),
)


def fit_table(
    data: Any = None,
    k: int | None = None,
    out: Out = None,
    *,
    dataset: str | Dataset | None = None,
    method: str = "kmeans",
    format: str = "csv",
    force: bool = False,
    source: bool = False,
    nearest: int | None = None,
    save_model: File = None,
    plot: File = None,
    communities: File = None,
    progress: bool | Listener = False,
    **options: Any,
) -> TableResult:
    """Cluster files, folders, a data frame or an array; or `dataset`, which is already registered.

    The tables are written in the folder `out`, if one is given. With `source`, the assignments name each
    row's file and position; `nearest` asks for a table of that many rows closest to each centre. `options`
    are the fields of the method's params and of `Reading`, `Roles` and `Execution`; `init_centroids` may be
    a table too.
    """
    job = _Job(*sorted_out(method, {"k": k, **options}))
    job.check(data, dataset, communities)
    stored_as = str(save_model) if on_server(save_model, job.execution) else None
    extras = {"model": None if stored_as else save_model, "plot": plot, "communities": communities}
    paths = table_paths(out, format, nearest, "assignments", "counts", "centers", "profile")
    if plot:
        plots.check(plot)
    with Outputs(paths | extras, force, data) as outputs, ExitStack() as stack:
        reader = None if data is None else stack.enter_context(open_input(data, job.reading, job.roles))
        params = job.params(reader)
        client = stack.enter_context(
            connected(job.execution, params.k * (reader.dims if reader else MAX_DIMS))
        )
        if stored_as and not force and stored_as in (model.name for model in client.models()):
            raise NameTakenError(f"the server has a model called {stored_as!r}; give --force to replace it")
        profiled = reader is not None and has_profile(reader)
        if reader:
            copy = bool(plot) or (profiled and not job.has_plain_means(params, reader))
            uploading = uploaded(client, reader, progress, measure=profiled or bool(save_model), copy=copy)
            rows, upload = stack.enter_context(uploading)
        else:
            rows = client.dataset(dataset or "")
            upload = _as_uploaded(rows)
        if WORKBOOK in paths:
            check_sheet_rows(rows.rows)

        result, predictions, moved = _fit(client, rows, job.started(params, upload), job.method, progress)

        assignments = Assignments(params.k, source, nearest)
        profile = Profile(params.k, upload) if profiled else None
        predictions = profile.watch(predictions) if profile else predictions
        hold = out is None or communities is not None
        tables = assignments.deliver(predictions, upload.origins, outputs, hold)
        tables["centers"] = center_table(result.centers, upload.preprocessing, job.pairs(reader, rows))
        if profile and not upload.rows:
            profile.take_means(
                _means(client, rows, params, result, assignments.counts, moved), assignments.counts
            )
        tables["profile"] = profile.table() if profile else SCHEMA.empty_table()
        for name in ("centers", "profile"):
            outputs.write(name, [tables[name]])
        if communities:
            ids, labels = tables["assignments"].column(0), tables["assignments"][INDEX]
            write_communities(outputs, ids.combine_chunks(), labels.to_numpy(), params.k)
        if plot:
            view = view_of(client, upload, rows.rows, result) if reader else None
            with outputs.draft("plot") as draft:
                plots.plot_fit(draft, view, assignments.counts, tables["profile"], moved)

        summary = (reader.summary() if reader else {"remarks": []}) | _summary(
            result, upload, assignments.counts
        )
        model = result.model
        if reader:
            model = replace(upload.preprocessing, usual_distance=assignments.usual_distance).stored_in(model)
        if stored_as:
            client.save_model(model, stored_as, replace=force)
        elif save_model:
            with outputs.draft("model") as draft:
                model.save(draft)
    summary["remarks"] += [*dominance(upload), *job.remarks(params)]
    summary["clusters"] = traits(tables["profile"], summary["counts"])
    summary |= {"refined": getattr(params, "refine", False), "files": outputs.names}
    if out is not None:
        tables["assignments"] = None
    return TableResult(**tables, model=model, summary=summary, result=result).framed(
        reader and reader.table.index
    )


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
        if self.roles.categorical and not is_table(self.given.get("init_centroids", {})):
            raise ParamsError("with categorical columns, init_centroids must be a table that has them")

    def params(self, reader: Input | None) -> Any:
        """Checked before any row is read. A start of known length stands in for a missing k."""
        given = dict(self.given)
        if ids := self.roles.start_ids:
            if given.get("k", len(ids)) != len(ids):
                raise ParamsError(f"there are {len(ids)} start ids, but k is {given['k']}")
            given["init_rows"] = np.arange(len(ids))  # until the ids have been found
        if "init_centroids" in given:
            by_name = reader and (reader.table.named or self.roles.categorical)
            features, pairs = reader.features if reader and by_name else [], reader.pairs if reader else None
            given["init_centroids"] = centers_in(given["init_centroids"], features, pairs, self.reading)
        for name, ndim in (("init_rows", 1), ("init_centroids", 2)):
            if "k" not in given and np.ndim(given.get(name, 0)) == ndim:
                given["k"] = len(given[name])
        return self.method.params(**self.method.settings(given))

    def started(self, params: Any, upload: Upload) -> Any:
        """The params, with their start in the terms of the uploaded rows."""
        preprocessing = upload.preprocessing
        if self.roles.start_ids:
            return replace(params, init_rows=rows_with(self.roles.start_ids, upload.origins))
        if "init_centroids" not in self.given or preprocessing.sparse:
            return params
        centers = params.init_centroids
        if self.roles.categorical:  # only now are the categories numbered
            centers = centers_in(self.given["init_centroids"], preprocessing.features, None, self.reading)
        if centers.shape[1] != sum(feature.width for feature in preprocessing.features):
            return params  # for the module to refuse
        blocks = preprocessing.applied([Block(centers)])
        return replace(params, init_centroids=np.concatenate([block.array for block in blocks]))

    def has_plain_means(self, params: Params, reader: Input) -> bool:
        """Whether one more iteration gives the profile, so that no copy of the rows is needed."""
        rewritten = self.roles.standardize or self.roles.missing == "mean" or self.roles.weight_column
        plain = not rewritten and all(feature.kind == "number" for feature in reader.features)
        return plain and isinstance(params, KMeansParams) and params.metric == "euclidean"

    def pairs(self, reader: Input | None, rows: Dataset) -> Pairs | None:
        if reader:
            return reader.pairs
        return Pairs(self.reading.item_delimiter, self.reading.kv_delimiter) if rows.sparse else None

    def remarks(self, params: Any) -> list[str]:
        if self.given.keys() & {"k", "init_centroids", "init_rows"} or self.roles.start_ids:
            return []
        return [f"No --k was given, so {params.k} was assumed; `clio choose-k` compares numbers of clusters"]


def _as_uploaded(dataset: Dataset) -> Upload:
    runs = [range(dataset.rows)[start : start + ORIGIN_ROWS] for start in range(0, dataset.rows, ORIGIN_ROWS)]
    origins = [
        Origin(dataset.name, "row", run, run.start, run.start, np.broadcast_to(True, len(run)), {})
        for run in runs
    ]
    features = [Feature("features", "pairs")] if dataset.sparse else map(Feature, made_up_names(dataset.dims))
    return Upload(Preprocessing(list(features)), origins)


def _fit(
    client: KMeansClient, rows: Dataset, params: Params, method: Method, progress: bool | Listener
) -> tuple[KMeansResult, Iterable[Prediction], list[int]]:
    """The result, what it says of each row, and how many rows moved in each iteration."""
    moved = []
    labels = not params.labels_by_predict or (rows.rows <= MOST_HELD_LABELS and not method.is_soft)
    with listener(progress) as show:

        def on_event(event: Event) -> None:
            if event.stage == MAIN_STAGE:
                moved.append(event.moved)
            if show:
                show(event)

        result = client.fit(rows, params, labels=labels, progress=on_event)
    if result.labels is None or result.distances is None:
        return result, client.predict_stream(result, rows), moved
    return result, [Prediction(result.labels, result.distances)], moved


def _means(
    client: KMeansClient, rows: Dataset, params: Any, result: KMeansResult, counts: Array, moved: list[int]
) -> Array:
    """Of the rows that are nearest to each centre."""
    if moved[-1:] == [0] and params.n_init == 1 and params.center != "median":
        return result.centers
    means, used = np.zeros_like(result.centers), np.flatnonzero(counts)
    means[used] = client.fit(rows, KMeansParams(len(used), 1, params.threads, result.centers[used])).centers
    return means


def _summary(result: KMeansResult, upload: Upload, counts: Array) -> dict[str, Any]:
    reported = {name: np.asarray(getattr(result, name)) for name in REPORTED if hasattr(result, name)}
    if "medoids" in reported:  # as the assignments count them: with the rows that were dropped
        kept = np.concatenate([origin.kept for origin in upload.origins])
        reported["medoids"] = np.flatnonzero(kept)[reported["medoids"]]
    return {
        "rows": int(counts.sum()),
        "k": len(counts),
        "counts": counts.tolist(),
        "standardized": upload.preprocessing.scales is not None,
        **{name: value.tolist() for name, value in reported.items()},
        "warnings": list(result.warnings),
    }
