"""Writes a tree as one Python function, which leaves the results in memory that a session holds."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ckw.fusion.graph import GraphNode, MicroOp, steps
from ckw.fusion.graph.steps import Assign, Branch, Check, External, FailedError, Leave, Let, Repeat, Scope
from ckw.fusion.jit.driving import uses
from ckw.fusion.jit.driving.launcher import Launcher
from ckw.fusion.jit.driving.numbers import Host, Speller
from ckw.fusion.jit.driving.parts import Part, Parts
from ckw.fusion.jit.driving.tree import Cut, Run, Swap, Tree, driven
from ckw.fusion.numpy.hosted.functions import LibraryCall
from ckw.fusion.numpy.hosted.kernels import KernelCall
from ckw.ir import sizes
from ckw.runtime.launch.session import Held, Session
from ckw.runtime.script import Script, listed
from ckw.runtime.values.arguments import View

# From a session, the computation's values as it has admitted them, and those as they were given, to the results.
Routine = Callable[[Session, Sequence[Any], Sequence[Any]], list[Held]]


def write(cut: Cut, parts: Parts, launcher_for: Callable[[Part], Launcher]) -> Routine:
    return _Writer(cut, parts, launcher_for).function()


def _verify(session: Session, status: Held) -> None:
    if code := int(session.read(status)[0]):
        raise FailedError(code - 1)


def _put_back(session: Session, homes: Sequence[Held], now: Sequence[Held], results: Sequence[Held]) -> list[Held]:
    """After swaps, the inputs' values go back to their own memory, and the results leave it."""

    def elsewhere(held: Held) -> Held:
        if held not in homes:
            return held
        session.copy(held, copy := session.new(held.dtype, held.view))
        return copy

    moved = [(elsewhere(held), home) for held, home in zip(now, homes, strict=True) if held is not home]
    results = [*map(elsewhere, results)]
    for held, home in moved:
        session.copy(held, home)
    return results


