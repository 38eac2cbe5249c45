"""Every kind of input, read as a `Table`."""
