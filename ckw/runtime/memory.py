"""Pools for scratch and results. Fresh pages cost as much as a light kernel does, so a steady loop reuses its own."""

from __future__ import annotations

import collections
import math
import threading
import weakref
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ckw.errors import LimitError
from ckw.runtime import caches, driver

if TYPE_CHECKING:
    import pyopencl as cl

_ALIGNMENT = 64
# Below this size the C allocator recycles memory well enough, and more cheaply.
_POOLED_FROM = 2**16


class Pool:
    """Keeps at most `limit` unused bytes on the device, and as many on the host."""

    def __init__(self, queue: cl.CommandQueue, limit: int = 2**30) -> None:
        self.limit = limit
        self._queue = queue
        self._largest = queue.device.max_mem_alloc_size
        self._device = driver.cl.tools.MemoryPool(driver.cl.tools.ImmediateAllocator(queue))
        self._host: collections.deque[NDArray[np.uint8]] = collections.deque()
        self._lock = threading.RLock()  # A finaliser may run in the middle of `empty_host`.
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
        return driver.Array(self._queue, shape, dtype, allocator=self.allocate)

    def empty_host(self, shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
        """An aligned array whose memory returns to the pool once no view of it is left."""
        size = math.prod(shape) * np.dtype(dtype).itemsize
        if size < _POOLED_FROM:
            return np.empty(shape, dtype)
        self.check(size, "an array")
        block = self._reuse(size)
        if block is None:
            block = np.empty(size + _ALIGNMENT, np.uint8)
            block = block[-block.ctypes.data % _ALIGNMENT :][:size]
        owner = np.frombuffer(block.data, np.uint8, size)  # NumPy makes every view refer to this, not to the block.
        weakref.finalize(owner, self._release, block).atexit = False
        return owner.view(dtype).reshape(shape)

    def _reuse(self, size: int) -> NDArray[np.uint8] | None:
        with self._lock:
            blocks = [self._host.popleft() for _ in range(len(self._host))]
            fitting = [at for at, block in enumerate(blocks) if size <= block.size <= size + size // 4]
            found = blocks.pop(fitting[-1]) if fitting else None
            self._host.extendleft(reversed(blocks))
            return found

    def _release(self, block: NDArray[np.uint8]) -> None:
        with self._lock:
            self._host.append(block)
            while len(self._host) > 64 or sum(each.size for each in tuple(self._host)) > self.limit:
                self._host.popleft()

    def clear(self) -> None:
        with self._lock:
            self._device.free_held()
            self._host.clear()
