"""Writes a stencil chain as one stage."""
