"""For `debug`: a few elements of each array that a fused function names, whether or not its kernels ever store it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any

from ckw.fusion.graph import GraphNode
from ckw.fusion.graph.steps import Check
from ckw.fusion.jit.recording import Recording
from ckw.fusion.jit.setting import Folding
from ckw.fusion.tracing.array import Traced, array
from ckw.fusion.tracing.trace import active
from ckw.runtime.tools.findings import Debug, Value
from ckw.runtime.tools.lines import Follower, SourceLine, is_users

_ELEMENTS = 8


class _Glimpser(Follower):
    def __init__(self, file: str | None, start: Sequence[int]) -> None:
        super().__init__()
        self._file, self._start = file, start
        self.found: list[tuple[Value, GraphNode]] = []
        self._latest: dict[str, tuple[object, SourceLine]] = {}

    def follows(self, frame: FrameType) -> bool:
        return active.get() is not None and (frame.f_code.co_filename == self._file or is_users(frame.f_code))

    def state(self, value: Any) -> object:
        return (id(value), value.storage.held) if type(value) is Traced else None

    def assigned(self, line: SourceLine, name: str, value: Traced) -> None:
        """Axes are matched from the last, as in broadcasting."""
        if 0 in value.sizes or value.storage.trace is not active.get() or value.storage.trace.flow.is_tentative:
            return
        state, where = self._latest.get(name, (None, line))
        if state == self.state(value) and where != line:  # A loop's body or a branch hands it back.
            return
        self._latest[name] = self.state(value), line
        wishes = (*[0] * value.ndim, *self._start)[len(self._start) :]
        at: list[Any] = [min(wish, int(size) - 1) for wish, size in zip(wishes, value.sizes, strict=True)]
        if at:
            at[-1] = slice(at[-1], min(at[-1] + _ELEMENTS, int(value.sizes[-1])))
        texts = tuple(f"{each.start}:{each.stop}" if isinstance(each, slice) else str(each) for each in at)
        self.found.append((Value(line, None, (name,), None, ("array", name), texts), array(value.node)[tuple(at)].node))


def with_arrays(found: Debug, function: Any, setting: Folding, record: Callable[[], Recording]) -> Debug:
    """`record` traces the function in that setting."""
    start: list[int] = next((indices[0].tolist() for indices in found.wrote.values()), [])
    glimpser = _Glimpser(getattr(getattr(function, "__code__", None), "co_filename", None), start)
    with glimpser.following():
        trace = record().seen.trace
    with setting.assumptions:
        checks = [each for each in trace.flow.root.steps if isinstance(each, Check)]
        nodes = [*(each.wrong for each in checks), *(node for _, node in glimpser.found)]
        has_loops = len(checks) < len(trace.flow.root.steps)  # They may write arguments, and so must run on copies.
        results = iter(setting.run(trace, nodes, has_loops) if nodes else ())
    errors = tuple(str(trace.flow.errors[each.number - 1]()) for each in checks if next(results))
    values = (replace(value, value=each[()]) for (value, _), each in zip(glimpser.found, results, strict=True))
    return replace(found, seen=(*values, *found.seen), traced=(*glimpser.visited, *found.traced), errors=errors)
