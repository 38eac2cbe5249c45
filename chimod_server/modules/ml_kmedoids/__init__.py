"""K-medoids by FasterPAM's swaps. docs/choosing.md describes the method."""

from chimod_server.modules.ml_kmedoids.module import KMedoidsModule

MODULE = KMedoidsModule

__all__ = ["MODULE"]
