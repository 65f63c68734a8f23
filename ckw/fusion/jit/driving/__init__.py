"""Runs a computation with steps: Python drives its loops, branches and host calls, and launches the kernels between."""
