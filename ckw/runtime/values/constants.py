"""`ckw.constant`, and the cache of what stages compute from constants alone."""

from __future__ import annotations

import collections
import itertools
import threading
import weakref
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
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
# After so many uses, making a result once costs little beside them, even if it is never used again.
_PATIENCE = 64
# A model's packed weights take about as much as its constants do, in each of its few kernels.
_BASE_BYTES, _FORMS = 256 * 2**20, 3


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
        constant_cache.expect(self.serial, self.nbytes)
        weakref.finalize(self, constant_cache.forget, self.serial).atexit = False

    def on(self, context: Context) -> Any:
        """As a device array."""
        if self.size and context.cl_context not in self.buffers:
            flags = driver.cl.mem_flags.READ_ONLY | driver.cl.mem_flags.COPY_HOST_PTR
            buffer = driver.cl.Buffer(context.cl_context, flags, hostbuf=np.asarray(self))
            buffer = self.buffers.setdefault(context.cl_context, buffer)
            self._home = driver.Array(context.queue, self.shape, self.dtype, data=buffer)
        if getattr(home := self._home, "queue", None) is context.queue:
            return home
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


@dataclass
class Claim:
    """A result that found no room. It has been wanted so many `times` since the cache's `round` began."""

    size: int
    round: int
    times: int = 0


@dataclass
class _Result:
    buffers: Sequence[Any]
    size: int
    round: int  # In which it was last used.


class ConstantCache:
    """Holds at most `limit` bytes, which follows the constants' size unless it is set. Keys start with their serials.

    A newcomer displaces only results that lay idle while it was wanted again and again. If it took the place of the
    least recently used, weights that are used in turn would each be dropped just before their next use.
    """

    def __init__(self, limit: int | None = None) -> None:
        self._limit, self.nbytes = limit, 0
        self._sizes: dict[int, int] = {}  # Of the constants that exist, by serial.
        self._total = 0
        self.refused: Claim | None = None  # A new object each time that `put` finds no room.
        self._round = 0
        self._entries: collections.OrderedDict[Any, _Result] = collections.OrderedDict()  # The latest used last.
        self._claims: caches.Cache[Any, Claim] = caches.Cache(1024)
        self._lock = threading.RLock()  # A constant's finaliser may run at any point.
        caches.register(self)

    @property
    def limit(self) -> int:
        return _BASE_BYTES + _FORMS * self._total if self._limit is None else self._limit

    @limit.setter
    def limit(self, size: int | None) -> None:
        with self._lock:
            self._limit = size
            self._shrink(self.limit)

    def expect(self, serial: int, size: int) -> None:
        """Notes a new constant."""
        with self._lock:
            self._sizes[serial] = size
            self._total += size

    def get(self, key: Any) -> Sequence[Any] | None:
        try:
            self._entries.move_to_end(key)
            found = self._entries[key]
        except KeyError:
            return None
        found.round = self._round
        return found.buffers

    def put(self, key: Any, buffers: Sequence[Any], size: int) -> bool:
        """Returns whether it is kept."""
        with self._lock:
            if key in self._entries:
                return True
            claim = self._claims.pop(key, None) or Claim(size, self._next_round())
            if not self.grants(claim):
                self.refused = self._claims.put(key, replace(claim))
                return False
            self._entries[key] = _Result(buffers, size, self._round)
            self.nbytes += size
            return True

    def grants(self, claim: Claim) -> bool:
        """Notes that a result is wanted once more, and tells whether there is now room for it."""
        with self._lock:
            claim.times += 1
            if claim.times >= _PATIENCE:
                busy = sum(each.size for each in list(self._entries.values()) if each.round >= claim.round)
                if busy + claim.size <= self.limit:
                    self._shrink(self.limit - claim.size)
                claim.round, claim.times = self._next_round(), 0
            return self.nbytes + claim.size <= self.limit

    def _next_round(self) -> int:
        self._round += 1
        return self._round

    def _shrink(self, size: int) -> None:
        while self._entries and self.nbytes > size:
            self._drop(next(iter(self._entries)))

    def _drop(self, key: Any) -> None:
        if (dropped := self._entries.pop(key, None)) is not None:
            self.nbytes -= dropped.size

    def forget(self, serial: int | None) -> None:
        """Drops what was computed from a constant that is gone, or with None, from any."""
        with self._lock:
            self._total -= 0 if serial is None else self._sizes.pop(serial, 0)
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
    readers: dict[Buffer, list[int]] = collections.defaultdict(list)
    writers: dict[Buffer, list[int]] = collections.defaultdict(list)
    for users, touched in ((readers, reads), (writers, writes)):
        for at, buffer in ((at, buffer) for at, each in enumerate(touched) for buffer in each):
            users[buffer].append(at)
    known, cached = {*constants, *writers}, set(range(len(entries)))
    spoilt = [
        at
        for at, written in enumerate(writes)
        if not written or any(each.argument is not None for each in written) or not reads[at] <= known
    ]
    while spoilt:  # A stage that runs on every call takes with it those that it would otherwise disturb.
        if (at := spoilt.pop()) in cached:
            cached.remove(at)
            spoilt += [other for each in writes[at] for other in (*writers.pop(each, ()), *readers.pop(each, ()))]
            spoilt += [other for each in reads[at] for other in writers.get(each, ()) if other > at]
    return cached if any(not reads[at].isdisjoint(constants) for at in cached) else set()
