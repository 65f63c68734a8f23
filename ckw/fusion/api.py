"""Fusion's part of the `ckw` namespace."""

__all__: list[str] = []
