"""The kernels of operators, by family."""
