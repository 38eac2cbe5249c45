"""Drop-in replacements for scikit-learn's clustering estimators."""

from clio_ml.estimators._kmeans import KMeans

__all__ = ["KMeans"]
