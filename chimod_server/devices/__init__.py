"""Memory, transfers and workers of each kind of device. No algorithms."""
