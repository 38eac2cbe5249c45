"""The host as a device: its threads, its compiler and its vector unit."""
