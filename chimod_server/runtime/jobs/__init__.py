"""The kinds of job: fits, submitted fits with their journal, and predictions."""
