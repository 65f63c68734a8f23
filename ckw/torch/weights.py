"""A model's weights as constants, which stay on the device with their packed forms until the weights change.

A tensor's version misses writes through `.data`. So its memory is marked copy-on-write, with no other owner: PyTorch
clears that mark, and copies nothing, before it hands out a pointer to write through. Memory that something else may
already point to is compared with a copy on every call.
"""

from __future__ import annotations

import ctypes
import threading
import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import distributed
from torch.fx import Node

from ckw.runtime.api import Constant, constant, context
from ckw.torch import table
from ckw.torch.tensors import array_of

aten = torch.ops.aten

_SMALL_BYTES = 2**16  # Comparing so few takes no longer than the rest of passing a tensor.


@dataclass
class _Snapshot:
    """`copy` has the values, unless the mark or the version is what shows a change."""

    constant: Constant
    version: int
    copy: bytearray | None = None
    is_marked: bool = False


# By storage, and then by the place of the tensor in it. Graphs share these, as they share the mark.
_snapshots: weakref.WeakKeyDictionary[Any, dict[object, _Snapshot]] = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def _can_mark(tensor: Any) -> bool:
    """Whether the memory is PyTorch's own, and nothing reaches it but this tensor and our handle on its storage.

    PyTorch fails on writing to marked memory that has been resized, as buffers and sharded parameters are.
    """
    storage, is_sharded = tensor.untyped_storage(), distributed.is_available() and distributed.is_initialized()
    is_own = storage.resizable() and not storage.is_shared() and torch._C._storage_Use_Count(storage._cdata) == 2
    return bool(is_own and isinstance(tensor, torch.nn.Parameter) and not is_sharded)


def _memory(tensor: Any) -> Any:
    """The bytes from its first element to its last, in place. A `bytearray` compares with them in one `memcmp`."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    size = (last + 1) * tensor.element_size() if tensor.numel() else 0
    return (ctypes.c_char * size).from_address(tensor.data_ptr())


def _is_current(snapshot: _Snapshot, tensor: Any, version: int, frozen: bool) -> bool:
    if snapshot.version != version:
        return False
    if snapshot.is_marked:
        return bool(torch._C._is_cow_tensor(tensor))
    return frozen or (snapshot.copy is not None and snapshot.copy == _memory(tensor))


def _as_constant(tensor: Any, frozen: bool) -> Constant:
    place = tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
    version = 0 if tensor.is_inference() else tensor._version
    with _lock:
        known = _snapshots.setdefault(tensor.untyped_storage(), {})
        if (snapshot := known.get(place)) is None or not _is_current(snapshot, tensor, version, frozen):
            snapshot = _Snapshot(constant(array_of(tensor)), version)
            for other in [each for each in known if known[each].is_marked]:  # Reading has just cleared their mark.
                del known[other]
            if _can_mark(tensor):
                tensor.detach()._lazy_clone()
                snapshot.is_marked = True
            elif not frozen:
                snapshot.copy = bytearray(_memory(tensor))
            known[place] = snapshot
        return snapshot.constant


def _users(node: Node) -> set[Any]:
    """The operators that read it, or views of it."""
    return {target for user in node.users for target in (_users(user) if table.is_free(user) else [user.target])}


class Weight:
    """Reads one input of a graph. The first call settles how, since the kernels depend on that."""

    def __init__(self, node: Node, frozen: bool) -> None:
        users = _users(node)
        self._frozen, self._is_filter = frozen, aten.convolution.default in users
        self._is_table = users == {aten.embedding.default}
        self._in_place: bool | None = None
        self.is_compared = False

    def _suits_in_place(self, tensor: Any) -> bool:
        """A product packs its operand as it goes, in less time than comparing takes. Filters need more work."""
        if not context().shares_host_memory or self._is_filter or not array_of(tensor).flags.aligned:
            return False
        return self._is_table or not (self._frozen or _can_mark(tensor))

    def __call__(self, tensor: Any) -> Any:
        if self._in_place is None:
            self._in_place = self._suits_in_place(tensor)
            self.is_compared = tensor.nbytes > _SMALL_BYTES and not (
                self._in_place or self._frozen or _can_mark(tensor)
            )
        return array_of(tensor) if self._in_place else _as_constant(tensor, self._frozen)
