"""`ckw.SourceKernel`: OpenCL C that already exists, with the launch, caches and tuner of any other kernel."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import math
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jinja2
import numpy as np
from numpy.typing import DTypeLike

from ckw.cl import includes
from ckw.cl.kernel import Entry, Handwritten, Kernel, Parameter, Supplied
from ckw.cl.target import Target
from ckw.errors import ArgumentError, BuildError
from ckw.ir import records
from ckw.ir.arguments import Argument, TensorArgument, TensorInfo, stored_type
from ckw.ir.handles import Sampler
from ckw.ir.node import Node, index
from ckw.ir.types import Type
from ckw.runtime.guards import observed, observer
from ckw.runtime.jit import parameters
from ckw.runtime.jit.definition import Declaration, Definition, Writer, positional_only
from ckw.runtime.jit.kernel import KernelFunction
from ckw.runtime.jit.parameters import ImageInfo, Local
from ckw.runtime.tuning.choices import Config, Space, Wishes
from ckw.runtime.tuning.identity import digest, spell
from ckw.writer.layout import product
from ckw.writer.operands import as_tile, host_index

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# There is no telling how much a work-item does. This gives a CPU groups of 64 until it is tuned.
_ASSUMED_WORK = 16


@dataclasses.dataclass(frozen=True)
class _Description:
    source: str
    name: str
    arguments: Mapping[str, Any]
    outputs: tuple[str, ...]
    updates: tuple[str, ...]
    grid: Any
    items: Any
    require: Any
    choices: Mapping[str, tuple[Any, ...]]
    constants: Mapping[str, Any]
    template: bool
    padded: bool
    options: tuple[str, ...]
    home: tuple[str, ...]  # The option that names the source file's own folder, which is no part of a tuning key.

    @property
    def passed(self) -> dict[str, Any]:
        """The arguments that a call brings."""
        return {name: each for name, each in self.arguments.items() if parameters.is_passed(each)}


class SourceKernel(KernelFunction):
    """One `kernel` function of some OpenCL C, given as text or as a `pathlib.Path`.

    `arguments` has its parameters in order: a `TensorInfo` for a pointer, a dtype for a number, or an `ImageInfo`, a
    `Local` or a `Sampler`. Dtypes may be complex, or records for vectors and structs. A call brings all but the last
    two kinds, and may bring a `pyopencl.Buffer` or `Image` for an array.

    `outputs` names the arrays that it only writes, and `updates` those that it reads and writes. `choices` has the
    values of each tunable, the default first, and `constants` those that a call's keywords may override. Both reach the
    source as defines or, with `template=True`, as Jinja values.

    `grid` counts the work-items, in NumPy order: the last axis is `get_global_id(0)`. `items` fixes the work-group
    size, and then the grid is rounded up to whole groups. Otherwise ckw picks and tunes a size that divides the grid,
    or any size if the source checks its own bounds and says so with `padded=True`. `require` rules configurations out.
    These three may be functions, whose parameters name arguments, choices or constants.

    >>> import ckw
    >>> scale = SourceKernel(
    ...     "kernel void scale(global float *x, float by) { x[get_global_id(0)] *= by; }",
    ...     "scale",
    ...     arguments={"x": ckw.TensorInfo("float32", "n"), "by": "float32"},
    ...     updates=["x"],
    ...     grid=lambda x: x.shape,
    ... )
    >>> x = np.ones(3, np.float32)
    >>> scale(x, 2)
    >>> x
    array([2., 2., 2.], dtype=float32)
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        name: str,
        *,
        arguments: Mapping[str, TensorInfo | Local | Sampler | DTypeLike],
        grid: Any,
        outputs: Collection[str] = (),
        updates: Collection[str] = (),
        items: Any = None,
        require: Callable[..., Any] | None = None,
        choices: Mapping[str, Sequence[Any]] | None = None,
        constants: Mapping[str, Any] | None = None,
        template: bool = False,
        padded: bool = False,
        options: Sequence[str | os.PathLike[str]] = (),
    ) -> None:
        outputs, updates = ((each,) if isinstance(each, str) else tuple(each) for each in (outputs, updates))
        text, options = _read(source), includes.quoted([options] if isinstance(options, str) else options)
        home = () if isinstance(source, str) else (f"-I{os.path.dirname(os.path.abspath(source))}",)
        described = _Description(
            text, name, dict(arguments), outputs, updates, grid, items, require,
            {choice: tuple(values) for choice, values in (choices or {}).items()}, dict(constants or {}),
            template, padded, options, includes.quoted(home),
        )  # fmt: skip
        _validate(described)
        super().__init__(_SourceDefinition(described), True, {})


