"""How an estimator takes its rows, and where its work runs."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from sklearn.utils.validation import validate_data
from threadpoolctl import ThreadpoolController

import clio_ml
from chimod_server.devices.cpu.thread_pool import CORES, limited_to
from clio_client import KMeansClient, KMeansResult, Model, Prediction
from clio_client.contract.blocks import Array, is_real
from clio_client.contract.inputs import whole_block
from clio_client.contract.numeric import RoundingError, VectorsError
from clio_client.contract.options import Params
from clio_client.contract.results import issuing_warnings
from clio_client.errors import InputError
from clio_client.progress import Listener

FLOATS: list[np.dtype[Any]] = [np.dtype(np.float64), np.dtype(np.float32)]

# Kept outside the estimators, which predicting must not change, and which are pickled.
_models: WeakKeyDictionary[Placed, Model] = WeakKeyDictionary()


class Placed:
    """Fits and predicts in this process or, if the estimator has one, on its `server`."""

    server: str | None

    def _rows(self, X: Any, reset: bool = False) -> Any:
        """An array in its own type, or a CSR matrix. Values that are not finite are found later.

        scikit-learn's check costs as much as a small fit, copies narrow rows, and changes the warning filters
        of every thread meanwhile. So it only words what ours refuses.
        """
        plain = type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype in FLOATS
        if plain and not hasattr(self, "feature_names_in_"):
            if reset:
                self.n_features_in_: int = X.shape[1]
            if X.shape[1] == getattr(self, "n_features_in_", X.shape[1]):
                return X
        if not hasattr(X, "tocsr"):
            try:
                rows = whole_block(X)
            except RoundingError, VectorsError:
                raise  # their check would pass over the one, and not explain the other
            except InputError:
                pass
            else:
                validate_data(self, X if rows.columns else rows.values, reset=reset, skip_check_array=True)
                return rows.values
        elif X.ndim == 2 and all(X.shape) and is_real(X.dtype):
            return validate_data(self, X.tocsr(), reset=reset, skip_check_array=True)
        return validate_data(self, X, reset=reset, accept_sparse="csr", dtype=FLOATS, ensure_all_finite=False)

    def _run(
        self, X: Any, params: Params, weights: Any, progress: bool | Listener = False, labels: bool = True
    ) -> KMeansResult:
        with issuing_warnings.set(False), thread_limits():  # estimators warn in scikit-learn's words
            if self.server is None:
                return clio_ml.fit(X, params, weights=weights, labels=labels, progress=progress)
            with KMeansClient(self.server) as client:
                return client.fit(X, params, weights=weights, labels=labels, progress=progress)

    def _kept_model(self, centers: Array, metric: str, module: str, **arrays: Array) -> Model:
        """The same object for as long as the attributes are the same, so that it is prepared once."""
        kept = _models.get(self)
        if not (
            kept
            and (kept.metric, kept.module) == (metric, module)
            and kept.has_centers(centers)
            and all(np.array_equal(kept.arrays[name], array) for name, array in arrays.items())
        ):
            kept = _models[self] = Model(centers, metric, module, arrays=arrays)
        return kept

    def _predicted(self, model: Model, rows: Any, top: int | None = None) -> Prediction:
        if self.server is None:
            with thread_limits():
                return clio_ml.predict(model, rows, top=top)
        with KMeansClient(self.server) as client:
            return client.predict(model, rows, top=top)


def thread_limits() -> AbstractContextManager[None]:
    """Use no more threads than scikit-learn would: it obeys `threadpool_limits` and OMP_NUM_THREADS."""
    threads = min([library.num_threads for library in _openmp_libraries()], default=CORES)
    return limited_to(threads) if threads < CORES else nullcontext()


@cache
def _openmp_libraries() -> list[Any]:
    return list(ThreadpoolController().select(user_api="openmp").lib_controllers)
