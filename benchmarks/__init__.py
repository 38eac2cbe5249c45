"""The suites behind `scripts/bench`. Each is a module that can be run with `python -m`."""
