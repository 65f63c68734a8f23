"""Sweeps: kernels that use up each tile of a product as soon as it is made, so that the product is never stored."""
