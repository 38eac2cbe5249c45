"""The five metrics: their domains, the views of the rows that they need, and medians."""
