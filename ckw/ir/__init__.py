"""The intermediate representation: expression nodes, statements, their analysis and the passes over them."""

from ckw.ir import pairs, rules  # Importing them registers the rewrites.

__all__ = ["pairs", "rules"]
