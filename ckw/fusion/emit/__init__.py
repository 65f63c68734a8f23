"""Writes scheduled loop nests as a kernel's stages."""
