"""Each row's few nearest centroids, in order, from centroids that are prepared once."""
