"""Choosing the first centroids."""
