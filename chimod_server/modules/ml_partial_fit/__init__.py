"""K-means that takes its rows in batches. docs/streams.md describes the method."""

from chimod_server.modules.ml_partial_fit.module import PartialFitModule
from chimod_server.modules.ml_partial_fit.stream import Stream

MODULE = PartialFitModule

__all__ = ["MODULE", "Stream"]
