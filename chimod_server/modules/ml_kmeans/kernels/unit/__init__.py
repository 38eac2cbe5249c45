"""Scaling rows to unit length, for the cosine metric."""
