"""The CPU's kernels for choosing the first centroids."""