def _read(source: str | os.PathLike[str]) -> str:
    if isinstance(source, str):
        if "{" not in source and "#" not in source:
            raise ArgumentError(f"{source[:80]!r} is not OpenCL C; to name a file, pass a pathlib.Path")
        return source.removeprefix("\ufeff").replace("\r\n", "\n")
    if not isinstance(source, os.PathLike):
        raise ArgumentError(f"the source must be a str or a pathlib.Path, not {type(source).__name__}")
    return includes.read(source)


def _validate(described: _Description) -> None:
    names = [*described.arguments, *described.choices, *described.constants]
    for name in (described.name, *names):
        if not isinstance(name, str) or not _IDENTIFIER.fullmatch(name):
            raise ArgumentError(f"{name!r} is not a name that OpenCL C allows")
        if names.count(name) > 1:
            raise ArgumentError(f"'{name}' is more than one of an argument, a choice and a constant")
    arrays = [name for name, each in described.arguments.items() if isinstance(each, TensorInfo)]
    written = {*described.outputs, *described.updates}
    if not written or not written <= set(arrays):
        raise ArgumentError(
            f"outputs= and updates= must name the arrays that '{described.name}' writes, among {arrays}"
        )
    for name, each in described.arguments.items():
        parameters.check(name, each)
    if empty := [name for name, values in described.choices.items() if not values]:
        raise ArgumentError(f"choice '{empty[0]}' has no values")
    names = [*described.passed, *described.choices, *described.constants]
    sizes = [each.size for each in described.arguments.values() if isinstance(each, Local)]
    for function in filter(callable, (described.grid, described.items, described.require, *sizes)):
        if unknown := [name for name in _parameters(function) if name not in names]:
            raise ArgumentError(f"a function takes '{unknown[0]}', which is none of {', '.join(names)}")


def _parameters(function: Callable[..., Any]) -> list[str]:
    return [name for name, each in inspect.signature(function).parameters.items() if each.default is each.empty]


def _define(name: str, value: Any) -> str:
    """A string is C text, such as a type's name."""
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, int):
        return str(int(value))
    if isinstance(value, float) and math.isfinite(value):
        return repr(value)
    if isinstance(value, str) and not re.search(r"[\r\n\\]|/[*/]|\?\?/", value):
        return value
    raise ArgumentError(f"{name}={value!r} cannot be a define; use a finite number, or one line of C with no comment")


def _geometry(described: _Description) -> Callable[..., Any]:
    """The form in which the functions of the geometry are spelled in the keys of stored tuning results."""

    def function(w: Any) -> Any:
        return grid, items, require

    grid, items, require = described.grid, described.items, described.require
    function.__name__ = function.__qualname__ = described.name
    return function


def _local_bytes(w: Writer, name: str, local: Local, shape: Sequence[Any]) -> Node:
    for size in shape:
        w.require(as_tile(size) >= 0, f"the sizes of '{name}' must not be negative")
    nodes = [host_index(size, f"the size of '{name}'") for size in shape]
    return product([*nodes, index(stored_type(local.dtype).size)])


class _Writer(Writer):
    def _argument_type(self, dtype: DTypeLike) -> Type:
        return stored_type(dtype)


def _as_declared(argument: Argument, declared: Any, least_alignment: int) -> Argument:
    """With what the writer knows nothing of."""
    if not isinstance(argument, TensorArgument):
        return argument
    if isinstance(declared, ImageInfo):
        buffer = dataclasses.replace(argument.buffer, space="image")
        return dataclasses.replace(argument, buffer=buffer, pixels=declared.pixels)
    return dataclasses.replace(argument, alignment=max(least_alignment, records.alignment(declared.dtype)))


