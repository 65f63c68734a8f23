"""Finds the products whose tiles can go straight to what consumes them, and makes sweeps of those consumers."""
