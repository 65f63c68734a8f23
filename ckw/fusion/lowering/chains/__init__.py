"""Stencil chains: nests that run together, and hand each other parts of arrays that are never in memory whole."""
