"""pyopencl, imported only when `driver.cl` or `driver.Array` is first used."""

from __future__ import annotations

import sys
import threading
from typing import TYPE_CHECKING, Any

from ckw.runtime.device import environment

if TYPE_CHECKING:
    import pyopencl as cl
    from pyopencl.array import Array

__all__ = ["Array", "cl", "is_device_array"]

_importing = threading.Lock()


def __getattr__(name: str) -> Any:
    if name not in ("cl", "Array"):
        raise AttributeError(name)
    with _importing, environment.writable_caches():
        import pyopencl
        import pyopencl.array
        import pyopencl.characterize
        import pyopencl.invoker  # It opens a cache on disk as it is imported.
        import pyopencl.tools

    globals().update(cl=pyopencl, Array=pyopencl.array.Array)
    return globals()[name]


def is_device_array(value: object) -> bool:
    module = sys.modules.get("pyopencl.array")
    return module is not None and isinstance(value, module.Array)
