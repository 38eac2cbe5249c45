"""k-means for a person at a desk: in this process by default, on a server on request."""
