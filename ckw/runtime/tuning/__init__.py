"""The tuner: what to try, where to run it, whether it is right, and what to remember."""
