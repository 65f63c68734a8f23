"""What NumPy's functions do to traced arrays."""

from ckw.fusion.numpy import elementwise, indexing, products, reductions, shaping
from ckw.fusion.tracing.handlers import Handlers

HANDLERS = Handlers({**elementwise.TABLE, **reductions.TABLE, **shaping.TABLE, **indexing.TABLE, **products.TABLE})
