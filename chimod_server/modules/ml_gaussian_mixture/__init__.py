"""Gaussian mixtures by expectation-maximisation. docs/soft.md describes the method."""

from chimod_server.modules.ml_gaussian_mixture.module import GaussianMixtureModule

MODULE = GaussianMixtureModule

__all__ = ["MODULE"]
