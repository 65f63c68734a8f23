"""The operators' tiled implementations, written on the public writer."""
