"""Lloyd's loop, empty clusters, stopping, and statistics of clusters."""
