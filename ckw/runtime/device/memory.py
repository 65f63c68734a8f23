"""Pools for scratch and results. Fresh pages cost as much as a light kernel does, so a steady loop reuses its own."""

from __future__ import annotations

import math
import threading
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ckw.errors import LimitError
from ckw.runtime import caches
from ckw.runtime.device import driver

if TYPE_CHECKING:
    import pyopencl as cl

_ALIGNMENT = 64
_MAX_BLOCKS = 64
# Below this size the C allocator recycles memory well enough, and more cheaply.
_POOLED_FROM = 2**16


class Pool:
    """Keeps at most `limit` unused bytes on the device, and as many on the host."""

    def __init__(self, queue: cl.CommandQueue, limit: int = 2**30) -> None:
        self.limit = limit
        self._queue = queue
        self._largest = queue.device.max_mem_alloc_size
        self._device = driver.cl.tools.MemoryPool(driver.cl.tools.ImmediateAllocator(queue))
        self._host: dict[int, memoryview] = {}  # Unused blocks, the oldest first.
        self._lent: dict[int, tuple[object, memoryview]] = {}
        self._lock = threading.RLock()  # A finaliser may run in the middle of `empty_host`.
        self._models: caches.Cache[object, dict[str, Any]] = caches.Cache(256)
        caches.register(self)

    def check(self, size: int, what: str) -> None:
        if size > self._largest:
            raise LimitError(f"{what} takes {size} bytes, and the device allocates at most {self._largest} at once")

    def allocate(self, size: int) -> Any:
        """A buffer that returns to the pool with its last reference. Later users queue behind earlier ones."""
        self.check(size, "an array")
        with self._lock:
            if self._device.managed_bytes - self._device.active_bytes > max(self.limit, 2 * size):
                self._device.free_held()
            try:
                if size > self._largest // 2:  # The pool rounds sizes up, perhaps past the limit.
                    return driver.cl.Buffer(self._queue.context, driver.cl.mem_flags.READ_WRITE, size)
                return self._device.allocate(size)
            except driver.cl.Error as error:
                raise LimitError(f"the device has no room for {size} more bytes ({error})") from None

    def empty_device(self, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        """pyopencl's constructor takes longer than a launch, so arrays are cloned from one with no memory."""
        if (model := self._models.get((shape, dtype))) is None:
            made = driver.Array(self._queue, shape, dtype, allocator=self.allocate)
            self._models.put((shape, dtype), {**vars(made), "base_data": None, "events": None})
            return made
        array = driver.Array.__new__(driver.Array)
        vars(array).update(model, events=[], base_data=self.allocate(model["nbytes"]) if model["nbytes"] else None)
        return array

    def empty_host(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """An aligned array whose memory returns to the pool once no view of it is left."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _POOLED_FROM:
            return np.empty(shape, dtype)
        self.check(size, "an array")
        block = self._reuse(size)
        if block is None:
            size += -size % (1 << size.bit_length() - 4)  # Up to an eighth more, for a result that grows call by call.
            memory = np.empty(size + _ALIGNMENT, np.uint8)
            block = memory[-memory.ctypes.data % _ALIGNMENT :][:size].data
        owner = np.frombuffer(block, dtype, math.prod(shape))  # NumPy makes every view refer to this, not to the block.
        watcher = weakref.ref(owner, self._release)
        self._lent[id(watcher)] = watcher, block
        return owner.reshape(shape)

    def _reuse(self, size: int) -> memoryview | None:
        """The most recently used block that fits, which is the likeliest to be in the processor's cache."""
        with self._lock:
            for key, block in reversed(list(self._host.items())):
                if size <= len(block) <= size + size // 4 and self._host.pop(key, None) is not None:
                    return block
        return None

    def _release(self, watcher: object) -> None:
        block = self._lent.pop(id(watcher))[1]
        with self._lock:
            self._host[id(block)] = block
            while len(self._host) > _MAX_BLOCKS or sum(map(len, list(self._host.values()))) > self.limit:
                self._host.pop(next(iter(self._host)), None)

    @property
    def held_bytes(self) -> int:
        """What it keeps for reuse, on the device and the host together."""
        with self._lock:
            return int(self._device.managed_bytes - self._device.active_bytes + sum(map(len, self._host.values())))

    def clear(self) -> None:
        with self._lock:
            self._device.free_held()
            self._host.clear()
