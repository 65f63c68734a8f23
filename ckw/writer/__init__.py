"""What a kernel's author touches: the writer, tensor arguments, tiles and the functions on them."""

from ckw.writer import math  # Importing it registers the functions behind a tile's operators.

__all__ = ["math"]
