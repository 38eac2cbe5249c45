"""Both methods as the textbooks give them, with every membership held at once."""

import numpy as np
from scipy.special import logsumexp
from scipy.stats import multivariate_normal


def blobs(rows, dims, k, apart=2.0, seed=0):
    rng = np.random.default_rng(seed)
    return (apart * rng.normal(size=(k, dims)))[np.arange(rows) % k] + rng.normal(size=(rows, dims))


def identities(covariance, k, dims):
    forms = {"full": np.tile(np.eye(dims), (k, 1, 1)), "diag": np.ones((k, dims)), "tied": np.eye(dims)}
    return forms.get(covariance, np.ones(k))


def as_full(covariance, covariances, k, dims):
    if covariance in ("full", "tied"):
        return np.broadcast_to(covariances, (k, dims, dims))
    return covariances.reshape(k, 1, -1) * np.eye(dims)


def mixture_memberships(rows, weights, means, matrices):
    """And the rows' log-densities."""
    each = [multivariate_normal(*component).logpdf(rows) for component in zip(means, matrices, strict=True)]
    scores = np.log(weights) + np.transpose(each)
    densities = logsumexp(scores, axis=1)
    return np.exp(scores - densities[:, None]), densities


def mixture_estimate(rows, shares, covariance, reg_covar=1e-6):
    """Weights, means and full matrices, from memberships times the rows' weights."""
    masses, identity = shares.sum(axis=0), np.eye(rows.shape[1])
    means = shares.T @ rows / masses[:, None]
    matrices = np.array([np.atleast_2d(np.cov(rows.T, aweights=each, bias=True)) for each in shares.T])
    if covariance == "tied":
        matrices[:] = np.average(matrices, axis=0, weights=masses)
    elif covariance == "diag":
        matrices *= identity
    elif covariance == "spherical":
        matrices = matrices.diagonal(0, 1, 2).mean(axis=1)[:, None, None] * identity
    return masses / masses.sum(), means, matrices + reg_covar * identity


def fuzzy_log_memberships(rows, centers, m):
    """For rows that lie on no centre. Also the squared distances."""
    distances = np.square(rows[:, None] - centers).sum(axis=2)
    scores = -np.log(distances) / (m - 1)
    return scores - logsumexp(scores, axis=1, keepdims=True), distances


def fuzzy_centers(rows, weights, centers, m):
    powers = m * fuzzy_log_memberships(rows[weights > 0], centers, m)[0]
    shares = np.exp(powers - powers.max(axis=0)) * weights[weights > 0, None]
    return shares.T @ rows[weights > 0] / shares.sum(axis=0)[:, None]
