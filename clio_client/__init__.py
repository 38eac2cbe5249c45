"""The thin client of clio-ml."""
