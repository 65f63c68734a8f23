"""Fused functions, operators and gradients, and the programs that serve their calls."""
