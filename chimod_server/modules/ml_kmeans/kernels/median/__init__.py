"""Exact medians of the clusters' columns: by selection where one machine holds the rows, else by counting."""
