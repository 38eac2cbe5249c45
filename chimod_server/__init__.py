"""The runtime of clio-ml."""
