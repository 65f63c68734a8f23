"""Takes the checks out of independent loops. An iteration that fails one sets a flag, which is read afterwards."""

from __future__ import annotations

import functools

from ckw.fusion import graph
from ckw.fusion.graph import BOOL, GraphNode, steps
from ckw.fusion.graph.indices import as_index, within
from ckw.fusion.graph.steps import Assign, Block, Branch, Check, Leave, Repeat, Scope, Step
from ckw.fusion.reordering.site import Site, Supply, attempt, with_inner


def _is_marked(step: Step) -> bool:
    return isinstance(step, Repeat) and step.private is not None


def _numbers(block: Block) -> list[int]:
    return [*dict.fromkeys(each.number for each in steps.walk(block) if isinstance(each, Check))]


def _is_harmless(block: Block, site: Site) -> bool:
    """Whether it may run after a check has failed here: it ends, and writes only inside its arrays."""

    def is_inside(step: Assign) -> bool:
        if step.at is None:
            return True
        return not any(each.data for each in step.at) and all(map(site.proves, within(step.at, step.target.shape)))

    return all(isinstance(x, Check | Branch) or (isinstance(x, Assign) and is_inside(x)) for x in steps.walk(block))


class _Flags:
    def __init__(self, loop: Repeat, supply: Supply) -> None:
        self._supply, self.numbers = supply, _numbers(loop.body)
        # It has a spare element, so that it is never kept in a register, which workers could not share.
        self.variable = supply.variable(BOOL, (len(self.numbers) + 1,))

    def flag(self, number: int) -> GraphNode:
        return graph.reindex(self.variable, (), [as_index(self.numbers.index(number))])

    def _set(self, number: int) -> Assign:
        return Assign(self.variable, graph.const(True, BOOL), (as_index(self.numbers.index(number)),))

    def loop(self, loop: Step, site: Site) -> Step:
        label = self._supply.label()
        with site.inside(loop) as inner:
            body = self._block(steps.blocks(loop)[0], inner, label, True)
        return steps.with_blocks(loop, [(Scope(label, body),) if Leave(label) in steps.walk(body) else body])

    def _block(self, block: Block, site: Site, label: int, is_last: bool) -> Block:
        """An iteration goes on after a failure if that is harmless, so that a check can share a pass over memory."""
        made: list[Step] = []
        late: list[Step] = []
        for at, (step, here) in enumerate(site.along(block)):
            if not _numbers((step,)):
                made.append(step)
                continue
            goes_on = is_last and bool(attempt(_is_harmless, block[at + 1 :], here))
            if isinstance(step, Check) and goes_on:
                made.append(Assign(wrong := self._supply.variable(BOOL, ()), step.wrong))
                late.append(Branch(wrong, (self._set(step.number),)))
            elif isinstance(step, Check):
                made.append(Branch(step.wrong, (self._set(step.number), Leave(label))))
            elif _is_marked(step):
                made.append(self.loop(step, here))
                made += () if goes_on else [Branch(graph.reduce("max", self.variable, [0]), (Leave(label),))]
            else:
                inner = goes_on and not isinstance(step, Repeat)
                made.append(with_inner(step, here, functools.partial(self._block, label=label, is_last=inner)))
        return (*made, *late)


def checked_afterwards(block: Block, site: Site) -> Block:
    made: list[Step] = []
    for step, here in site.along(block):
        if isinstance(step, Repeat) and _is_marked(step) and _numbers(step.body):
            flags = _Flags(step, site.supply)
            made += Assign(flags.variable, graph.const(False, BOOL, flags.variable.shape)), flags.loop(step, here)
            made += (Check(flags.flag(number), number) for number in flags.numbers)
        else:
            made.append(with_inner(step, here, checked_afterwards))
    return tuple(made)
