"""Runs the function behind a `@ckw.kernel` on a writer."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

from ckw.cl.kernel import Kernel
from ckw.cl.target import Target
from ckw.errors import ArgumentError, TraceError
from ckw.ir.arguments import TensorInfo
from ckw.runtime.guards.watch import Watch
from ckw.runtime.tuning.choices import Choice, Config, Space, Wishes, granted
from ckw.runtime.tuning.identity import digest, spell
from ckw.writer.writer import KernelWriter

T = TypeVar("T")
# A tensor's description, the type of a scalar, or None for an argument that is None.
Declaration = TensorInfo | type | None

_Parameter = inspect.Parameter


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

    def choice(self, name: str, default: T, *others: T) -> T:
        chosen = super().choice(name, default, *others)
        return granted(self.choices[name], self._wishes[name]) if name in self._wishes else chosen


class Definition:
    """A kernel function: the writer, then run-time arguments, then keyword-only constants and choices."""

    def __init__(
        self,
        function: Callable[..., Any],
        images: Collection[str] = (),
        identity: str | None = None,
        contract: bool = False,
    ) -> None:
        self.function, self.name = function, getattr(function, "__name__", "kernel")
        self._identity, self._contract = identity, contract
        self._fingerprint: tuple[str, Watch] | None = None
        self._images = (images,) if isinstance(images, str) else tuple(images)
        parameters = list(inspect.signature(function).parameters.values())
        if not parameters or parameters[0].kind not in (_Parameter.POSITIONAL_ONLY, _Parameter.POSITIONAL_OR_KEYWORD):
            raise TraceError(f"'{self.name}' has no parameter for the writer; write def {self.name}(w, ...)")
        positional = [each for each in parameters[1:] if each.kind < _Parameter.KEYWORD_ONLY]
        if misplaced := [each.name for each in positional if isinstance(each.default, Choice)]:
            raise TraceError(f"choice '{misplaced[0]}' is a positional parameter; put a * before it")
        if unknown := set(self._images) - {each.name for each in positional}:
            raise ArgumentError(f"images={self._images} names {sorted(unknown)}, which '{self.name}' does not take")
        self._positional = inspect.Signature(positional)
        self.argument_names = frozenset(self._positional.parameters)
        self._keywords = {each.name: each.default for each in parameters if each.kind is _Parameter.KEYWORD_ONLY}
        self._takes_any_keyword = parameters[-1].kind is _Parameter.VAR_KEYWORD

    def fingerprint(self) -> str:
        """Stands for the function, its helpers and the values that they name."""
        options = [self._images, "contract"] if self._contract else [self._images]
        if self._identity is not None:
            return digest([self._identity, *options])
        if self._fingerprint is None or self._fingerprint[1].changed():
            self._fingerprint = digest(spell([self.function, *options])), Watch([self.function])
        return self._fingerprint[0]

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
        w = Writer(self.name, target, config, space, wishes, self._contract)
        arguments = [
            w.tensor(name, each, storage="image2d" if name in self._images else "buffer")
            if isinstance(each, TensorInfo)
            else each and w.scalar(name, each)
            for name, each in zip(names, declarations, strict=True)
        ]
        keywords = dict(config) if self._takes_any_keyword else {}
        for name, default in self._keywords.items():
            keywords[name] = (
                w.choice(name, *default.values) if isinstance(default, Choice) else config.get(name, default)
            )
            if keywords[name] is _Parameter.empty:
                raise ArgumentError(f"'{self.name}' needs the keyword argument '{name}'")
        if self.function(w, *arguments, **keywords) is not None:
            raise TraceError(f"'{self.name}' returns a value, and a kernel cannot; store it into an output argument")
        return w.emit()

    def check_keywords(self, given: Config, space: Space) -> None:
        known = [*dict.fromkeys([*self._keywords, *space]), "work_group"]
        if not self._takes_any_keyword and (unknown := [name for name in given if name not in known]):
            raise ArgumentError(
                f"'{self.name}' has no constant or choice named '{unknown[0]}'; it has {', '.join(known)}"
            )