class _SourceDefinition(Definition):
    def __init__(self, described: _Description) -> None:
        super().__init__(described.name, positional_only(described.passed), described.constants)
        self._described = described
        try:
            environment = jinja2.Environment(undefined=jinja2.StrictUndefined, keep_trailing_newline=True)
            self._template = environment.from_string(described.source) if described.template else None
        except jinja2.TemplateSyntaxError as error:
            raise BuildError(f"line {error.lineno} of the template of '{self.name}': {error.message}") from None

    def __reduce__(self) -> Any:
        return type(self), (self._described,)

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[list[str], list[Any], dict[str, Any]]:
        rest = dict(keywords)
        named = [rest.pop(name) for name in list(self._described.passed)[len(args) :] if name in rest]
        return super().bind([*args, *named], rest)

    def convert(self, name: str, value: Any) -> Any:
        described = self._described
        return parameters.convert(name, described.arguments[name], value, name in described.outputs + described.updates)

    def fingerprint(self) -> str:
        source, options = self._described.source, self._described.options
        parts = [digest(spell([_geometry(self._described), ()])), spell([source, options]), self._declared()]
        included = includes.stamp("\n".join(self._renderings), (*options, *self._described.home))
        # The values of a call do not show these.
        handles = {
            name: x for name, x in self._described.arguments.items() if isinstance(x, Local | Sampler | ImageInfo)
        }
        return digest([*parts, *filter(None, (included, handles and spell(handles)))])

    @functools.cached_property
    def _renderings(self) -> list[str]:
        """The source under each value of each choice, any of which may name a file to include."""
        described = self._described
        defaults = {**described.constants, **{name: values[0] for name, values in described.choices.items()}}
        changes = [{name: each} for name, values in described.choices.items() for each in values[1:]]
        texts = []
        for change in ({}, *changes) if "include" in described.source else ():
            with contextlib.suppress(Exception):  # Whatever is wrong with it is reported when it is traced.
                texts.append(self._render(defaults | change))
        return texts

    def _declared(self) -> Any:
        described = self._described
        return spell([described.choices, described.constants, described.outputs, described.updates, described.padded])

    def _render(self, settings: Mapping[str, Any]) -> str:
        if self._template is None:
            defines = "".join(f"#define {name} {_define(name, value)}\n" for name, value in settings.items())
            return defines + self._described.source
        try:
            return self._template.render(settings)
        except jinja2.TemplateError as error:
            raise BuildError(f"the template of '{self.name}' failed: {error}") from None

    def trace(
        self,
        target: Target,
        names: Sequence[str],
        declarations: Sequence[Declaration],
        config: Config,
        space: Space,
        wishes: Wishes,
    ) -> Kernel:
        """A writer declares the arguments and requirements, and the user's source then stands in for its own."""
        described, w = self._described, _Writer(self.name, target, config, space, wishes)
        settings = {name: config.get(name, value) for name, value in described.constants.items()}
        settings |= {name: w.choice(name, *values) for name, values in described.choices.items()}
        seen = observer()
        assert seen is not None
        settings = {name: seen.use(seen.adopt(value, name)) for name, value in settings.items()}
        handles: dict[str, Any] = {
            name: w.tensor(name, each) if isinstance(each, TensorInfo) else w.scalar(name, each)
            for name, each in described.passed.items()
        }

        def value(given: Any) -> Any:
            if callable(given):
                given = observed(seen.adopt(given, ""))(**{x: (handles | settings)[x] for x in _parameters(given)})
            return seen.use(given)

        def sizes(given: Any) -> tuple[Any, ...]:
            found = value(given)
            return tuple(found) if isinstance(found, tuple | list) else (found,)

        if described.require is not None:
            w.require(value(described.require), f"require= of '{self.name}' does not hold")
        grid, items = sizes(described.grid), described.items and sizes(described.items)
        if not 1 <= len(grid) <= 3:
            raise ArgumentError(f"the grid of '{self.name}' has {len(grid)} axes; OpenCL allows one to three")
        if items:
            if len(items) != len(grid) or not all(type(size) is int and size > 0 for size in items):
                raise ArgumentError(f"items= must give a positive int for each of the {len(grid)} axes, not {items}")
            grid = tuple((count + (size - 1)) // size for count, size in zip(grid, items, strict=True))
        counts = tuple(host_index(count, "the size of a grid") for count in grid)
        supplied = {
            position: Supplied(name, _local_bytes(w, name, each, sizes(each.size)) if isinstance(each, Local) else each)
            for position, (name, each) in enumerate(described.arguments.items())
            if not parameters.is_passed(each)
        }
        shell = w.emit()
        source, options = includes.for_driver(self._render(settings), described.options, described.home)
        text = " ".join([source, *includes.included(source, options).values()])
        for name, each in described.arguments.items():
            parameters.check_padding(name, each, text)
        alignment = parameters.pointer_alignment(text)
        arguments = tuple(_as_declared(x, described.arguments[x.name], alignment) for x in shell.program.arguments)
        buffers = {each.name: each.buffer for each in arguments if isinstance(each, TensorArgument)}
        own = tuple(
            Parameter(name, handle.dtype, buffers.get(name) or as_tile(handle).rows[0])
            for name, handle in handles.items()
        )
        read = frozenset(
            buffer for name, buffer in buffers.items() if name not in set(described.outputs) - set(described.updates)
        )
        written = frozenset(buffers[name] for name in (*described.outputs, *described.updates))
        entry = Entry(self.name, own, counts, items or None, read, written, 0, 0, _ASSUMED_WORK)
        fields = {field.name: getattr(shell, field.name) for field in dataclasses.fields(shell)}
        fields |= {"source": source, "entries": (entry,), "size_check": {}}
        fields["program"] = dataclasses.replace(shell.program, arguments=arguments)
        if any(each.space == "image" for each in buffers.values()):
            fields["features"] = frozenset({"images"})
        return Handwritten(**fields, options=options, padded=described.padded, supplied=supplied)
