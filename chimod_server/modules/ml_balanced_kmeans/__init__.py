"""K-means whose clusters have bounded sizes. docs/balanced.md describes the method."""

from chimod_server.modules.ml_balanced_kmeans.module import BalancedModule

MODULE = BalancedModule

__all__ = ["MODULE"]
