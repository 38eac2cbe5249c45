"""Expectation-maximisation: from the moments of a pass to weights, means and covariances."""

from typing import NamedTuple

import numpy as np

from chimod_server.modules.ml_gaussian_mixture.linear import inverse_factors, product
from chimod_server.modules.ml_gaussian_mixture.memberships import (
    NEGLIGIBLE,
    Densities,
    densities,
    nearest_center,
)
from chimod_server.modules.ml_gaussian_mixture.moments import Scatters, Variances, as_matrices
from chimod_server.modules.soft.loop import Estimate, Run, Step
from chimod_server.modules.soft.moments import Means, Moments, origin_near
from chimod_server.modules.soft.passes import Sums, summed
from chimod_server.passes.rows import Rows
from chimod_server.passes.steps import Steps
from clio_client.contract.blocks import Array
from clio_client.contract.soft import (
    COLLAPSED,
    COVARIANCES,
    MATRICES,
    GaussianMixtureParams,
    covariances_shape,
)
from clio_client.errors import DataError, ParamsError

# By default a variance gains REG_COVAR, or this share of its column's whole variance if that is less.
REG_COVAR, NARROW_SHARE = 1e-6, 1e-4
# It gains at least this share of itself, or rounding would swamp the floor in a wide repeated column.
RELATIVE_FLOOR = 2.0**-40
# A covariance is a difference of moments. It is found again about a better origin if cancellation magnifies
# their rounding this many times, unless they are within NO_BETTER of its variances.
CANCELLATION, NO_BETTER = 2.0**24, 4.0
MOST_PASSES = 24  # in an iteration; each brings the origins 2**52 times nearer, and nearly always one does


class _Overall(NamedTuple):
    """All the rows as one cluster."""

    mean: Array  # (dims,)
    scatter: Array  # (1, dims), or (1, dims, dims) for a tied mixture: the mean products about `mean`
    variances: Array  # (1, dims); 0 for a column that is constant but for rounding


class _Factored(NamedTuple):
    """Covariances as (count, dims, dims) matrices, or as (k, dims) variances. A sphere has dims of 1."""

    covariances: Array
    factors: Array  # Cholesky's, of the precisions; 0 on the diagonal where there is none

    def are_precise(self, squares: Array) -> bool:
        """Whether they have kept enough digits of the mean `squares` that they were subtracted from."""
        variances = _diagonals(self.covariances)
        lossy = (squares > NO_BETTER * variances).any(axis=1)
        if not lossy.any():
            return True
        roots, variances, squares = _diagonals(self.factors)[lossy], variances[lossy], squares[lossy]
        if not roots.all():
            return False
        # Digits cancel once in the subtraction, and again in the elimination that leaves the pivots.
        with np.errstate(over="ignore"):
            loss = (squares / variances).max(axis=1) * (variances * roots * roots).max(axis=1)
        return bool(loss.max() < CANCELLATION)


