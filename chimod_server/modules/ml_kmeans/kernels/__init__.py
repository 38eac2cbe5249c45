"""The few things that each device does for k-means."""
