"""From a table's cells to the rows that are clustered."""
