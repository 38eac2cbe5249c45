"""Datasets on disk and in the page cache."""
