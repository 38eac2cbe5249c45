"""Fuzzy c-means. docs/soft.md describes the method."""

from chimod_server.modules.ml_fuzzy_cmeans.module import FuzzyModule

MODULE = FuzzyModule

__all__ = ["MODULE"]
