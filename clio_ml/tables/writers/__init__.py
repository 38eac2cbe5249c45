"""From a result to tables, files and pictures."""
