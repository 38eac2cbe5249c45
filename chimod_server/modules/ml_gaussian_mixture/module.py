"""The `ml_gaussian_mixture` module."""

import math
from typing import Any

import numpy as np

from chimod_server.devices.cpu.machine import usable_memory
from chimod_server.modules.ml_gaussian_mixture.memberships import Densities, densities
from chimod_server.modules.ml_gaussian_mixture.method import MixtureMethod, moments_for
from chimod_server.modules.ml_gaussian_mixture.moments import triangle
from chimod_server.modules.soft.loop import Estimate, Run
from chimod_server.modules.soft.module import SoftModule
from chimod_server.modules.soft.moments import Means
from chimod_server.modules.soft.passes import thread_bytes, weight_scale
from chimod_server.numerics.elementary import logs
from chimod_server.passes.rows import Rows
from chimod_server.passes.source import RowsInfo
from clio_client.contract.results import Model
from clio_client.contract.soft import (
    COVARIANCES,
    MATRICES,
    GaussianMixtureParams,
    GaussianMixtureResult,
    covariances_shape,
)
from clio_client.errors import DataError, LimitError, ParamsError

# The last, next, best, saved and landmark estimates each have covariances and their factors. The rest are
# the factors as the kernel reads them, and the arrays between moments and covariances.
COPIES = 15
MEMORY = usable_memory()  # a fit in the caller's process has no other limit


class GaussianMixtureModule(SoftModule[GaussianMixtureParams]):
    params = GaussianMixtureParams
    name = "a Gaussian mixture"
    has_densities = True

    def method(self, rows: Rows, params: GaussianMixtureParams) -> MixtureMethod:
        return MixtureMethod(rows, params)

    def memberships(self, estimate: Estimate) -> Densities:
        means = estimate["centers"] + estimate.get("remainders", 0.0)
        factors = np.asarray(estimate["precisions_cholesky"], np.float64)
        return densities(COVARIANCES[int(estimate["covariance"])], estimate["weights"], means, factors)

    def rounded(self, estimate: Estimate, dtype: np.dtype[Any]) -> Estimate:
        """A component can be thinner than float32's rounding, so what that takes from the means is kept."""
        if dtype == np.float64:
            return estimate
        rounded = super().rounded(estimate, dtype)
        return {**rounded, "remainders": estimate["centers"] - rounded["centers"]}

    def loop_bytes(self, info: RowsInfo, params: GaussianMixtureParams) -> int:
        k, dims, covariance = params.k, info.dims, params.covariance
        shape = covariances_shape(covariance, k, dims)
        if params.init_covariances is not None and params.init_covariances.shape != shape:
            raise ParamsError(
                f"init_covariances has shape {params.init_covariances.shape}, but {covariance} covariances "
                f"with k={k} and {dims} columns need {shape}"
            )
        values = math.prod(shape)
        kinds = moments_for(covariance, np.empty((0, dims))), Means(np.zeros(dims), with_norms=True)
        passes = max(thread_bytes(info, k, moments.shape(k, dims)) for moments in kinds)
        nbytes = passes + 8 * COPIES * (values + k * dims)
        if nbytes > MEMORY:
            raise LimitError(
                f"{covariance} covariances with k={k} and {dims:,} columns need {nbytes / 2**30:,.1f} GiB of "
                f'memory, and there are {MEMORY / 2**30:,.1f}; use covariance="diag" or a lower k'
            )
        return nbytes

    def check_arrays(self, model: Model) -> None:
        (k, dims), number = model.centers.shape, model.arrays.get("covariance")
        if number is None or number.shape or number not in range(len(COVARIANCES)):
            raise DataError(f"a mixture's arrays must have covariance, a position among {COVARIANCES}")
        covariance = COVARIANCES[int(number)]
        shapes = {"weights": (k,), "precisions_cholesky": covariances_shape(covariance, k, dims)}
        if "remainders" in model.arrays:
            shapes["remainders"] = k, dims
        for name, shape in shapes.items():
            array = model.arrays.get(name)
            if array is None or array.shape != shape or not np.isfinite(array).all():
                raise DataError(f"this mixture's arrays must have {name}, finite numbers of shape {shape}")
        weights, factors = model.arrays["weights"], model.arrays["precisions_cholesky"]
        if weights.min() < 0 or not weights.any():
            raise DataError("a mixture's weights must not be negative, nor all zero")
        triangular = covariance in MATRICES
        if (factors.diagonal(0, -2, -1) if triangular else factors).min() <= 0:
            raise DataError("a mixture's precisions_cholesky must have a positive diagonal")
        if triangular and np.tril(factors, -1).any():
            raise DataError("a mixture's precisions_cholesky must be upper triangular")

    def result(
        self, rows: Rows, params: GaussianMixtureParams, run: Run, **fields: Any
    ) -> GaussianMixtureResult:
        free = _free_parameters(params.covariance, params.k, rows.info.dims)
        deviance = 2 * fields["objective"]
        log_weight = logs(run.progress.weight) - logs(weight_scale(rows.info))
        found = np.count_nonzero(run.estimate["weights"])
        return GaussianMixtureResult(
            **fields,
            bic=deviance + free * float(log_weight),
            aic=deviance + 2 * free,
            lower_bounds=-run.progress.history,
            warnings=(f"only {found} of k={params.k} components have weight",) if found < params.k else (),
        )


def _free_parameters(covariance: str, k: int, dims: int) -> int:
    covariances = {"full": k * triangle(dims), "diag": k * dims, "spherical": k, "tied": triangle(dims)}
    return covariances[covariance] + k * dims + k - 1
