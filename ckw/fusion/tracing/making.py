"""Arrays that the function makes. They are NumPy's own until one has to take a traced value or a traced index.

Then its memory is *promoted*: from there on, each use of that array, or of any view of it, gets a stand-in.
"""

from __future__ import annotations

import functools
import itertools
import operator
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, MethodType
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from ckw.fusion.mistakes import UnsupportedError, unsupported
from ckw.fusion.tracing import patterns
from ckw.fusion.tracing.array import Flat, Storage, Traced, supported, traced
from ckw.fusion.tracing.draft.regions import Region
from ckw.fusion.tracing.numbers import is_on_device, static
from ckw.fusion.tracing.promotion import Promoted, is_dense, widest
from ckw.fusion.tracing.substitutes import Substitutes, flat
from ckw.fusion.tracing.trace import Setting, owner_of
from ckw.ir.sizes import UndecidedError
from ckw.ir.types import kind_of
from ckw.runtime.api import KernelFunction
from ckw.runtime.guards import purity
from ckw.runtime.guards.operators import IN_PLACE
from ckw.runtime.values.arguments import View

T = TypeVar("T")

# By what they write to, which is their first parameter.
_WRITERS = {
    np.copyto: "dst",
    np.fill_diagonal: "a",
    np.put: "a",
    np.putmask: "a",
    np.place: "arr",
    np.put_along_axis: "arr",
}
_WRITING_METHODS = ("fill", "put", "sort", "partition", "__setitem__", *(f"__{name}__" for name in IN_PLACE))
_OF_SEQUENCES = (np.concatenate, np.stack, np.vstack, np.hstack, np.dstack, np.column_stack, np.select)
# Memory that was never written is as good as zeros, which kernels need not read.
_BLANK: dict[Any, Any] = {np.empty: np.zeros, np.empty_like: np.zeros_like}
_PLAIN = frozenset({int, float, np.float64})  # A table is filled with these one by one, so they take short cuts.
_INDEXED = (type(np.mgrid), type(np.ogrid), type(np.r_), type(np.c_))
_LEAST_TRACED_MASK = 1024


def _runs_on_host(function: Any) -> bool:
    """Whether it is one of SciPy's factorisations or transforms. NumPy's own ask the traced array."""
    module = str(getattr(function, "__module__", ""))
    return not isinstance(function, type) and module.startswith(("scipy.linalg", "scipy.fft"))


