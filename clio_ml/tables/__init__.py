"""Jobs on tables. Each takes its input through `readers` and `rows`, and gives its result to `writers`."""
