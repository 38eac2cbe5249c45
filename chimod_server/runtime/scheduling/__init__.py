"""Jobs waiting for memory, and taking turns on the cores."""
