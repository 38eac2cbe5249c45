"""Sending rows down the tree, and splitting a node in two."""
