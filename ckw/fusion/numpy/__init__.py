"""What NumPy's functions do to traced arrays."""

from ckw.fusion.numpy import (
    assembling,
    calculus,
    complexes,
    digits,
    elementwise,
    grids,
    histograms,
    indexing,
    makers,
    masks,
    memory,
    products,
    python_numbers,
    quantiles,
    reductions,
    scans,
    scatters,
    searches,
    segments,
    selections,
    shaping,
    sorts,
    spacing,
    special,
    statistics,
    vectors,
    views,
)
from ckw.fusion.numpy.hosted import fft, kernels, library, linalg
from ckw.fusion.tracing.handlers import Handlers

_PARTS = (
    *(linalg, fft),
    *(elementwise, complexes, reductions, views, shaping, indexing, products),
    *(scans, sorts, selections, searches, quantiles, scatters, histograms, python_numbers),
    *(segments, masks),
    *(statistics, calculus, assembling, digits, vectors, spacing),
)
HANDLERS = Handlers({function: handler for part in _PARTS for function, handler in part.TABLE.items()})
# NumPy has no hook for these, so they are called in its place.
_UNHOOKED = (makers.TABLE, grids.TABLE, spacing.TABLE, memory.TABLE, special.TABLE, sorts.UNHOOKED)
MAKERS = Handlers({key: x for table in (*_UNHOOKED, kernels.TABLE, library.TABLE) for key, x in table.items()})