class _Writer:
    def __init__(self, cut: Cut, parts: Parts, launcher_for: Callable[[Part], Launcher]) -> None:
        self._cut, self._work, self._launcher_for = cut, cut.work, launcher_for
        self._script, self._host = Script(), Host(cut.work)
        self._held = {node: f"a{at}" for at, node in enumerate(cut.work.inputs)}
        self._scalars = [f"n{at}" for at in range(len(cut.work.scalars))]
        self._parts = parts
        self._memos: list[str] = []
        self._loop: Repeat | None = None  # The innermost.

    def function(self) -> Routine:
        script, cut, work = self._script, self._cut, self._work
        script.symbols = {x: f"s{at}" for at, x in enumerate(dict.fromkeys([*work.symbols, *uses.named(cut.tree)]))}
        given = [*self._held.values(), *self._scalars, *map(script.symbols.__getitem__, work.symbols)]
        script.lines += [f"[{', '.join(given)}] = values", "leaving = 0"]
        self._allocate()
        start = len(script.lines)
        self._block(cut.tree)
        self._script.lines += self._verifying()
        script.lines[start:start] = [f"{each} = {{}}" for each in self._memos]
        self._fit(cut.results)
        results = listed(map(self._held.__getitem__, cut.results))
        swapped = {node for each in driven(cut.tree) if isinstance(each, Swap) for node, _ in each.pairs}
        if moved := [at for at, each in enumerate(work.inputs) if each in swapped]:
            homes, now = listed(f"values[{at}]" for at in moved), listed(f"a{at}" for at in moved)
            results = script.call(_put_back, "session", homes, now, results)
        script.lines.append(f"return {results}")
        return script.function("session", "values", "given")

    def _is_local(self, variable: GraphNode) -> bool:
        return not {*sizes.symbols(variable.shape)} <= {*self._work.symbols}

    def _allocate(self) -> None:
        script, cut = self._script, self._cut
        outside = tuple(steps.with_blocks(each, [(), ()]) for each in driven(cut.tree))
        taken = [node for _, nodes in self._parts.values() for node in nodes]
        for node in dict.fromkeys([*taken, *uses.variables(outside), *cut.results]):
            if node in self._held:
                continue
            shape, strides = node.shape, node.arg.strides
            if self._is_local(node) or node in cut.scalars:
                self._held[node] = script.let("None" if shape else script.name(node.dtype.type(0)))
                continue
            view = script.name(View(shape, strides))  # type: ignore[arg-type]
            if sizes.symbols(shape):
                view = script.call(View, listed(map(script.size, shape)), listed(map(script.size, strides)))
            self._held[node] = script.let(f"session.new({script.name(node.dtype)}, {view})")
        if cut.status is not None:
            script.lines.append(f"session.write({self._held[cut.status]}, 0)")

    def _fit(self, variables: Sequence[GraphNode]) -> None:
        """Gives them the shapes that they have now."""
        script = self._script
        for node in filter(self._is_local, variables):
            held, shape = self._held[node], listed(map(script.size, node.shape))
            script.lines.append(f"{held} = session.fit({held}, {script.name(node.dtype)}, {shape})")

    def _under(self, heading: str, tree: Tree, *last: str) -> None:
        self._script.lines.append(heading)
        start = len(self._script.lines)
        self._block(tree)
        self._script.lines += last
        self._script.indent(start)

    def _block(self, tree: Tree) -> None:
        may_be_leaving = False
        for step in tree:
            if may_be_leaving:
                self._under("if not leaving:", (step,))
            else:
                self._step(step)
            may_be_leaving |= bool(uses.exits((step,)))

    def _step(self, step: Any) -> None:
        script, lines = self._script, self._script.lines
        match step:
            case Run():
                self._run(step)
            case Swap(pairs):
                lines.append(" = ".join(listed(self._held[pair[side]] for pair in pairs) for side in (0, 1)))
            case Assign(target, values):
                lines.append(f"{self._held[target]} = {self._speller().value(values)}")
            case Let(symbol, value):
                lines.append(f"{script.symbols[symbol]} = {self._speller().index(value)}")
            case Check(wrong, number):
                failure = f"raise {script.call(FailedError, script.name(number))}"
                self._under(f"if {self._speller().value(wrong)}:", (), *self._verifying(), failure)
            case Branch(condition, then, otherwise):
                self._under(f"if {self._speller().value(condition)}:", then)
                if otherwise:
                    self._under("else:", otherwise)
            case Scope(label, body):
                self._block(body)
                lines.append(f"if leaving == {script.name((label,))}: leaving = 0")
            case Leave(label):
                lines.append(f"leaving = {script.name((label,))}")
            case Repeat(counter, count, body):
                outer, self._loop = self._loop, step
                rounds = "2**63 - 1" if count is None else script.size(count)
                ending = ["if leaving: break"] if uses.exits(body) else []
                self._under(f"for {script.symbols[counter]} in range({rounds}):", body, *ending)
                self._loop = outer
            case External(KernelCall() as kernel, operands):
                self._kernel(kernel, operands)
            case External():
                self._external(step)

    def _verifying(self) -> list[str]:
        """The lines that end the call if a `Check` has failed on the device. They come before every read-back."""
        status = self._cut.status
        return [] if status is None else [self._script.call(_verify, "session", self._held[status])]

    def _speller(self) -> Speller:
        def leaf(node: GraphNode) -> str:
            if node.op is MicroOp.SCALAR:
                return self._scalars[int(node.arg)]
            if node.shape:
                return f"given[{self._work.inputs.index(node)}]"
            if node in self._cut.scalars:
                return self._held[node]
            self._script.lines += self._verifying()
            return f"session.read({self._held[node]})[()]"

        return Speller(self._script, self._host, leaf)

    def _run(self, run: Run) -> None:
        script, (part, taken) = self._script, self._parts[run]
        work, launcher, arrays = part.work, self._launcher_for(part), [self._held[each] for each in taken]
        self._fit(taken)
        values = listed([*arrays, *self._scalars, *map(script.symbols.__getitem__, work.symbols)])
        if self._loop is None or not {*uses.named((self._loop,))}.isdisjoint(work.symbols):
            return script.lines.append(script.call(launcher.launch, "session", values))
        # The same launches serve every round, or after a swap every other one.
        self._memos.append(known := f"known{len(self._memos)}")
        changing = [self._held[each] for each in taken if not each.arg.constant]
        key = script.let(listed([*changing, *(script.symbols[x] for x in work.symbols if x not in self._work.symbols)]))
        found = script.let(f"{known}.get({key})")
        script.lines.append(f"if {found} is not None: session.launch({found})")
        return script.lines.append(f"else: {script.call(launcher.launch_and_remember, 'session', values, known, key)}")

    def _operand(self, node: GraphNode) -> str:
        """As a NumPy array."""
        if node.op is not MicroOp.INPUT:
            return self._script.call(np.asarray, self._speller().value(node), self._script.name(node.dtype))
        self._fit([node])
        return f"session.read({self._held[node]})"

    def _kernel(self, kernel: KernelCall, operands: Sequence[GraphNode]) -> None:
        script, arrays = self._script, [each for at, each in enumerate(operands) if at not in kernel.numbers]
        script.lines += self._verifying()
        self._fit(held := [each for each in arrays if each.op is MicroOp.INPUT])
        given = [
            f"session.lend({self._held[x]})" if at not in kernel.numbers and x in held else self._operand(x)
            for at, x in enumerate(operands)
        ]
        script.lines += [script.call(kernel.in_place, listed(given)), "session.note_other_work()"]

    def _external(self, step: External) -> None:
        script = self._script
        self._script.lines += self._verifying()
        operands = [*map(self._operand, step.operands)]
        if isinstance(step.function, LibraryCall) and step.function.takes_out:
            self._fit(step.results)
            call = script.call(functools.partial, script.name(step.function.into), *operands)
            return script.lines.append(f"session.fill({self._held[step.results[0]]}, {call})")
        returned = script.let(script.call(step.function, *operands))
        for symbol in step.names:
            at, axis = next(
                (at, x.shape.index(size))
                for at, x in enumerate(step.results)
                if (size := sizes.symbolic(symbol)) in x.shape
            )
            script.lines.append(f"{script.symbols[symbol]} = {returned}[{at}].shape[{axis}]")
        self._fit(step.results)
        script.lines += [f"session.write({self._held[each]}, {returned}[{at}])" for at, each in enumerate(step.results)]
        return None
