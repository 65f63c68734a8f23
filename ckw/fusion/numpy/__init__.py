"""What NumPy's functions do to traced arrays."""

from ckw.fusion.numpy import elementwise, indexing, makers, products, reductions, shaping, views
from ckw.fusion.tracing.handlers import Handlers

HANDLERS = Handlers(
    {**elementwise.TABLE, **reductions.TABLE, **views.TABLE, **shaping.TABLE, **indexing.TABLE, **products.TABLE}
)
# NumPy has no hook for these, so they are called in its place.
MAKERS = Handlers(makers.TABLE)
