"""A generated kernel: its source, and what a launch has to know."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import numpy as np

from ckw.cl.narrow import Magnitude
from ckw.cl.options import PROTOTYPES
from ckw.cl.pieces import Offsets
from ckw.cl.target import Target
from ckw.errors import Location
from ckw.ir.handles import Sampler
from ckw.ir.node import Node
from ckw.ir.program import Bindings, Program
from ckw.ir.statements import Buffer

T = TypeVar("T")


@dataclass(frozen=True)
class Parameter:
    """One parameter of the C function. `source` is the memory it points to, or the number that the host computes."""

    name: str
    dtype: np.dtype[Any]
    source: Buffer | Node = field(repr=False)


@dataclass(frozen=True)
class Entry:
    """The C function of one stage. `counts` is its grid, or its groups if it has `items`; both are in NumPy order.

    Stages that share a function have its name, each with sources of its own.
    """

    name: str
    parameters: tuple[Parameter, ...]
    counts: tuple[Node, ...]
    items: tuple[int, ...] | None
    reads: frozenset[Buffer]
    writes: frozenset[Buffer]
    local_bytes: int
    private_bytes: int  # What one work-item keeps in arrays, or across a barrier.
    work: int  # A rough count of one work-item's statements.
    offsets: Offsets = None  # How a piece of a launch that has been cut learns where it starts.

    def bound(self, bindings: Bindings) -> Entry:
        """With one stage's memory and numbers in place of the placeholders."""
        sources = (x.source for x in self.parameters)
        real = (bindings.buffer(each) if isinstance(each, Buffer) else bindings.value(each) for each in sources)
        return replace(
            self,
            parameters=tuple(replace(x, source=source) for x, source in zip(self.parameters, real, strict=True)),
            counts=tuple(map(bindings.value, self.counts)),
            reads=frozenset(map(bindings.buffer, self.reads)),
            writes=frozenset(map(bindings.buffer, self.writes)),
        )


@dataclass(frozen=True, eq=False, repr=False)
class Kernel:
    """What `KernelWriter.emit` returns. Read `source` and `parameters`, and run it with `ckw.launch`."""

    program: Program
    target: Target
    source: str
    origins: Mapping[int, Location]  # For each line of the source that accesses memory, the author's line.
    entries: tuple[Entry, ...]
    features: frozenset[str]  # The `Target` flags that a device must have to run it.
    size_check: Magnitude
    widen: Callable[[], Kernel]
    choices: Mapping[str, tuple[Any, ...]]  # The values of each choice, the default first.
    overflow_check: Magnitude = field(default_factory=dict)
    aligned: frozenset[Buffer] = frozenset()  # Arguments whose buffer and first element must be on a boundary.

    @property
    def name(self) -> str:
        return self.program.name

    @functools.cached_property
    def parameters(self) -> tuple[Parameter, ...]:
        """Those of all stages, each once."""
        found: dict[object, Parameter] = {}
        for each in (each for entry in self.entries for each in entry.parameters):
            found.setdefault(each.source if isinstance(each.source, Buffer) else (each.name, each.source), each)
        return tuple(found.values())

    @functools.cached_property
    def wide(self) -> Kernel:
        """The same kernel with 64-bit indices and nothing `aligned`, for launches that fail either check."""
        return self.widen()

    def _repr_html_(self) -> str:
        """Notebooks show the source, highlighted."""
        from pygments import formatters, highlight, lexers

        return str(highlight(self.source, lexers.CLexer(), formatters.HtmlFormatter(noclasses=True)))

    def __repr__(self) -> str:
        return f"<Kernel {self.name}({', '.join(parameter.name for parameter in self.parameters)})>"


@dataclass(frozen=True)
class Supplied:
    """A sampler, or so many bytes of local memory."""

    name: str
    value: Sampler | Node


@dataclass(frozen=True, eq=False, repr=False)
class Handwritten(Kernel):
    """A kernel whose source is the user's own. Unless `padded`, it does not expect work-items beyond its grid.

    `supplied` has its local memory and samplers, which calls leave out, by their positions in the C function.
    """

    options: tuple[str, ...] = ()
    padded: bool = False
    supplied: Mapping[int, Supplied] = field(default_factory=dict)


def compiler_options(kernel: Kernel) -> tuple[str, ...]:
    """The user's own source is built so that the driver can tell its parameters."""
    return (*kernel.options, PROTOTYPES) if isinstance(kernel, Handwritten) else ()


def supplied(kernel: Kernel) -> Mapping[int, Supplied]:
    return kernel.supplied if isinstance(kernel, Handwritten) else {}


def local_sizes(kernel: Kernel) -> list[Node]:
    """Those of its `local` parameters, in bytes."""
    return [each.value for each in supplied(kernel).values() if isinstance(each.value, Node)]


def merged(own: Iterable[T], others: Mapping[int, T]) -> tuple[T, ...]:
    """Something for each parameter of the C function, given those of an entry's own and the supplied ones."""
    found = list(own)
    for position in sorted(others):
        found.insert(position, others[position])
    return tuple(found)
