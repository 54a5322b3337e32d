"""Kernels. Each says how to compute one tile of its values."""
