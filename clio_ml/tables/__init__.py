"""Tables in, tables out: files and data frames become blocks, and results become files."""
