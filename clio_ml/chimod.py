"""The client of the k-means module, under the name that the ChiMod docs give it."""

from clio_client import KMeansClient, KMeansParams

__all__ = ["KMeansClient", "KMeansParams"]
