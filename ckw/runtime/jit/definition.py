"""What writes a kernel for given arguments and choices. For `@ckw.kernel`, that is the user's function."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from ckw.cl.folder import is_anonymous
from ckw.cl.kernel import Entry, Kernel
from ckw.cl.target import Target
from ckw.errors import ArgumentError, TraceError
from ckw.ir import formulas
from ckw.ir.arguments import TensorInfo
from ckw.ir.program import Program
from ckw.ir.structure import structure
from ckw.runtime.caches import Cache
from ckw.runtime.guards import observed, observer, observes
from ckw.runtime.jit.dispatch import portable
from ckw.runtime.launch.geometry import PRIVATE_BYTES
from ckw.runtime.tuning.choices import Choice, Config, Space, Wishes, granted
from ckw.runtime.tuning.identity import digest, spell, text
from ckw.runtime.values.arguments import normalise
from ckw.writer import probes
from ckw.writer.writer import KernelWriter

T = TypeVar("T")
# A tensor's description, the type of a scalar, or None for an argument that is None.
Declaration = TensorInfo | type | None


def _is_crowded(entry: Entry) -> bool:
    """Whether one work-item's private memory would fit, but its whole group's does not."""
    return entry.private_bytes <= PRIVATE_BYTES < entry.private_bytes * math.prod(entry.items or ())


_Parameter = inspect.Parameter
_rewritten: Cache[object, Kernel] = Cache(256)


class Writer(KernelWriter):
    """Grants wishes as their choices are declared, which is when their values become known."""

    def __init__(
        self, name: str, target: Target, config: Config, space: Space, wishes: Wishes, contract: bool = False
    ) -> None:
        super().__init__(name, target, contract=contract)
        self._chosen, self.choices, self._wishes = dict(config), space, dict(wishes)  # `config` has constants too.

    @property
    def given(self) -> set[str]:
        return super().given | self._wishes.keys()

    @observes
    def choice(self, name: str, default: T, *others: T) -> T:
        if (seen := observer()) is not None:
            seen.key((default, *others))
        chosen = super().choice(name, default, *others)
        return granted(self.choices[name], self._wishes[name]) if name in self._wishes else chosen

    def declare(self, name: str, declaration: Declaration, storage: str = "buffer") -> Any:
        if isinstance(declaration, TensorInfo):
            return self.tensor(name, declaration, storage=storage)
        return declaration and self.scalar(name, declaration)

    def compile(self, program: Program) -> Kernel:
        """What has to be written again on every call is known by its structure, and is compiled once."""
        if (seen := observer()) is None or seen.doubt is None:
            return super().compile(program)
        key = structure(program), self.target, text(self.choices)
        return _rewritten.get(key) or _rewritten.put(key, super().compile(program))


class Definition:
    """It takes run-time arguments, and then keywords, which are constants and choices."""

    # Whether any mix of its choices is right, so that part of a stored configuration may serve without the rest.
    mixes_choices = False

    def __init__(self, name: str, positional: Sequence[inspect.Parameter], keywords: Collection[str] | None) -> None:
        """`keywords` is None if it takes any."""
        self.name, self.anonymous = name, False
        self._positional, self._keywords = inspect.Signature(positional), keywords

    def fingerprint(self) -> str:
        """Stands for its code in the keys of tuning results."""
        raise NotImplementedError

    def trace(
        self,
        target: Target,
        names: Sequence[str],
        declarations: Sequence[Declaration],
        config: Config,
        space: Space,
        wishes: Wishes,
    ) -> Kernel:
        """`config` has constants and the values of choices. `space` gets the choices met, even if tracing fails."""
        raise NotImplementedError

    def plainest(self, space: Space) -> Config:
        """The values of these choices that ask the least of a driver, if it knows them."""
        return {}

    def bind(self, args: Sequence[Any], keywords: Mapping[str, Any]) -> tuple[list[str], list[Any], dict[str, Any]]:
        """The names and values of the run-time arguments, and the remaining keywords."""
        declared = self._positional.parameters
        rest = {name: value for name, value in keywords.items() if name not in declared}
        try:
            bound = self._positional.bind(*args, **{name: keywords[name] for name in keywords if name in declared})
        except TypeError as error:
            raise ArgumentError(
                f"'{self.name}' takes {self._positional}, but got {len(args)} positional arguments: {error}"
            ) from None
        bound.apply_defaults()
        names = []
        for name, value in bound.arguments.items():
            starred = declared[name].kind is _Parameter.VAR_POSITIONAL
            names += [f"{name}{number}" for number in range(len(value))] if starred else [name]
        return names, list(bound.args), rest

    def convert(self, name: str, value: Any) -> Any:
        """An argument as kernels take it."""
        return normalise(value, name)

    def check_keywords(self, given: Config, space: Space) -> None:
        known = [*dict.fromkeys([*(self._keywords or ()), *space]), "work_group"]
        if self._keywords is not None and (unknown := [name for name in given if name not in known]):
            raise ArgumentError(
                f"'{self.name}' has no constant or choice named '{unknown[0]}'; it has {', '.join(known)}"
            )


def positional_only(names: Collection[str]) -> list[inspect.Parameter]:
    """A parameter of C may be a keyword of Python, which only a positional-only parameter can be named after."""
    return [_Parameter(name, _Parameter.POSITIONAL_ONLY) for name in names]


class FunctionDefinition(Definition):
    """A function that takes the writer first."""

    def __init__(
        self,
        function: Callable[..., Any],
        images: Collection[str] = (),
        identity: str | None = None,
        contract: bool = False,
    ) -> None:
        self.function, name = function, getattr(function, "__name__", "kernel")
        self._identity, self._contract = identity, contract
        self._images = (images,) if isinstance(images, str) else tuple(images)
        # The fingerprint from before a trace that changed what the function refers to.
        self._fingerprint: str | None = None
        self._changes_state = False
        parameters = list(inspect.signature(function).parameters.values())
        if not parameters or parameters[0].kind not in (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD):
            raise TraceError(f"'{name}' has no parameter for the writer; write def {name}(w, ...)")
        positional = [each for each in parameters[1:] if each.kind < _Parameter.KEYWORD_ONLY]
        if misplaced := [each.name for each in positional if isinstance(each.default, Choice)]:
            raise TraceError(f"choice '{misplaced[0]}' is a positional parameter; put a * before it")
        if unknown := set(self._images) - {each.name for each in positional}:
            raise ArgumentError(f"images={self._images} names {sorted(unknown)}, which '{name}' does not take")
        self._defaults = {each.name: each.default for each in parameters if each.kind is _Parameter.KEYWORD_ONLY}
        super().__init__(name, positional, None if parameters[-1].kind is _Parameter.VAR_KEYWORD else self._defaults)
        self.anonymous = is_anonymous(function)

    def __reduce__(self) -> Any:
        return type(self), (portable(self.function), self._images, self._identity, self._contract)

    def fingerprint(self) -> str:
        """Stands for the function, its helpers and the values that they name."""
        options = [self._images, "contract"] if self._contract else [self._images]
        if self._identity is not None:
            return digest([self._identity, *options])
        if self._fingerprint is None or not self._changes_state:
            self._fingerprint = digest(spell([self.function, *options]))
        return self._fingerprint

    def trace(
        self,
        target: Target,
        names: Sequence[str],
        declarations: Sequence[Declaration],
        config: Config,
        space: Space,
        wishes: Wishes,
    ) -> Kernel:
        write = functools.partial(self._write, target, names, declarations, config, space, wishes)
        with formulas.Sizing().applied() as first:
            w = write()
        if self._changes_state or probes.listener.get() is not None:  # A debugger follows one trace.
            return w.emit()
        with formulas.Sizing(heights=frozenset(first.copied - {1})).applied():
            kernel = (write() if first.copied else w).emit()
        if target.path == "cpu" and any(map(_is_crowded, kernel.entries)):
            with formulas.Sizing(in_groups=False).applied():
                return write().emit()
        return kernel

    def _write(
        self,
        target: Target,
        names: Sequence[str],
        declarations: Sequence[Declaration],
        config: Config,
        space: Space,
        wishes: Wishes,
    ) -> Writer:
        w, seen = Writer(self.name, target, config, space, wishes, self._contract), observer()
        assert seen is not None
        storages = ("image2d" if name in self._images else "buffer" for name in names)
        arguments = list(map(w.declare, names, declarations, storages))
        keywords = dict(config) if self._keywords is None else {}
        for name, default in self._defaults.items():
            if isinstance(default, Choice):
                keywords[name] = w.choice(name, *(seen.adopt(each, name) for each in default.values))
            elif (given := config.get(name, default)) is _Parameter.empty:
                raise ArgumentError(f"'{self.name}' needs the keyword argument '{name}'")
            else:
                keywords[name] = seen.adopt(given, name)
        returned = observed(self.function)(w, *arguments, **keywords)
        self._changes_state = seen.effect is not None
        if returned is not None:
            raise TraceError(f"'{self.name}' returns a value, and a kernel cannot; store it into an output argument")
        return w
