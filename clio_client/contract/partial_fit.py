"""The options of `ml_partial_fit`."""

import json
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from clio_client.contract.backend import ModelInfo, check_name
from clio_client.contract.blocks import Array
from clio_client.contract.columnar import is_table
from clio_client.contract.inputs import whole_block
from clio_client.contract.options import Params, option
from clio_client.contract.params import MAX_SEED
from clio_client.contract.results import KMeansResult, Model
from clio_client.errors import ParamsError

STREAM_METRICS = ("euclidean", "cosine")
UPDATABLE_MODULES = ("ml_kmeans", "ml_bisecting_kmeans", "ml_partial_fit")


@dataclass(frozen=True, eq=False)
class PartialFitParams(Params):
    """Add rows to a k-means model. `of` fills in the fields from `centers` on, which are the model's."""

    module: ClassVar[str] = "ml_partial_fit"

    decay: float = option(1.0, float, "what the weight of all earlier rows is multiplied by", high=1)
    k: int | None = option(None, int, "number of clusters; by default the model's, and never fewer", low=1)
    metric: str | None = option(None, str, "by default the model's, or euclidean", choices=STREAM_METRICS)
    seed: int = option(0, int, "seed of a new model's start", high=MAX_SEED)
    threads: int = option(256, int, "most threads to use; never changes a result", low=1)
    name: str | None = option(None, str, "a saved model to update in place")
    batch_id: str | None = option(None, str, "a saved model counts the rows of one id once")
    prepared: bool = option(False, bool, "the rows have the model's columns and scaling already")
    counted: bool = option(False, bool, "the model has these rows already: only measure them")
    centers: Array | None = option(None, np.ndarray, "the model's centres")
    counts: Array | None = option(None, np.ndarray, "the rows in each of its clusters")
    masses: Array | None = option(None, np.ndarray, "their weight, if it differs from the counts")
    summary: Array | None = option(None, np.ndarray, "what earlier updates have kept")
    columns: str | None = option(None, str, "the names of its columns, as a JSON list")
    column_means: Array | None = option(None, np.ndarray, "the means of its columns")
    column_scales: Array | None = option(None, np.ndarray, "the scales of its columns")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.name is not None:
            check_name(self.name)
        elif self.batch_id is not None:
            raise ParamsError("batch_id applies to a saved model, so it needs the model's name")
        elif self.centers is None and self.k is None:
            raise ParamsError("without a model to update, give k to begin a new one")
        if self.centers is not None and np.ndim(self.centers) != 2:
            raise ParamsError(f"centers must be k x dims, not of shape {np.shape(self.centers)}")

    @classmethod
    def of(cls, model: KMeansResult | Model | ModelInfo | str | None, **options: Any) -> Self:
        """For a model, a saved model's name, or None to begin a new one."""
        if model is None:
            return cls(**options)
        if isinstance(model, ModelInfo | str):
            return cls(name=model if isinstance(model, str) else model.name, **options)
        if not isinstance(model, KMeansResult | Model):
            raise ParamsError(f"expected a result, a Model, a name or None, not {type(model).__name__}")
        if model.module not in UPDATABLE_MODULES or model.metric not in STREAM_METRICS:
            raise ParamsError(
                f"partial_fit updates k-means under {' or '.join(STREAM_METRICS)}, "
                f"not a model of {model.module} under {model.metric}"
            )
        if options.get("metric") not in (None, model.metric):
            raise ParamsError(f"the model's metric is {model.metric}, and cannot become {options['metric']}")
        options["metric"] = model.metric
        if not options.get("prepared"):
            if model.preprocessing:
                raise ParamsError(
                    f"the model's columns come from steps that partial_fit cannot apply "
                    f"({', '.join(model.preprocessing)}); use update_table or `clio update`"
                )
            options["columns"] = None if model.columns is None else json.dumps(model.columns)
            options |= {"column_means": model.column_means, "column_scales": model.column_scales}
        counts = model.counts if isinstance(model, KMeansResult) else model.arrays.get("counts")
        options |= {name: model.arrays.get(name) for name in ("masses", "summary")}
        options |= {"centers": model.centers, "counts": counts}
        return cls(**options)

    def features_of(self, data: Any) -> Any:
        """Of a data frame, only the model's columns: the others need not be numbers."""
        return (
            whole_block(data, columns=model.columns) if is_table(data) and (model := self.model()) else data
        )

    def model(self) -> Model | None:
        """The centres, and how the caller's rows become theirs."""
        if self.centers is None:
            return None
        try:
            columns = None if self.columns is None else json.loads(self.columns)
        except ValueError, RecursionError:
            raise ParamsError("columns must be a JSON list of names") from None
        means, scales = self.column_means, self.column_scales
        return Model(
            self.centers,
            self.metric or "euclidean",
            columns=columns,
            column_means=means,
            column_scales=scales,
        )
