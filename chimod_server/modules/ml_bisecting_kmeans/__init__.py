"""Bisecting k-means. docs/choosing.md describes the method."""

from chimod_server.modules.ml_bisecting_kmeans.module import BisectingModule

MODULE = BisectingModule

__all__ = ["MODULE"]
