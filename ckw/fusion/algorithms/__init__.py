"""Kernels for work along an axis that no loop nest can do well. Each has the form of an operator's implementation."""
