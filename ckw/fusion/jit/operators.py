"""The registry. An operator is one definition in micro-ops, and any number of tiled implementations."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

import numpy as np
from numpy.typing import DTypeLike

from ckw.errors import ArgumentError
from ckw.fusion import graph
from ckw.fusion.graph import GraphNode, MicroOp, layouts, shapes
from ckw.fusion.graph.calls import DEFINITION, Implementation, OperatorCall
from ckw.fusion.jit.fused import Fused
from ckw.fusion.jit.program import Pipeline
from ckw.fusion.jit.registry import REGISTRY
from ckw.fusion.tracing import trees
from ckw.fusion.tracing.array import Storage, Traced, has_shape, node_of, result, traced
from ckw.fusion.tracing.numbers import is_number, static
from ckw.fusion.tracing.trace import current
from ckw.ir.sizes import requirements
from ckw.runtime.guards import observed
from ckw.runtime.jit.dispatch import Keywords
from ckw.runtime.jit.signatures import P, R
from ckw.runtime.launch.entry import to_host
from ckw.runtime.values.arguments import normalise
from ckw.runtime.values.keys import value_key

F = TypeVar("F", bound=Callable[..., Any])
Options = Callable[..., Mapping[str, Any]]


def _option(value: Any) -> Any:
    """An option is fixed by its value, even if it comes as an array."""
    return value.tolist() if type(value) in (np.ndarray, Traced) else value


class Operator(Fused[P, R]):
    """What `@ckw.operator` returns. A call also takes `out=`, and `implementation=` to force one."""

    def __init__(
        self,
        definition: Callable[P, R],
        name: str | None,
        inputs: Sequence[str] | None,
        options: Options | None,
    ) -> None:
        super().__init__(definition, name)
        self._signature = inspect.signature(definition)
        parameters = self._signature.parameters
        self._inputs = tuple(
            inputs if inputs is not None else (x.name for x in parameters.values() if x.kind <= x.POSITIONAL_OR_KEYWORD)
        )
        if unknown := {*self._inputs} - {*parameters}:
            raise ArgumentError(f"inputs={self._inputs} names {sorted(unknown)}, which '{self.__name__}' does not take")
        if {"out", "implementation"} & {*parameters} or any(
            x.kind in (x.VAR_POSITIONAL, x.VAR_KEYWORD) for x in parameters.values()
        ):
            raise ArgumentError(
                f"'{self.__name__}' must name all its parameters, and none of them `out` or `implementation`"
            )
        self._normalise = options
        self._gradient: Callable[..., Any] | None = None
        self._shortcuts: list[Callable[..., Any]] = []
        self._implementations: dict[str, Implementation] = {}

    def __repr__(self) -> str:
        return f"<operator {self.__name__}>"

    if TYPE_CHECKING:

        @overload
        def __call__(self, *args: P.args, **keywords: P.kwargs) -> R: ...
        @overload
        def __call__(self, *args: Any, out: Any, **keywords: Any) -> R: ...
        @overload
        def __call__(self, *args: Any, implementation: str | None, **keywords: Any) -> R: ...
        def __call__(self, *args: Any, **keywords: Any) -> R: ...

    @property
    def implementations(self) -> tuple[str, ...]:
        """Their names. The last is "definition", which serves every call."""
        return (*self._implementations, DEFINITION)

    def implementation(
        self,
        name: str,
        *,
        paths: Collection[str] | str | None = None,
        dtypes: Collection[DTypeLike] | None = None,
        serves: Callable[..., bool] | None = None,
        workspace: Callable[..., int] | None = None,
        priority: float | Callable[..., float] = 0,
        takes_empty: bool = False,
    ) -> Callable[[F], F]:
        """Registers `write(w, *inputs, out, **options)`, which opens its own stages and stores each element once.

        It serves a call if the target has one of its `paths`, the first input has one of its `dtypes`, and `serves`
        agrees. That function, `workspace` (in bytes) and `priority` take `(*inputs, out, **options)` with an `Operand`
        for each array. Without `workspace`, its `w.scratch` is what counts. The highest priority is the default, and
        the definition's is 0. `takes_empty` lets an export use it where an input may be empty and the result is not.
        """
        if name == DEFINITION or not name.isidentifier():
            raise ArgumentError(
                f"an implementation's name must be an identifier other than {DEFINITION!r}, not {name!r}"
            )

        def register(write: F) -> F:
            served = None if dtypes is None else tuple(np.dtype(each) for each in dtypes)
            where = (paths,) if isinstance(paths, str) else paths and tuple(paths)
            self._implementations[name] = Implementation(
                name, write, where, served, serves, workspace, priority, takes_empty
            )
            REGISTRY.revision += 1
            return write

        return register

    def gradient(self, rule: F) -> F:
        """Registers `rule(g, *inputs, **options)`, a quicker way to the gradients than through the definition.

        Given the result's gradient, it returns one for each input, or None to leave this call to the definition.
        Those that nobody wants cost nothing. A gradient may have the shape that its input was broadcast to.
        """
        self._gradient = rule
        REGISTRY.revision += 1
        return rule

    def shortcut(self, rule: F) -> F:
        """Registers `rule(*inputs)`, which is traced after the definition, unless the call forces an implementation.

        It returns the same result by way of other operators, or None to leave this call as it is.
        """
        self._shortcuts.append(rule)
        REGISTRY.revision += 1
        return rule

    def _converted(self, args: Sequence[Any], keywords: Keywords) -> tuple[Sequence[Any], Keywords] | None:
        def convert(name: str | None, value: Any) -> Any:
            if name not in (*self._inputs, "out"):
                return _option(value)
            return normalise(value, str(name)) if isinstance(value, list | tuple | range) else value

        names = itertools.chain(self._signature.parameters, itertools.repeat(None))
        new, named = tuple(map(convert, names, args)), {name: convert(name, x) for name, x in keywords.items()}
        unchanged = [*map(id, (*new, *named.values()))] == [*map(id, (*args, *keywords.values()))]
        return None if unchanged else (new, named)

    def _body(self, *args: Any, out: Any = None, implementation: str | None = None, **keywords: Any) -> Any:
        seen = current().seen
        seen.same_object(self)
        out = seen.use(out)
        if implementation not in (None, *self.implementations):
            raise ArgumentError(
                f"{self.__name__} has no implementation {implementation!r}; it has {', '.join(self.implementations)}"
            )
        try:
            bound = self._signature.bind(*args, **keywords)
        except TypeError as error:
            raise ArgumentError(f"{self.__name__} takes ({', '.join(self._signature.parameters)}): {error}") from None
        bound.apply_defaults()
        given = bound.arguments
        for name, value in given.items():
            given[name] = value = seen.use(value)
            if name not in self._inputs:
                given[name] = _option(static(value))
            elif value is not None and not is_number(value):
                given[name] = Traced(Storage((x := traced(value)).node, x.steps), writeable=False)
        defining = current().defining
        defining.append(self.__name__)
        try:
            node = node_of(seen.use(observed(self.wrapped)(*bound.args, **bound.kwargs)))
        finally:
            defining.pop()
        inputs = [given[name] for name in self._inputs]
        operands = [node_of(each) for each in inputs if each is not None]
        if (self._implementations or self._gradient) and all(0 not in each.shape for each in (node, *operands)):
            options: Mapping[str, Any] = {name: value for name, value in given.items() if name not in self._inputs}
            kinds = tuple("none" if each is None else "number" if is_number(each) else "array" for each in inputs)
            others = (observed(rule)(*inputs) for rule in self._shortcuts if implementation is None)
            other = next((each for each in others if each is not None), None)
            node = self._called(node, operands, kinds, options, implementation) if other is None else node_of(other)
        if out is not None and not (has_shape(out, node.shape) and out.dtype == node.dtype):
            found = f"{out.dtype}{list(out.shape)}" if trees.is_array(out) else type(out).__name__
            wanted = f"{node.dtype}{list(shapes.examples(node.shape))}"
            raise ArgumentError(f"out must be {wanted} for this {self.__name__}, but is {found}")
        if isinstance(out, Traced) and not out.writeable:
            raise ArgumentError(f"out of {self.__name__} is read-only; pass a writable array")
        return result(node, out, layouts.dense(node.shape, current().strides(node)))

    def _called(
        self,
        node: GraphNode,
        operands: Sequence[GraphNode],
        kinds: tuple[str, ...],
        options: Mapping[str, Any],
        forced: str | None,
    ) -> GraphNode:
        known, rules = tuple(self._implementations.values()), (self._normalise, self._gradient)
        call = OperatorCall(self.__name__, known, kinds, value_key(options), options, forced, *rules, requirements())
        return graph.make(MicroOp.CALL, node.dtype, node.shape, (node, *operands), call)

    def _in_graph(self, definition: GraphNode, *arrays: GraphNode) -> GraphNode:
        """A call with no options, for a rewrite that has found the operator's definition."""
        return self._called(definition, arrays, ("array",) * len(arrays), {}, None)

    @property
    def last_implementation(self) -> str | None:
        """The one that ran in the latest call from outside a fused function."""
        return self._chosen(self._last.plan)[1] if self._last and self._last.plan else None

    def _chosen(self, program: Pipeline) -> tuple[list[str], str]:
        found = ((names, name) for call, names, name in program.chosen if call.name == self.__name__)
        return next(found, ([DEFINITION], DEFINITION))

    def candidates(self, *args: Any, **keywords: Any) -> tuple[str, ...]:
        """The implementations that serve this call, the default first."""
        return tuple(self._chosen(self.emit(*args, **keywords).plan)[0])

    def _reference(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if not self._implementations:
            return None
        options = {name: value for name, value in keywords.items() if name != "out"} | {"implementation": DEFINITION}
        unpinned = self.pin()
        unpinned._pinned = {}
        return to_host(unpinned(*args, **options))


@overload
def operator(
    definition: Callable[P, R],
    /,
    *,
    name: str | None = None,
    inputs: Sequence[str] | None = None,
    options: Options | None = None,
) -> Operator[P, R]: ...
@overload
def operator(
    *, name: str | None = None, inputs: Sequence[str] | None = None, options: Options | None = None
) -> Callable[[Callable[P, R]], Operator[P, R]]: ...
def operator(
    definition: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    inputs: Sequence[str] | None = None,
    options: Options | None = None,
) -> Any:
    """Registers an operator. Its definition, in NumPy and `ckw.reindex`, gives its shapes, gradient and fallback.

    `inputs` names the parameters that are data, by default all but the keyword-only ones. The rest are compile-time
    options, which `options(*inputs, **options)` may turn into the form that implementations get.

    >>> import ckw
    >>> @operator
    ... def twice(x):
    ...     return x * 2
    >>> @twice.implementation("added", serves=lambda x, out: x.ndim == 1)
    ... def _(w, x, out):
    ...     with w.stage("add"):
    ...         i = w.grid(x.dim(0))
    ...         out.store(x.load(i) + x.load(i), i)
    >>> twice(np.arange(3)), twice.last_implementation
    (array([0, 2, 4]), 'added')
    """
    if definition is None:
        return functools.partial(operator, name=name, inputs=inputs, options=options)
    made = Operator(definition, name, inputs, options)
    REGISTRY[made.__name__] = made
    REGISTRY.revision += 1
    return made
