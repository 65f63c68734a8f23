"""Benchmarks. Each module has a `run()` that yields rows; `python -m benchmarks [module ...]` prints them."""
