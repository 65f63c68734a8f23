"""Operators, written on the public writer."""
