"""Running a kernel over all the rows, wherever they are, and keeping state for each."""
