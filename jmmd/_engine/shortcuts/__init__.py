"""Ways to avoid the pairs, for the kernels and the shapes that allow it."""
