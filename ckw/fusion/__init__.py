"""From NumPy functions to kernels, and the registry of operators."""
