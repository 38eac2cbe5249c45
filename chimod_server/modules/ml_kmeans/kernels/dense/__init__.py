"""Dense rows on the CPU: filter, verify, and skip by bounds."""
