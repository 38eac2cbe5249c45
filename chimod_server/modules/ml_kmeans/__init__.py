"""Exact k-means. Sibling modules use only what is exported here."""

from chimod_server.modules.ml_kmeans.module import KMeansModule
from chimod_server.modules.ml_kmeans.reference import reference

MODULE = KMeansModule

__all__ = ["MODULE", "KMeansModule", "reference"]
