"""The intermediate representation: expression nodes, statements, their analysis and the passes over them."""

from ckw.ir import rules  # Importing it registers the rewrites.

__all__ = ["rules"]
