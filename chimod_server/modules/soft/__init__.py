"""What the Gaussian mixture and fuzzy c-means share. docs/soft.md defines both."""
