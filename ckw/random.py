"""Random numbers for kernels. Each is a function of a seed and a counter, so no device or schedule changes it."""

from ckw.writer.philox import bits, normal, philox, uniform

__all__ = ["bits", "normal", "philox", "uniform"]
