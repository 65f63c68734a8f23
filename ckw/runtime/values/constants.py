"""`ckw.constant`, and the cache of what stages compute from constants alone."""

from __future__ import annotations

import collections
import itertools
import threading
import weakref
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ckw.cl.kernel import Entry
from ckw.ir.statements import Buffer
from ckw.runtime import caches
from ckw.runtime.device import driver

if TYPE_CHECKING:
    from ckw.runtime.device.context import Context

_serials = itertools.count()


class Constant:
    """What `ckw.constant` returns. It is in C order, and `from_host` tells whether it was made from host memory."""

    offset = 0

    def __init__(self, snapshot: NDArray[Any], from_host: bool) -> None:
        snapshot.flags.writeable = False
        self.shape, self.dtype, self.strides = snapshot.shape, snapshot.dtype, snapshot.strides
        self.ndim, self.size, self.nbytes = snapshot.ndim, snapshot.size, snapshot.nbytes
        self.from_host = from_host
        self.serial = next(_serials)  # Unlike an address, it is never used again.
        self.buffers: dict[Any, Any] = {}  # By OpenCL context.
        self._home: Any = snapshot  # On the host until a device has it, so that it is not kept twice.
        weakref.finalize(self, constant_cache.forget, self.serial).atexit = False

    def on(self, context: Context) -> Any:
        """As a device array."""
        if self.size and context.cl_context not in self.buffers:
            flags = driver.cl.mem_flags.READ_ONLY | driver.cl.mem_flags.COPY_HOST_PTR
            buffer = driver.cl.Buffer(context.cl_context, flags, hostbuf=np.asarray(self))
            buffer = self.buffers.setdefault(context.cl_context, buffer)
            self._home = driver.Array(context.queue, self.shape, self.dtype, data=buffer)
        return driver.Array(context.queue, self.shape, self.dtype, data=self.buffers.get(context.cl_context))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        home = self._home
        host = home if isinstance(home, np.ndarray) else home.get()
        host.flags.writeable = False
        return np.array(host.view(), dtype, copy=copy)

    def __reduce__(self) -> tuple[object, ...]:
        return Constant, (np.array(self), self.from_host)

    def __len__(self) -> int:
        return int(self.shape[0])

    def __repr__(self) -> str:
        return f"<constant {self.dtype}{list(self.shape)}>"


class ConstantCache:
    """Holds at most `limit` bytes, and drops the least recently used first. Keys start with constants' serials."""

    def __init__(self, limit: int = 256 * 2**20) -> None:
        self._limit, self.nbytes = limit, 0
        self._entries: collections.OrderedDict[Any, tuple[Sequence[Any], int]] = collections.OrderedDict()
        self._lock = threading.RLock()  # A constant's finaliser may run at any point.
        caches.register(self)

    @property
    def limit(self) -> int:
        return self._limit

    @limit.setter
    def limit(self, size: int) -> None:
        with self._lock:
            self._limit = size
            while self._entries and self.nbytes > size:
                self._drop(next(iter(self._entries)))

    def get(self, key: Any) -> Sequence[Any] | None:
        try:
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:
            return None

    def put(self, key: Any, buffers: Sequence[Any], size: int) -> None:
        with self._lock:
            if size <= self._limit and key not in self._entries:
                self._entries[key] = buffers, size
                self.nbytes += size
                self.limit = self._limit

    def _drop(self, key: Any) -> None:
        self.nbytes -= self._entries.pop(key, ((), 0))[1]

    def forget(self, serial: int | None) -> None:
        """Drops what was computed from one constant, or with None, from any."""
        with self._lock:
            for key in list(self._entries):
                if serial is None or serial in key[0]:
                    self._drop(key)

    def clear(self) -> None:
        self.forget(None)


constant_cache = ConstantCache()


def cached_stages(entries: Sequence[Entry], constants: Collection[Buffer]) -> set[int]:
    """The stages whose results follow from constants and numbers alone, and stay intact for the rest of the call."""

    def outside(buffers: frozenset[Buffer]) -> set[Buffer]:
        return {buffer for buffer in buffers if buffer.space in ("global", "image")}

    reads, writes = [outside(each.reads) for each in entries], [outside(each.writes) for each in entries]
    cached = {at for at, written in enumerate(writes) if written and all(each.argument is None for each in written)}

    def spoilt(at: int) -> bool:
        others = [other for other in range(len(entries)) if other not in cached]
        known = set(constants).union(*(writes[each] for each in cached))
        touched = [writes[other] | (reads[other] if other < at else set()) for other in others]
        return not reads[at] <= known or any(writes[at] & each for each in touched)

    while dropped := set(filter(spoilt, cached)):
        cached -= dropped
    return cached if any(not reads[at].isdisjoint(constants) for at in cached) else set()