def _is_large_mask(function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    """Whether the call makes a large mask, or starts one. It is traced, so that it never takes any memory."""
    if function is np.tri and args:
        sides = args[0], args[1] if len(args) > 1 else keywords.get("M", args[0])
    elif function is np.ones or (function is np.full and len(args) > 1 and type(args[1]) is float and args[1] < -1e3):
        sides = args[0] if args and type(args[0]) is tuple and len(args[0]) == 2 else (0, 0)
    else:
        return False
    is_large = all(type(each) is int and each >= _LEAST_TRACED_MASK for each in sides)
    return is_large and keywords.keys() <= {"M", "k", "dtype"} and (function is np.tri or sides[0] == sides[1])


class Making(Substitutes):
    def __init__(self, setting: Setting) -> None:
        super().__init__(setting)
        self.trace.as_target = self._target
        # By id, the arrays from NumPy's pure functions that nothing else has been given.
        self._private: weakref.WeakValueDictionary[int, NDArray[Any]] = weakref.WeakValueDictionary()
        self._births: dict[int, tuple[NDArray[Any], Region]] = {}  # By id, those made inside loops and branches.
        self.lent: list[NDArray[Any]] = []  # Another library's object may hold these, and read them at any time.

    def close(self) -> None:
        super().close()
        self.trace.promoted, self.trace.as_target, self.lent, self._births = {}, None, [], {}

    def lend(self, values: Iterable[Any]) -> None:
        self.lent += filter(self.is_made, values)

    def is_made(self, value: Any) -> bool:
        """Whether it is a NumPy array of numbers for which nothing stands yet."""
        return type(value) is np.ndarray and kind_of(value.dtype) in "biufc" and self.path(value) is None

    def is_unknown(self, *values: Any) -> bool:
        """Whether any of these, or of their items or bounds, has values that NumPy cannot be given."""
        leaves = flat([(x.start, x.stop, x.step) if type(x) is slice else x for x in flat(values)])
        return any(is_on_device(x) or (type(x) is Traced and not self.trace.knows(x.node)) for x in leaves)

    def _takes_stand_in(self, *values: Any) -> bool:
        """Whether NumPy cannot be left to write these. Where the write may happen any number of times, it never can."""
        return self.trace.flow.is_tentative or self.is_unknown(*values)

    def _born(self, result: T, *given: Any) -> T:
        """Notes in which region NumPy has made the arrays of a result."""
        if self.trace.flow.is_tentative:
            old = {id(owner_of(each)) for each in flat(given) if type(each) is np.ndarray}
            for owner in (owner_of(each) for each in flat([result]) if type(each) is np.ndarray):
                if id(owner) not in old:
                    self._births.setdefault(id(owner), (owner, self.trace.flow.region))
        return result

    def promote(self, array: NDArray[Any]) -> Traced:
        """Its stand-in."""
        owner = owner_of(array)
        if id(owner) not in self.trace.promoted:
            promoted, flow = self._promoted(array, owner), self.trace.flow
            self.trace.promoted[id(owner)] = owner, promoted.view
            if not promoted.whole.storage.is_input:
                promoted.whole.storage.region = self._births.get(id(owner), (None, flow.root))[1]
            flow.promoted(promoted.whole.storage.region, functools.partial(self.trace.promoted.pop, id(owner)))
        found: Traced = self.trace.stand_in(array)
        return found

    def _promoted(self, array: NDArray[Any], owner: NDArray[Any]) -> Promoted:
        supported(owner.dtype)
        if not is_dense(owner) or not owner.dtype.isnative:
            unsupported("writing traced values to memory that is laid out like this", "write to a copy")
        # After anything unseen, an array may be one that outlasts the call. It must then really be written.
        if id(owner) not in self._private and (self.doubt or self.effect or self.path(owner)):
            return Promoted(owner, self.use(self.adopt(owner, "made")))
        real = widest(array, owner)
        view = View.of(real)
        assert view is not None
        return Promoted(real, Traced(Storage(patterns.pieced(self.trace, real), view.strides)))

    def shared_out(self, value: Any) -> Any:
        """Notes that something outside the trace gets this. Returns its stand-in, if it has one."""
        if self.is_made(value):
            self._private.pop(id(owner_of(value)), None)
        return self._current(value)

    def _current(self, value: Any) -> Any:
        return self.trace.stand_in(value) if self.trace.promoted and self.path(value) is None else value

    def _target(self, value: Any) -> Any:
        if type(value) is np.flatiter and self.is_made(value.base):
            return self.promote(value.base).flat
        return self.promote(value) if self.is_made(value) else value

    def use(self, value: Any) -> Any:
        if type(value) is np.flatiter and self.is_made(value.base):
            return value if (now := self._current(value.base)) is value.base else now.flat
        return super().use(self._current(value))

    def identical(self, a: Any, b: Any) -> bool:
        return super().identical(self._current(a), self._current(b))

    def attribute(self, owner: Any, name: str) -> Any:
        return super().attribute(self._current(owner), name)

    def _iterable(self, value: Any) -> Any:
        return self._rows(value) if self.is_made(value) and value.ndim else super()._iterable(value)

    def _rows(self, array: NDArray[Any]) -> Iterator[Any]:
        """It may be promoted on the way."""
        return (self._current(array)[at] for at in range(len(array)))

    def item(self, owner: Any, key: Any) -> Any:
        if type(owner) in _INDEXED:
            return self.trace.setting.makers.call(type(owner), (owner, self.use(key)), {})
        if self.is_made(owner := self._current(owner)) and self.is_unknown(key := self.use(key)):
            return self._read(owner, key)
        return self._born(super().item(owner, key), owner) if self.is_made(owner) else super().item(owner, key)

    def _read(self, array: NDArray[Any], key: Any) -> Any:
        """What is copied out needs no promotion, but a view may be written to."""
        parts = key if type(key) is tuple else (key,)
        copies = any(type(each) is list or getattr(each, "ndim", 0) for each in parts)
        is_element = len(parts) == array.ndim and not any(x is None or x is ... or type(x) is slice for x in parts)
        return (traced(array) if copies or is_element else self.promote(array))[key]

    def set_item(self, owner: Any, key: Any, value: Any) -> None:
        parts = (value, *key) if type(key) is tuple and self.path(key) is None else (value, key)
        is_plain = _PLAIN.issuperset(map(type, parts)) and not self.trace.flow.is_tentative
        if is_plain and self.is_made(owner) and self._current(owner) is owner:
            owner[key] = value
            return
        if self.is_made(owner.base if type(owner) is np.flatiter else owner):
            key, value = self.use(key), self.use(value)
            owner = self._target(owner) if self._takes_stand_in(key, value) else owner
        elif issubclass(type(owner), np.ndarray) and self.path(owner) is None and not owner.dtype.hasobject:
            key, value = self.use(key), self.use(value)
            if self.is_unknown(key, value):
                what = f"an array of {owner.dtype}" if type(owner) is np.ndarray else f"a {type(owner).__name__}"
                unsupported(f"writing traced values to {what}", "use plain arrays of numbers, one for each field")
        super().set_item(owner, key, value)

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        if self.is_array(type(owner)) or type(owner) is Traced:
            value = self.use(value)
            owner = self._target(owner) if self.is_made(owner) and self._takes_stand_in(value) else owner
        super().set_attribute(self._current(owner), name, value)

    def operate(self, name: str, *operands: Any) -> Any:
        if name in IN_PLACE and self.is_made(operands[0]):
            other = self.use(operands[1])
            operands = (self._target(operands[0]) if self._takes_stand_in(other) else operands[0], other)
        return self._born(super().operate(name, *map(self._current, operands)), *operands)

    def call(self, function: Any, /, *args: Any, **keywords: Any) -> Any:
        if function is np.ndarray and len(args) < 3 and keywords.keys() <= {"shape", "dtype", "order"}:
            function = np.empty
        elif function is np.ndenumerate and len(args) == 1 and self.is_array(args[0].__class__):
            return ((at, self.item(args[0], at)) for at in np.ndindex(static(self.use(args[0]).shape)))
        elif function is np.vectorize and args and not keywords.get("cache"):
            return np.vectorize(args[0], *self.use(args[1:]), **self.use(keywords))
        elif (definition := self._definition(function, args, keywords)) is not None:
            return definition(*[function][: type(function) is np.vectorize], *args, **keywords)
        elif (name := self._in_scipy(function)) and self.is_unknown(*map(self._current, (*args, *keywords.values()))):
            return self.trace.setting.makers.call(name, self.use(args), self.use(keywords))
        elif isinstance(function, KernelFunction):
            return self.trace.setting.makers.table[KernelFunction](function, *args, **keywords)
        elif _runs_on_host(function) and self.is_unknown(*map(self._current, (*args, *keywords.values()))):
            return self.trace.setting.makers.table["on the host"](function, *args, **keywords)
        return super().call(function, *args, **keywords)

    def _definition(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """What to trace in place of one of NumPy's functions that call the user's, if it has traced operands."""
        key = np.vectorize if type(function) is np.vectorize else function if purity.is_constant(function) else None
        found = None if function is np.vectorize else self.trace.setting.definitions.get(key)
        if found is None or not self.is_unknown(*map(self._current, flat((*args, *keywords.values())))):
            return None
        return self._twin(found)  # type: ignore[arg-type]

    def _in_scipy(self, function: Any) -> tuple[str, str] | None:
        """Its key among the makers, if it is one of SciPy's functions that can be traced."""
        if type(function) not in (FunctionType, MethodType) or not str(function.__module__).startswith("scipy."):
            return None
        keys = (key for key in self.trace.setting.makers.table if type(key) is tuple and key[0] in sys.modules)
        key = next((key for key in keys if operator.attrgetter(key[1])(sys.modules[key[0]]) == function), None)
        if key and type(function) is MethodType:
            self.same_object(self.follow(function, "{}.__self__", function.__self__))
            self.follow(function, "{}.__func__", function.__func__)
        return key

    def pure(self, function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if type(function) is np.ufunc and not keywords and _PLAIN.issuperset(map(type, args)):
            return function(*args)
        return super().pure(function, args, keywords)

    def _computed(self, function: Callable[..., Any], args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        args = tuple([each.copy() if type(each) is Flat else each for each in args])
        if function is np.fromiter and args and type(args[0]) is not Traced:
            count = static(args[2] if len(args) > 2 else keywords.get("count", -1))
            args = ([*itertools.islice(args[0], count if count >= 0 else None)], *args[1:])
        function, makers, given = _BLANK.get(function, function), self.trace.setting.makers, (*args, *keywords.values())
        if isinstance(function, type) and issubclass(function, np.generic) and self.is_unknown(*given):
            return makers.call(np.generic, (function, *args), keywords)
        if function in makers.table and (self.is_unknown(*given) or _is_large_mask(function, args, keywords)):
            return makers.call(function, args, keywords)
        owner = getattr(function, "__self__", None)
        may_write = not self.is_made(owner) or function.__name__ in _WRITING_METHODS
        if self._writes(function, args, keywords) and (self._takes_stand_in if may_write else self.is_unknown)(*given):
            function, args, keywords = self._with_targets(function, args, keywords)
        try:
            result = super()._computed(function, args, keywords)
        except (UnsupportedError, UndecidedError, ValueError) as error:
            cause = error.__cause__ if isinstance(error, ValueError) else error  # NumPy rewords some.
            if cause is None or not self._overlooks(function, args) or not self.is_unknown(*given):
                raise
            first = [*map(traced, args[0])] if function in _OF_SEQUENCES else traced(args[0])
            return function(first, *args[1:], **keywords)
        if function in makers.table and type(result) is np.ndarray and not any(result is each for each in given):
            self._private[id(result)] = result
        return self._born(result, owner, *given)

    def _overlooks(self, function: Any, args: tuple[Any, ...]) -> bool:
        """Whether NumPy may not have looked for traced values where they are: in lists, or in lesser arguments."""
        if type(function) is np.ufunc:
            return Traced not in map(type, args)
        return bool(args) and function in self.trace.handlers.table and type(args[0]) is not Traced

    def _writes(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
        """Whether the call may write to a NumPy array, or is a method of one."""
        owner = getattr(function, "__self__", None)
        if type(function) is np.ufunc:
            return any(map(self.is_made, flat([*args[function.nin :], keywords.get("out")])))
        is_writer = function in _WRITERS or (type(owner) is np.ufunc and function.__name__ == "at")
        return is_writer or self.is_made(owner) or any(map(self.is_made, flat([keywords.get("out")])))

    def _with_targets(self, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """The call, with stand-ins for what it writes to."""
        owner, out = getattr(function, "__self__", None), keywords.get("out")
        if out is not None:
            keywords = {**keywords, "out": tuple(map(self._target, out)) if type(out) is tuple else self._target(out)}
        if type(function) is np.ufunc:
            args = (*args[: function.nin], *map(self._target, args[function.nin :]))
        elif self.is_made(owner):
            name = function.__name__
            function = getattr(self.promote(owner) if name in _WRITING_METHODS else traced(owner), name)  # type: ignore[arg-type]
        elif function in _WRITERS or function.__name__ == "at":
            if args:
                args = (self._target(args[0]), *args[1:])
            elif (name := _WRITERS[function]) in keywords:
                keywords = {**keywords, name: self._target(keywords[name])}
        return function, args, keywords
