"""Records a trace's steps, and knows what each array holds at the point that the trace has reached."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from ckw.errors import Error, TraceError
from ckw.fusion import graph
from ckw.fusion.graph import DType, GraphNode, Input, MicroOp, Shape, evaluate, indices, shapes
from ckw.fusion.graph.indices import Data, Index, as_index
from ckw.fusion.graph.steps import Assign, Branch, Check, External, Let, Repeat, Scope
from ckw.fusion.mistakes import BadValueError, UnsupportedError, unsupported, users_line
from ckw.fusion.tracing.draft.regions import Draft, Mark, Memory, Region
from ckw.ir import sizes
from ckw.ir.local_sizes import NO_LEAST, LocalSizes, split
from ckw.ir.sizes import Size, Symbol, Symbolic, prefer

# What heuristics take a length to be that only the data can tell, if nothing bounds it.
_USUAL = 64


def ended(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"{what} was made inside a loop or a traced branch, and cannot be followed out of it in this way; "
        "keep it in a local variable, a tuple, a list or a dict",
        users_line(),
    )


class Flow:
    def __init__(self) -> None:
        self.root = self.region = Region()
        self.local = sizes.current().local = LocalSizes(self)
        self.variables: dict[GraphNode, GraphNode] = {}  # By version. An input is its own first version.
        self.same: dict[GraphNode, GraphNode] = {}  # The versions that loops turned out not to need.
        self.errors: list[Callable[[], BaseException]] = []  # By the number of their `Check`, from 1.
        self.catching: list[tuple[bool, bool]] = []  # Whether each `try` round here has a `finally`, and handlers.
        self.fatal: Exception | None = None  # One that the function may not catch.
        self.lost: dict[int, Any] = {}  # By its cell's id, what each variable has in place of a value.
        self.scopes: dict[Symbol, Region] = {}
        self.operations = 0  # A measure of the work that has been traced.
        self.origins: dict[GraphNode | Symbol, object] = {}  # The loop that each of these comes out of.
        self.wanted: set[object] = set()  # The loops whose results Python has asked for.
        self.unstored: set[GraphNode] = set()  # Values that are far larger than what they are unpacked from.
        self.promotions: list[Callable[[], Any]] = []  # What undoes each.
        self._counts: dict[Symbol, GraphNode] = {}
        self.prologue: list[Draft] = []  # Steps that come first, and are never taken back.
        self._slots = itertools.count(-1, -1)
        self._undo: list[Callable[[], Any]] = []

    @property
    def is_tentative(self) -> bool:
        """Whether what runs now may, in a call, run any number of times."""
        return self.region is not self.root

    def add(self, *steps: Draft) -> None:
        self.region.steps += steps

    def variable(self, dtype: DType, shape: Shape) -> GraphNode:
        return graph.make(MicroOp.INPUT, dtype, shape, arg=Input(next(self._slots), shapes.c_strides(shape)))

    def version(self, variable: GraphNode) -> GraphNode:
        made = graph.make(
            MicroOp.INPUT, variable.dtype, variable.shape, arg=Input(next(self._slots), variable.arg.strides)
        )
        self.variables[made] = variable
        return made

    def store(self, steps: list[Draft], variable: GraphNode, values: GraphNode, at: Any = None) -> GraphNode:
        """Adds an `Assign`, and returns the version that it makes."""
        steps += [Assign(variable, values, at), Mark(made := self.version(variable))]
        return made

    # Sizes and checks

    def symbol(self, stem: str, least: int, most: Size | None, example: int, scope: Region | None = None) -> Symbol:
        self.local.declare(made := Symbol(f"{stem}#{len(self.local.most)}", least), most, example)
        self.scopes[made] = scope or self.region
        return made

    def in_scope(self, *values: Size) -> bool:
        return all(self.scopes[each].actual.is_open for each in self.local.among(*values))

    def size(self, node: GraphNode, least: int = 0, most: Size | None = None) -> Size:
        """An integer that the device computes, and that lies between these, as a size."""
        if node.op is MicroOp.CONST:
            return int(node.arg)
        usual = _USUAL if most is None else (sizes.example(most) + 1) // 2
        return self.let(as_index(Data(graph.cast(node, graph.INT64))), least, most, max(usual, least))

    def data(self, size: Size) -> GraphNode | None:
        """Its int64 node, if it is just what `size` made of one."""
        known = (key for region in self.region.outwards() for key, made in region.named.items() if made == size)
        value = next((key[0] for key in known if isinstance(key, tuple)), None)
        return value.data[0] if value and value.data and value == as_index(Data(value.data[0])) else None

    def count(self, node: GraphNode, most: Size) -> Size:
        """The same for a count that is often wanted only as a number, and then needs no `Let`."""
        if (symbol := sizes.as_symbol(made := self.size(node, 0, self.local.ceiling(most)))) is not None:
            self._counts[symbol] = node
        return made

    def value(self, size: Size) -> Index:
        """A size as the device computes it, in terms of the counts themselves."""
        for symbol in (each for each in sizes.symbols([size]) if each in self._counts):
            factor, rest = split(size, symbol)
            if not sizes.is_local(factor) and symbol not in sizes.symbols([rest]):
                return as_index(Data(self._counts[symbol])) * factor + self.value(rest)
        return as_index(size)

    def let(self, value: Index, least: int = NO_LEAST, most: Size | None = None, example: int | None = None) -> Size:
        if not value.terms:
            return value.constant
        for region in self.region.outwards():
            if (known := region.named.get((value, least, most))) is not None:
                return known  # type: ignore[no-any-return]
        if example is None:
            example = int(evaluate.at_examples(value))
        symbol = self.symbol("n", least, most, example)
        self.add(Let(symbol, value, most))
        behind = [*graph.postorder(value.data), *self.local.among(*value.sizes())]
        if origins := [self.origins[each] for each in behind if each in self.origins]:
            self.origins[symbol] = origins[-1]
        made = self.region.named[value, least, most] = sizes.symbolic(symbol)
        return made

    def larger(self, a: Size, b: Size) -> Size:
        if (first := prefer(a - b)) or prefer(b - a):
            return a if first else b
        least = max(x if isinstance(x, int) else 0 if prefer(x) else NO_LEAST for x in (a, b))
        most = next((x for x in (self.local.ceiling(a), self.local.ceiling(b)) if self._exceeds(x, a, b)), None)
        made = self.let(indices.maximum(as_index(a), b), least, most)
        self.local.lasting += [made - a, made - b]
        return made

    def _exceeds(self, bound: Size | None, *values: Size) -> bool:
        with self.local.apart():
            return bound is not None and all(prefer(bound - each) for each in values)

    def smaller(self, a: Size, b: Size) -> Size:
        if (first := prefer(b - a)) or prefer(a - b):
            return a if first else b
        with self.local.apart():
            least = 0 if prefer(a) and prefer(b) else NO_LEAST
        made = self.let(indices.minimum(as_index(a), b), least, a if sizes.is_local(b) else b)
        self.local.lasting += [a - made, b - made]
        return made

    def check(self, wrong: GraphNode, error: Callable[[], BaseException]) -> None:
        """The call raises that error if it comes here and `wrong`, one bool, is true."""
        if (wrong.op is MicroOp.CONST and not wrong.arg) or any(wrong in x.named for x in self.region.outwards()):
            return
        if self.is_tentative and any(has_handlers for _, has_handlers in self.catching):
            unsupported("catching an error that only the data can cause", "test for it with `if`")
        self.errors.append(error)
        self.region.named |= {wrong: None} if wrong.args or wrong.indices else {}
        self.add(Check(wrong, len(self.errors)))

    def require(self, facts: Sequence[Size], kind: type[TraceError], message: str) -> None:
        """That each is at least 0."""
        if open_ := [self.value(each) for each in facts if not prefer(each)]:
            self.check(graph.negate(graph.test((), open_)), functools.partial(kind, message, users_line()))

    def insist(self, gap: Symbolic) -> None:
        facts, latest = sorted([gap, -gap], key=repr), max(self.local.among(gap), key=[*self.local.most].index)
        self.require(facts, BadValueError, "the lengths of two arrays, which change within the call, differ")
        # They hold wherever that symbol is used, if no path from its `Let` avoids the check.
        since = itertools.takewhile(lambda x: not isinstance(x, Branch | Scope | Repeat), reversed(self.region.steps))
        if any(isinstance(each, Let) and each.symbol == latest for each in since):
            self.local.lasting += facts

    def external(
        self,
        function: Callable[..., Any],
        operands: Sequence[GraphNode],
        results: Sequence[tuple[DType, Shape]],
        names: Sequence[Symbol] = (),
        has_effects: bool = False,
    ) -> list[GraphNode]:
        """Adds an `External`, and returns its results. The symbols that it `names` come from `symbol`."""
        variables = [self.variable(*each) for each in results]
        made = [self.version(each) for each in variables]
        self.add(External(function, tuple(operands), tuple(variables), tuple(names), has_effects), *map(Mark, made))
        return made

    # What arrays hold

    def read(self, storage: Memory) -> GraphNode:
        if isinstance(found := self._held(storage, self.region), Error):
            raise found
        return found

    def _held(self, storage: Memory, region: Region) -> GraphNode | TraceError:
        if not (own := storage.region.actual).is_open and not storage.is_fixed:
            return ended("this array")
        if region is own or region.parent is None or storage.is_fixed:
            return storage.held
        if storage in region.contents:
            return region.contents[storage]
        before = self._held(storage, region.parent.actual)
        if region.repeating is None or isinstance(before, Error):
            return before
        strides = storage.home.arg.strides if storage.home else shapes.c_strides(before.shape)
        made = graph.make(MicroOp.INPUT, before.dtype, before.shape, arg=Input(next(self._slots), strides))
        region.repeating.entries[storage], region.contents[storage] = (made, before), made
        return made

    def put(self, storage: Memory, contents: GraphNode | TraceError) -> None:
        if storage.region.actual is self.region:
            storage.held = contents
        else:
            self.region.contents[storage], self.region.written[storage] = contents, None

    def writes_in_place(self, storage: Memory) -> bool:
        """If not, a write only makes a new graph for the whole array."""
        return storage.is_in_memory or storage.region.actual is not self.region

    def write(self, storage: Memory, values: GraphNode, at: tuple[Index, ...] | None) -> None:
        self.read(storage)
        self.operations += 1 if at is None else 16
        self.put(storage, self.store(self.region.steps, self._home(storage), values, at))

    def _home(self, storage: Memory) -> GraphNode:
        """Its variable. It is filled where the array was made, before whatever is open now."""
        if not storage.is_in_memory:
            steps, whole = storage.region.actual.steps, storage.held
            assert isinstance(whole, GraphNode)
            before = {name: getattr(storage, name) for name in ("home", "held", "is_in_memory", "written")}
            self._undo.append(functools.partial(vars(storage).update, before))
            if storage.home is None:
                storage.home = self.variable(whole.dtype, whole.shape)
                storage.held = self.store(steps, storage.home, whole)
            else:
                for part, _, at in storage.changes(whole):
                    storage.held = self.store(steps, storage.home, part, at)
            storage.is_in_memory, storage.written = True, {}
        assert storage.home is not None
        return storage.home

    def steady(self, node: GraphNode) -> tuple[GraphNode, Callable[[], None]]:
        """As it would be if the open loops left the arrays alone that they have so far, and a way to count on that."""
        if not self.same and not self.is_tentative:
            return node, lambda: None
        before, used = dict(self.same), []
        for region in self.region.outwards():
            for storage, (made, entry) in region.repeating.entries.items() if region.repeating else ():
                if region.repeating and storage not in region.repeating.changing:
                    before[made] = entry
                    used.append((made, storage, region.repeating))
        met: dict[GraphNode, GraphNode] = {}
        [node] = resolved([node], before, met) if before else [node]

        def rely() -> None:
            for made, storage, repeating in used:
                if made in met:
                    repeating.assumed.add(storage)

        return node, rely

    def want(self, node: GraphNode) -> None:
        """Notes that Python has asked in vain for its values."""
        behind = [*graph.postorder([node]), *evaluate.symbols_in(node)] if self.origins else []
        self.wanted = {self.origins[each] for each in behind if each in self.origins}

    def promoted(self, birth: Region, undo: Callable[[], Any]) -> None:
        """A NumPy array or a list, which was made there, has got a stand-in."""
        for region in itertools.takewhile(lambda each: each is not birth.actual, self.region.outwards()):
            if region.repeating:
                region.repeating.is_stale = True
        self.promotions.append(undo)

    def demote(self, count: int) -> None:
        """Undoes all but so many promotions."""
        while len(self.promotions) > count:
            self.promotions.pop()()

    # Regions

    def open(self, region: Region) -> Region:
        if len(self.region.outwards()) > _MAX_DEPTH:
            unsupported(f"nesting loops and traced branches more than {_MAX_DEPTH} deep", "write recursion as a loop")
        region.parent, region.first_slot, self.region = self.region, next(self._slots), region
        return region

    def shut(self, region: Region) -> None:
        """Goes back to its parent, out of any others that an error has left open."""
        assert region.parent is not None
        for each in self.region.outwards():
            each.is_open = False
            if each is region:
                break
        self.region = region.parent.actual

    @contextlib.contextmanager
    def reopened(self, region: Region) -> Iterator[None]:
        before, self.region, region.is_open = self.region, region, True
        try:
            yield
        finally:
            self.region, region.is_open = before, False

    def diverted(self, steps: list[Draft]) -> contextlib.AbstractContextManager[None]:
        """What is recorded meanwhile goes there."""
        return self.reopened(Region(self.region, steps=steps))

    def draft(self) -> list[Draft]:
        """The steps so far, outside any loop or branch."""
        return [*self.prologue, *self.root.steps]

    def note_written(self, region: Region) -> None:
        """For one that has been left by a jump. Where that goes, its writes count."""
        for storage in (each for each in region.written if each.region.actual is not self.region):
            self.region.written[storage] = None
            if isinstance(lost := region.contents.get(storage), Error):
                self.put(storage, lost)

    def after(self, *regions: Region) -> list[Mark]:
        """Takes over what these have done to the arrays from here and further out, if any of them may have run."""
        marks = []
        for storage in dict.fromkeys(each for region in regions for each in region.written):
            lost = [x for region in regions if isinstance(x := region.contents.get(storage), Error)]
            if lost:
                self.put(storage, lost[0])
            elif storage.is_in_memory and storage.home and not isinstance(self._held(storage, self.region), Error):
                marks.append(Mark(self.version(storage.home)))
                self.put(storage, marks[-1].version)
        return marks

    def inline(self, region: Region) -> None:
        """Makes a region that is shut part of its parent, where it surely runs next."""
        region.is_inlined = True
        self.add(*region.steps)
        self.region.named |= region.named
        self.note_written(region)
        for storage, contents in region.contents.items():
            self.put(storage, contents)

    def on_taking_back(self, undo: Callable[[], Any]) -> None:
        self._undo.append(undo)

    def checkpoint(self) -> Callable[[], None]:
        """Gives a function that takes back all that has been recorded since."""
        start, lengths = len(self._undo), [(each, len(each.steps), len(each.named)) for each in self.region.outwards()]

        operations = self.operations

        def take_back() -> None:
            self.operations = operations
            while len(self._undo) > start:
                self._undo.pop()()
            for region, steps, named in lengths:
                del region.steps[steps:]
                region.named = dict(itertools.islice(region.named.items(), named))

        return take_back


_MAX_DEPTH = 48


def resolved(
    roots: Sequence[GraphNode], meanings: dict[GraphNode, GraphNode], new: dict[GraphNode, GraphNode]
) -> list[GraphNode]:
    """With other graphs, which may have such leaves too, in place of some leaves. `new` remembers each node's."""
    for node in graph.postorder(roots, new, lambda node: (meanings[node],) if node in meanings else node.args):
        new[node] = new[meanings[node]] if node in meanings else graph.rebuild(node, new)
    return [new[each] for each in roots]