class MixtureMethod:
    default_tol = 1e-4

    def __init__(self, rows: Rows, params: GaussianMixtureParams) -> None:
        self._rows, self._params, self._covariance = rows, params, params.covariance
        self._overall: _Overall | None = None
        k, dims = params.k, rows.info.dims
        self._shape = covariances_shape(self._covariance, k, dims)
        self._stacked_shape = (-1, dims, dims) if self._covariance in MATRICES else (k, -1)

    def started(self, centers: Array) -> Steps[Estimate]:
        """What is not given comes from the rows that are nearest each centre."""
        params, estimate = self._params, dict[str, Array]()
        if params.init_weights is None or params.init_covariances is None:
            found, _ = yield from self._from_own_origins(nearest_center(centers), centers, None)
            # A centre with no rows begins with the weight of one, and so may yet win some.
            weights = np.where(found["weights"] > 0, found["weights"], 1 / self._rows.info.rows)
            estimate = {**found, "weights": weights / weights.sum()}
        if params.init_centroids is not None or not estimate:
            estimate["centers"] = centers
        if params.init_weights is not None:
            estimate["weights"] = params.init_weights.astype(np.float64)
        if params.init_covariances is not None:
            given = yield from _factored(self._stacked(params.init_covariances.astype(np.float64)))
            if not _diagonals(given.factors).all():
                raise ParamsError("init_covariances must be positive definite")
            estimate |= self._arrays(given)
        return estimate

    def improved(self, estimate: Estimate) -> Steps[Step]:
        means, factors = estimate["centers"], estimate["precisions_cholesky"]
        memberships = densities(self._covariance, estimate["weights"], means, factors, NEGLIGIBLE)
        before = _Factored(self._stacked(estimate["covariances"]), self._stacked(factors))
        step = None
        if self._covariance in ("tied", "spherical"):
            step = yield from self._from_one_origin(memberships, means, before)
        return step or (yield from self._from_own_origins(memberships, means, before))

    def has_converged(self, run: Run, step: Step, tol: float) -> bool:
        history = run.progress.history
        return bool(len(history) and abs(step.totals.cost / step.totals.weight - history[-1]) < tol)

    def _from_own_origins(
        self, memberships: Densities, means: Array, before: _Factored | None
    ) -> Steps[Step]:
        """From moments about each component's mean. One with no members keeps that mean."""
        for _ in range(MOST_PASSES):
            sums = yield from summed(self._rows, memberships, moments_for(self._covariance, means))
            means, (squares, covariances) = means + sums.shifts, self._covariances(sums)
            after = yield from self._completed(sums, means, covariances, before)
            if after.are_precise(squares):
                break
        return self._step(sums, means, after)

    def _from_one_origin(self, memberships: Densities, means: Array, before: _Factored) -> Steps[Step | None]:
        """The quick way for a tied or spherical mixture. None if too many digits cancel in it.

        A tied covariance is the rows' scatter, which never changes, less that of the means.
        """
        overall = (yield from self._overall_moments()) if self._covariance == "tied" else None
        origin = overall.mean if overall else origin_near(means)
        squares = _diagonals(overall.scatter) if overall else self._per_variance(np.square(means - origin))
        if not before.are_precise(squares):  # so far a guess, which saves a pass
            return None
        sums = yield from summed(self._rows, memberships, Means(origin, with_norms=not overall))
        if overall:
            covariances = overall.scatter - _between(sums)
        else:
            squares = sums.seconds[:, None] / (sums.divisors * len(origin))
            covariances = squares - self._per_variance(np.square(sums.shifts))
        means = np.where(sums.masses[:, None] > 0, origin + sums.shifts, means)
        after = yield from self._completed(sums, means, covariances, before)
        return self._step(sums, means, after) if after.are_precise(squares) else None

    def _completed(
        self, sums: Sums, means: Array, covariances: Array, before: _Factored | None
    ) -> Steps[_Factored]:
        """With their floor and their factors. A component with no members keeps its covariance."""
        covariances = yield from self._floored(covariances, means)
        if self._covariance != "tied" and not sums.masses.all():
            empty = sums.masses == 0
            covariances[empty] = before.covariances[empty] if before else (yield from self._broad())
        return (yield from _factored(covariances))

    def _covariances(self, sums: Sums) -> tuple[Array, Array]:
        """The mean squares about the origins, and the covariances about the means."""
        shifts, dims = sums.shifts, self._rows.info.dims
        if self._covariance == "full":
            products = as_matrices(sums.seconds, dims) / sums.divisors[:, None]
            return _diagonals(products), products - shifts[:, :, None] * shifts[:, None, :]
        if self._covariance == "tied":
            products = as_matrices(sums.seconds, dims) / sums.totals.weight
            return _diagonals(products), products - _between(sums)
        squares = sums.seconds.reshape(-1, dims) / sums.divisors
        return self._per_variance(squares), self._per_variance(squares - shifts * shifts)

    def _floored(self, covariances: Array, means: Array) -> Steps[Array]:
        """Add the floor, in place."""
        reg_covar, variances = self._params.reg_covar, _diagonals(covariances)
        if reg_covar is None:
            whole = (yield from self._overall_moments()).variances
            floor = np.minimum(REG_COVAR, NARROW_SHARE * whole)
            floor[floor == 0] = floor.max() or REG_COVAR  # a constant column has no scale of its own
            variances += np.maximum(self._per_variance(floor), RELATIVE_FLOOR * variances)
        elif reg_covar:
            variances += np.maximum(reg_covar, RELATIVE_FLOOR * variances)
        elif covariances.ndim == 2:  # even so, a variance is not known below the rounding of the mean
            np.maximum(variances, self._per_variance(_rounding(means)), out=variances)
        return covariances

    def _broad(self) -> Steps[Array]:
        """A covariance as wide as all the rows."""
        mean, _, variances = yield from self._overall_moments()
        full = self._covariance == "full"
        covariance = np.diag(variances[0])[None] if full else self._per_variance(variances.copy())
        return (yield from self._floored(covariance, mean[None]))

    def _overall_moments(self) -> Steps[_Overall]:
        if self._overall is None:
            dims = self._rows.info.dims
            everything, mean = nearest_center(np.zeros((1, dims))), np.zeros(dims)
            mean += (yield from summed(self._rows, everything, Means(mean))).shifts[0]
            tied = self._covariance == "tied"
            sums = yield from summed(self._rows, everything, (Scatters if tied else Variances)(mean[None]))
            scatter = (as_matrices(sums.seconds, dims) if tied else sums.seconds[None]) / sums.totals.weight
            variances = _diagonals(scatter) - np.square(sums.shifts)
            self._overall = _Overall(mean, scatter, np.where(variances > _rounding(mean), variances, 0.0))
        return self._overall

    def _step(self, sums: Sums, means: Array, found: _Factored) -> Step:
        if not (usable := _diagonals(found.factors).all(axis=1)).all():
            which = "the tied covariance" if self._covariance == "tied" else f"component {usable.argmin()}"
            raise DataError(
                f"{which} {COLLAPSED}: its rows do not vary in every direction; raise reg_covar or lower k"
            )
        weights = sums.masses / sums.masses.sum()
        return Step({"centers": means, "weights": weights, **self._arrays(found)}, sums.totals)

    def _arrays(self, found: _Factored) -> dict[str, Array]:
        return {
            "covariance": np.asarray(COVARIANCES.index(self._covariance)),
            "covariances": found.covariances.reshape(self._shape),
            "precisions_cholesky": found.factors.reshape(self._shape),
        }

    def _stacked(self, covariances: Array) -> Array:
        return covariances.reshape(self._stacked_shape)

    def _per_variance(self, by_column: Array) -> Array:
        return by_column.mean(axis=1, keepdims=True) if self._covariance == "spherical" else by_column


def moments_for(covariance: str, origins: Array) -> Moments:
    if covariance in MATRICES:
        return Scatters(origins, pooled=covariance == "tied")
    return Variances(origins)


def _factored(covariances: Array) -> Steps[_Factored]:
    if covariances.ndim == 3:
        return _Factored(covariances, (yield from inverse_factors(covariances)))
    usable = covariances >= np.finfo(float).tiny
    return _Factored(covariances, usable / np.sqrt(np.where(usable, covariances, 1.0)))


def _diagonals(stacked: Array) -> Array:
    """A writable view, as (count, dims)."""
    return np.einsum("...ii->...i", stacked) if stacked.ndim == 3 else stacked


def _rounding(means: Array) -> Array:
    """The variance of values that differ from these only in their last bit."""
    return np.square(means * np.finfo(float).eps)


def _between(sums: Sums) -> Array:
    """The scatter of the means about the origins. It is symmetric to the bit."""
    scaled = sums.shifts * np.sqrt(sums.masses / sums.totals.weight)[:, None]
    return product(scaled.T, scaled)
