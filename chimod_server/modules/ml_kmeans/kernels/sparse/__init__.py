"""Assignment from a table with a line for each column: sparse rows, and the Bregman divergences.

A row costs in proportion to its non-zeros. docs/metrics.md gives the formulas and the filter's error bound.
"""
