"""Scores for clusters that are given. docs/scores.md defines them."""

from chimod_server.modules.ml_silhouette.module import SilhouetteModule

MODULE = SilhouetteModule

__all__ = ["MODULE"]
