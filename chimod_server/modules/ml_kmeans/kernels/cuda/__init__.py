"""K-means on an NVIDIA card. docs/gpu.md describes a pass and derives the filter's error bound."""
