"""One way to cut a computation, ready to run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ckw.errors import RequirementError
from ckw.fusion.graph.steps import External
from ckw.fusion.jit.driving import uses, writing
from ckw.fusion.jit.driving.launcher import Launcher
from ckw.fusion.jit.driving.parts import Part, parts
from ckw.fusion.jit.driving.tree import Cut, driven
from ckw.fusion.jit.driving.variables import form_of
from ckw.fusion.numpy.hosted import journal
from ckw.fusion.numpy.hosted.kernels import KernelCall
from ckw.ir.arguments import TensorArgument, stored_type
from ckw.ir.sizes import Assumptions
from ckw.ir.statements import Buffer
from ckw.runtime.api import Constant, Context
from ckw.runtime.caches import Cache
from ckw.runtime.device.waiting import Waiter
from ckw.runtime.launch import advisories
from ckw.runtime.launch.session import Held, Session
from ckw.runtime.values.arguments import signature
from ckw.runtime.values.staging import Binding, bind


class Program:
    def __init__(self, made: Cut, pinned: Mapping[str, Any], launcher_for: Callable[[Part], Launcher]) -> None:
        self._cut, work, written = made, made.work, uses.written(made.tree)
        with Assumptions(made.examples):
            self._routine = writing.write(made, parts(made, pinned), launcher_for)
        self._written = [each in written for each in work.inputs]
        self._declared = [
            TensorArgument(name, form_of(work, node).info, Buffer(name, stored_type(node.dtype), "global"))
            for name, node in zip(work.names, work.inputs, strict=False)
        ]
        self._waiter = Waiter()
        self._bound: Cache[object, list[Binding]] = Cache(64)
        hosted = (x for x in driven(made.tree) if isinstance(x, External) and not isinstance(x.function, KernelCall))
        self._advisories = [advisories.about_host(each.name) for each in hosted]

    def _bindings(self, current: Context, values: Sequence[Any]) -> list[Binding]:
        key = signature(values[: len(self._declared)])
        if (found := self._bound.get(key)) is None:
            triples = enumerate(zip(self._declared, values, self._written, strict=False))
            found = self._bound.put(key, [bind(current, at, *x) for at, x in triples if type(x[1]) is not Constant])
        return found

    def _with_journal(self, session: Session, held: Sequence[Any], values: Sequence[Any]) -> list[Held]:
        with journal.kept() as kept:
            kept.rewind()
            return self._routine(session, held, values)

    def run(self, current: Context, values: Sequence[Any], rehearsing: bool = False) -> list[Any]:
        """A rehearsal leaves the values as they are, and has no results."""
        work = self._cut.work
        session = Session(current, work.name, work.on_device, self._waiter)
        session.advisories += self._advisories
        try:
            held = session.admit(self._bindings(current, values), values, self._cut.may_fail or rehearsing)
            results = (self._with_journal if self._advisories else self._routine)(session, held, values)
            if not rehearsing:
                return session.finish(results)
        except BaseException as error:
            session.abandon()
            if isinstance(error, RequirementError):
                error.is_final = True
            raise
        session.abandon()
        return []
