"""The back end for built-in kernels on a CPU: one fused call of the code in `native/`."""
