"""The CPU's kernels for describing clusters between passes."""
