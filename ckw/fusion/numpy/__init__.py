"""What NumPy's functions do to traced arrays."""

from ckw.fusion.numpy import (
    complexes,
    elementwise,
    grids,
    histograms,
    indexing,
    makers,
    products,
    quantiles,
    reductions,
    scans,
    scatters,
    searches,
    shaping,
    sorts,
    views,
)
from ckw.fusion.tracing.handlers import Handlers

_PARTS = (
    *(elementwise, complexes, reductions, views, shaping, indexing, products),
    *(scans, sorts, searches, quantiles, scatters, histograms),
)
HANDLERS = Handlers({function: handler for part in _PARTS for function, handler in part.TABLE.items()})
# NumPy has no hook for these, so they are called in its place.
MAKERS = Handlers({**makers.TABLE, **grids.TABLE, **sorts.UNHOOKED})
