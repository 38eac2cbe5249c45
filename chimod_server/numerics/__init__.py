"""Arithmetic with the same bits on every machine: exact sums, distances, unit vectors and random numbers."""
