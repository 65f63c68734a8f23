"""The observer of a fused function. A stand-in that goes into a lasting object or to unwatched code is made real."""

from __future__ import annotations

import collections
import contextlib
import functools
from collections.abc import Callable
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType
from typing import Any

import numpy as np

from ckw.fusion.graph import GraphNode, layouts, shapes
from ckw.fusion.graph.indices import Index, axis_vars
from ckw.fusion.mistakes import UnsupportedError, unsupported
from ckw.fusion.tracing import excuses, trees
from ckw.fusion.tracing.array import Traced
from ckw.fusion.tracing.seeding import Seeding
from ckw.fusion.tracing.sharing import Member
from ckw.fusion.tracing.substitutes import Held, flat, is_numeric_array
from ckw.fusion.tracing.trace import restrided
from ckw.runtime.guards import purity
from ckw.runtime.values import forms
from ckw.runtime.values.arguments import View

# Their functions only compute, so the fused function may be run again after calling one.
_COMPUTING = tuple(
    f"scipy.{name}."
    for name in ("fft", "integrate", "interpolate", "linalg", "ndimage", "signal", "spatial", "special")
)


class Watcher(Seeding):
    has_acted = False  # Whether the function has done something unseen that must not be done twice.

    def cannot_prove(self, reason: str) -> None:
        super().cannot_prove(reason)
        self.has_acted = True

    def kept(self, value: Any, place: str) -> Any:
        def keep(leaf: Any) -> Any:
            if type(leaf) is Traced and (leaf := self._real(leaf)) is None:
                unsupported(f"keeping a traced value in '{place}'", "return it, or assign to an array's [...]")
            return self.adopt(self.settled(leaf), place)

        return self._replace_within(value, keep, set())

    def _replace_within(self, value: Any, swap: Callable[[Any], Any], done: set[int]) -> Any:
        """`swap` of a value, and in place of everything inside it that the trace made. Only tuples are made anew."""
        value = self.shared_out(value)
        if id(value) in done or (type(value) is not Traced and self.path(value)) or purity.is_constant(value):
            return value
        if trees.is_stand_in(value) or purity.is_inert(type(value)):
            return swap(value) if trees.is_stand_in(value) else value
        if isinstance(value, tuple):
            items = [self._replace_within(each, swap, done) for each in value]
            return swap(value if [*map(id, items)] == [*map(id, value)] else tuple.__new__(type(value), items))
        done.add(id(value))
        for item, put in _parts(value):
            if (new := self._replace_within(item, swap, done)) is not item:
                put(new)
        return swap(value)

    def _real(self, array: Traced) -> Any:
        """The user's array that it stands for or is a view of. None if its values follow from the arguments."""
        if (whole := self.original(array)) is not array or array.is_scalar:
            return array.known_values() if array.is_scalar else whole
        held = next((each for each in self.held.values() if each.stand_in.storage is array.storage), None)
        held = held or self._made_real(array)
        if held is None or held.source.is_argument or held.source.form.own is not None:
            return None
        if not array.views:
            return held.given
        return _view(held.given, array) if type(held.given) is np.ndarray else None

    def _made_real(self, array: Traced) -> Held | None:
        """Gives an array that the trace made memory of its own. From now on it is like a captured one."""
        storage = array.storage
        if (values := self.trace.values(storage.node)) is None:
            return None
        real = restrided(
            values, layouts.dense(values.shape, shapes.examples(storage.steps or shapes.c_strides(values.shape)))
        )[1]
        path = self.lasting(real, "made")
        source = self.trace.source(path.label, real, forms.folded(real, path.label))
        source.path, source.variable = path, path.variable
        storage.rehouse(source.node)
        self.trace.sharing.add(storage, Member(path.label, real, source.node.arg.slot))
        held = Held(real, path.variable, source, Traced(storage) if array.views else array)
        self.held[id(held.stand_in)] = self._captured[id(real)] = held
        return held

    def unseen(self, reason: str, *values: Any) -> None:
        super().unseen(reason)
        if not self._captured:
            return
        reached = list(flat(values))
        everything = any(map(_may_reach_anything, reached))
        arrays = [each for each in map(self.original, reached) if isinstance(each, np.ndarray)] + self.lent
        self._expose([each for each in self._captured.values() if everything or _shares(each.given, arrays)])

    def _expose(self, arrays: list[Held]) -> None:
        """Other code may read or write these. They get their new values, and the graph keeps the old."""
        if any(each.stand_in.storage.is_in_memory for each in arrays):
            unsupported("calling code that cannot be followed, after a loop has written a captured array")
        written = [each for each in arrays if each.stand_in.storage.written]
        nodes: list[GraphNode] = [each.stand_in.node for each in written]
        pending = dict(zip(map(id, written), self.trace.setting.run(self.trace, nodes) if nodes else (), strict=True))
        for held in arrays:
            old, array, storage = held.source, held.source.value, held.stand_in.storage
            if not isinstance(array, np.ndarray):
                if storage.written:
                    unsupported("calling code that cannot be followed, after writing a captured device array")
                continue
            held.source = self.trace.source(old.name, array, old.form)
            held.source.path, held.source.variable = old.path, old.variable
            view = View.of(array) if array.size and not old.form.own else None
            old.value, old.path = restrided(array, view.strides)[1] if view else array.copy(), None
            storage.rehouse(held.source.node)
            if id(held) in pending:
                array[...] = pending[id(held)]

    def opaque(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        is_users = _may_reach_anything(function)
        # The user's own code that gets a traced array is likely to compute with it, and so takes stand-ins.
        computes = is_users and trees.holds((args, keywords), lambda x: type(x) is Traced or id(x) in self._containers)
        copies: list[tuple[Any, list[Any]]] = []
        reveal = functools.partial(self._reveal, computes=computes, copies=copies)
        args, keywords = tuple(map(reveal, args)), {name: reveal(each) for name, each in keywords.items()}
        has_traced = functools.partial(trees.holds, (args, keywords), lambda x: type(x) is Traced)
        before = self.has_acted or any(each.stand_in.storage.written for each in self._captured.values())
        is_harmless = self._only_computes(function, flat([*args, *keywords.values()]))
        self.trace.blind += is_users
        try:
            with contextlib.nullcontext() if is_users else excuses.in_library(function, has_traced):
                result = super().opaque(function, args, keywords)
        except UnsupportedError:
            is_harmless = is_harmless or not is_users  # It has stopped at reading its arguments.
            raise
        finally:
            self.trace.blind -= is_users
            self.has_acted = self.has_acted and (before or not is_harmless)
        if not all(purity.is_plain(type(each)) or type(each) is np.ndarray for each in flat([result])):
            self.lend(flat([*args, *keywords.values()]))
        if any([*map(id, trees.leaves(copy))] != [*map(id, before)] for copy, before in copies):
            unsupported("replacing an item of an argument", "return the new one, or assign to an array's [...]")
        return result

    def _only_computes(self, function: Any, operands: list[Any]) -> bool:
        is_known = type(function) is FunctionType and purity.module_of(function).startswith(_COMPUTING)
        return is_known and all(purity.is_inert(type(each)) or self.is_made(each) for each in operands)

    def _reveal(self, value: Any, computes: bool, copies: list[tuple[Any, list[Any]]]) -> Any:
        """What unwatched code gets: captured arrays themselves, and stand-ins for the arguments' arrays."""
        if id(value) in self._containers and trees.holds(value, is_numeric_array):
            copy = trees.transform(lambda each: each, value)
            copies.append((copy, trees.leaves(copy)))
            return copy

        def real(leaf: Any) -> Any:
            if type(leaf) is not Traced:
                return leaf if computes else self.settled(leaf)
            held = self.held.get(id(leaf))
            if held.source.is_argument if held else computes:
                return leaf
            return leaf if (found := self._real(leaf)) is None else found

        return self._replace_within(value, real, set())


def _view(whole: Any, array: Traced) -> Any:
    """The same view of a real array. None if it starts where the data say."""
    shape, first = tuple(map(int, array.sizes)), [Index()] * array.ndim
    parents = [array.storage.shape, *(each.shape for each in array.views[:-1])]
    for lens, parent in zip(array.views[::-1], parents[::-1], strict=True):
        values = dict(zip(axis_vars(lens.shape), first, strict=True))
        first = [each.substitute(values) for each in lens.within(parent)]
    if any(each.terms for each in first):
        return None
    whole = whole if array.part is None else whole.imag if array.part else whole.real
    if whole.dtype != array.dtype:
        return None
    start = whole[(*(slice(int(each.constant), None) for each in first), ...)]
    strides = [int(each) * whole.itemsize for each in array.steps()]
    return np.lib.stride_tricks.as_strided(start, shape, strides, writeable=array.writeable)


def _parts(value: Any) -> list[tuple[Any, Callable[[Any], object]]]:
    """Its items and attributes, each with a way to replace it that runs none of the user's code."""
    found: list[tuple[Any, Callable[[Any], object]]] = []
    if isinstance(value, dict):
        found += [(item, functools.partial(dict.__setitem__, value, key)) for key, item in dict.items(value)]
    base: Any
    for base in (each for each in (list, collections.deque) if isinstance(value, each)):
        found += [
            (item, functools.partial(base.__setitem__, value, at)) for at, item in enumerate(base.__iter__(value))
        ]
    if type(value) is FunctionType or (purity.is_library(type(value).__module__) and not trees.is_container(value)):
        return found
    for member in (each for kind in type(value).__mro__ for each in vars(kind).values()):
        if type(member) is MemberDescriptorType and not purity.is_library(member.__objclass__.__module__):
            with contextlib.suppress(AttributeError):
                found.append((member.__get__(value), functools.partial(member.__set__, value)))
    with contextlib.suppress(AttributeError):
        found += _parts(object.__getattribute__(value, "__dict__"))
    return found


def _shares(array: Any, others: list[Any]) -> bool:
    return isinstance(array, np.ndarray) and any(np.may_share_memory(array, each) for each in others)


def _may_reach_anything(value: Any) -> bool:
    """Whether code that is given this could get from it to any of the user's state."""
    if type(value) is MethodType:
        return _may_reach_anything(value.__func__) or _may_reach_anything(value.__self__)
    if type(value) is functools.partial:
        return any(map(_may_reach_anything, flat([value.func, value.args, *value.keywords.values()])))
    if isinstance(value, purity.CONTAINERS):
        parts = flat(value.values() if isinstance(value, dict) else value)
        return any(isinstance(each, purity.CONTAINERS) or _may_reach_anything(each) for each in parts)
    named = type(value) is FunctionType or (callable(value) and getattr(value, "__module__", None))
    module = value.__name__ if type(value) is ModuleType else purity.module_of(value if named else type(value))
    return not purity.is_library(module) or purity.is_iterator(type(value)) or hasattr(type(value), "cache_info")
