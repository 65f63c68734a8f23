"""Decides which large values get an array, where each is filled, and which loads can wait until they are used.

A formula is evaluated inside the loop that uses it, unless that would repeat work that is dear. A load is copied to an
array where it stands, unless its memory is still the same at each use, and is as quick to read as a copy would be.
"""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ckw.ir import formulas, poly
from ckw.ir.formulas import ByRow, Extent, Joined, Product, Reduction, TileAccess, TileArray, coordinates, own_extent
from ckw.ir.node import ALONG, ARRAYED, DOWN, FREE, Node, postorder
from ckw.ir.ops import ARRAYS, Op
from ckw.ir.statements import Atomic, Block, Load, Statement, Store, advice, operands, walk, writes
from ckw.ir.types import BOOL, INDEX
from ckw.writer.large.sites import Pairs, Site, Sites, earliest

# Up to this cost, a value is quicker to compute again than to store and load.
_CHEAP = 5
_DEAR = (Op.CALL, Op.DIV, Op.FLOORDIV, Op.MOD)
_LEAST_TURNED = 4
# Nodes in a formula that is repeated for each vector of a product's block.
_LONGEST_FINISH = 12


class Use(NamedTuple):
    """The loop, of this `extent`, in which a formula is evaluated. `owner` is what that loop is for."""

    owner: Statement | Node | None
    site: Site
    extent: Extent = (1, 1)
    factor: int | None = None  # Which of a product's it is.


@dataclass
class Plan:
    """`before` has the nodes to compute ahead of each statement, in order: arrays, `stored` formulas and elements."""

    before: dict[Statement, list[Node]] = field(default_factory=lambda: defaultdict(list))
    stored: dict[Node, Extent] = field(default_factory=dict)
    turned: set[Node] = field(default_factory=set)  # Those of them that are transposes.
    loads: dict[Node, Load | Atomic] = field(default_factory=dict)  # By their symbols.
    copied: set[Node] = field(default_factory=set)
    in_place: set[tuple[Node, object]] = field(default_factory=set)  # Elements that this owner reads from their memory.
    finishing: dict[Statement, Node] = field(default_factory=dict)  # Stores that are the last step of a product.
    names: dict[Node, str] = field(default_factory=dict)


def whole_access(statement: Statement) -> TileAccess | None:
    access = getattr(statement, "access", None)
    return access if isinstance(access, TileAccess) else None


def _involved(nodes: Iterable[Node]) -> list[Node]:
    return [node for node in nodes if node.flags & (FREE | ARRAYED)]


def steps(offset: Node, extent: Extent) -> tuple[int | None, int | None]:
    """How far an index moves from one row to the next, and from one column to the next, where that is constant."""

    def step(coordinate: Node) -> int | None:
        factor, rest = poly.divide(offset.poly, (coordinate,))
        return None if any(atom.flags & coordinate.flags for atom in poly.atoms(rest)) else poly.as_constant(factor)

    row, column = coordinates(extent)
    return step(row), step(column)


def _is_one_to_one(offset: Node, extent: Extent) -> bool:
    reach = 0
    axes = [(step, size) for step, size in zip(steps(offset, extent), extent, strict=True) if size > 1]
    for step, size in sorted((abs(step or 0), size) for step, size in axes):
        if step <= reach:
            return False
        reach += step * (size - 1)
    return True


def _is_fixed(element: Node) -> bool:
    """Whether its coordinates are constants, so that it can be read as soon as its array exists."""
    return not any(each.flags for each in element.args[1:])


def make_plan(body: Block, in_place: Pairs) -> Plan:
    return _Planner(body, in_place).plan


class _Planner:
    def __init__(self, body: Block, in_place: Pairs) -> None:
        self.plan, self._sites = Plan(), Sites(body, in_place)
        self._statements = {site: statement for statement, site in self._sites.of.items()}
        self._uses: dict[Node, dict[Use, None]] = defaultdict(dict)
        self._readers: dict[Node, list[tuple[Node, Use]]] = defaultdict(list)
        self._costs: dict[Node, int] = {}
        for statement in walk(body):
            access = whole_access(statement)
            if access is not None and isinstance(statement, Load | Atomic):
                self.plan.loads[statement.symbol] = statement
            use = Use(statement, self._sites.of[statement], access.extent if access else (1, 1))
            self._pass_on(operands(statement) + (() if access else advice(statement)), [use])
        order = postorder(list(self._uses), children=lambda node: _involved(node.args))
        for node in order:
            self._costs[node] = self._cost(node)
        for node in reversed(order):
            self._place(node, list(self._uses.pop(node)))
        for nodes in self.plan.before.values():
            nodes.reverse()
        for symbol, load in self.plan.loads.items():
            self._settle(symbol, load)

    def _pass_on(self, nodes: Iterable[Node], uses: Iterable[Use]) -> None:
        for node in _involved(nodes):
            self._uses[node].update(dict.fromkeys(uses))

    def _cost(self, node: Node) -> int:
        if not node.flags & FREE:
            return 0
        below = sum(self._costs.get(each, 0) for each in node.args)
        if node.op is not Op.ELEMENT and node.type in (INDEX, BOOL) and not below:
            return 0
        return min(below + (_CHEAP + 1 if node.op in _DEAR else 1), _CHEAP + 1)

    def _compute(self, node: Node, site: Site) -> None:
        self.plan.before[self._statements[site]].append(node)

    def _place(self, node: Node, uses: list[Use]) -> None:
        """Its users have been placed."""
        site = functools.reduce(earliest, (use.site for use in uses))
        self._name(node)
        if node.op in ARRAYS:
            self._array(node, self._sites.hoisted(node, site))
            return
        if not node.flags & FREE:
            if node.op is Op.ELEMENT:
                load = self.plan.loads.get(node.args[0])
                site = self._sites.of[load].next if load is not None and _is_fixed(node) else site
                self._compute(node, site)
            uses = [Use(node, site)]
        elif self._is_turned(node, uses) or self._is_stored(node, uses, site):
            site, extent = self._sites.hoisted(node, site), own_extent(node, uses[0].extent)
            self.plan.stored[node] = extent
            self._compute(node, site)
            uses = [Use(node, site, extent)]
        if node.op is Op.ELEMENT:
            self._readers[node.args[0]] += [(node, use) for use in uses]
        self._pass_on(node.args, uses)

    def _name(self, node: Node) -> None:
        """An array takes the name of a tile that is just its elements, or failing that, of one that is made from it."""
        names = self.plan.names
        if node.hint is not None:
            names[node] = node.hint
        if node in names and node.args and node.op not in ARRAYS:
            source = node.args[0] if node.op is Op.ELEMENT else max(node.args, key=lambda x: self._costs.get(x, 0))
            if node.op is Op.ELEMENT and node.hint is not None and not node.args[1].flags & ALONG:
                names[source] = node.hint
            elif isinstance(source.arg, Product) or source.op not in (*ARRAYS, Op.SYMBOL):
                names.setdefault(source, names[node])

    def _is_turned(self, node: Node, uses: list[Use]) -> bool:
        """A product takes its left factor one element at a time, so that may lie either way."""
        if node.op is not Op.ELEMENT or all(use.factor == 0 for use in uses) or min(uses[0].extent) < _LEAST_TURNED:
            return False
        _, row, column = node.args
        if row.flags & FREE == ALONG and column.flags & FREE == DOWN:
            self.plan.turned.add(node)
        return node in self.plan.turned

    def _is_stored(self, node: Node, uses: list[Use], site: Site) -> bool:
        if any(isinstance(use.owner, Node) and isinstance(use.owner.arg, formulas.Whole) for use in uses):
            return True
        if any(isinstance(use.owner, Node) and isinstance(use.owner.arg, ByRow) for use in uses):
            return False  # It may move lanes about, and then has no meaning for a vector of rows.
        if node.op is Op.ELEMENT:
            return any(use.factor == 1 and steps(node.args[2], use.extent)[1] not in (0, 1) for use in uses)
        if any(use.factor is not None for use in uses) and (self._costs[node] or node.type not in (INDEX, BOOL)):
            return True
        repeated = len(uses) > 1 or own_extent(node, uses[0].extent) != uses[0].extent
        is_dear = self._costs[node] > _CHEAP and node.lanes == 1
        return is_dear and (repeated or self._sites.hoisted(node, site) != site)

    def _array(self, array: Node, site: Site) -> None:
        store = self._finisher(array, site)
        if store is None:
            self._compute(array, site)
        else:
            self.plan.finishing[store] = array
        for operand, use in zip(array.args, _uses_by(array, site), strict=False):
            self._pass_on([operand], [use._replace(owner=store or array)])

    def _finisher(self, array: Node, site: Site) -> Store | None:
        """The store that is all that a product is for, if it can take each block as that is finished."""
        if not isinstance(array.arg, Product) or len(self._readers[array]) > 1:
            return None
        ((node, use),) = self._readers[array]
        store, extent = use.owner, array.arg.extent
        if not isinstance(store, Store) or store in self.plan.finishing or use != Use(store, site, extent):
            return None
        work = formulas.open_nodes(store.value)
        is_short = len(work) <= _LONGEST_FINISH and all(each.op not in _DEAR for each in work)
        in_any_order = _is_one_to_one(store.access.offset, extent)
        return store if is_short and in_any_order and node.args[1:] == coordinates(extent) else None

    def _settle(self, symbol: Node, load: Load | Atomic) -> None:
        readers, access = self._readers[symbol], whole_access(load)
        assert access is not None
        if isinstance(load, Atomic) or any(node.flags & ARRAYED for node in operands(load)):
            self.plan.copied.add(symbol)
            return
        loops = [(node, use) for node, use in readers if not _is_fixed(node)]
        early = {(node, use.owner) for node, use in loops if not self._is_intact(load, node, use)}
        if not isinstance(access.buffer, TileArray) and (early or self._pays_to_copy(load, access, loops)):
            early = {(node, use.owner) for node, use in readers}
        if early:
            self.plan.copied.add(symbol)
        self.plan.in_place |= {(node, use.owner) for node, use in readers} - early

    def _is_intact(self, load: Load, node: Node, use: Use) -> bool:
        """Whether this element is still in its memory when the loop comes to it."""
        source, owner = load.access, use.owner
        if self._sites.changes(source.buffer, self._sites.of[load], use.site):
            return False
        if isinstance(owner, Node | None):
            return True
        if not isinstance(owner, Store):  # An atomic lets the writes of others be seen.
            return not writes(owner) or not self._sites.changes(source.buffer, self._sites.of[load], use.site.next)
        target = owner.access
        if not self._sites.overlap(source.buffer, target.buffer):
            return True
        if use.factor is not None:
            return False
        if source.buffer is target.buffer:
            same = formulas.moved(source.offset, *node.args[1:]).poly == target.offset.poly
            return same and _is_one_to_one(target.offset, use.extent)
        # An input and an output are only ever one array if both are accessed in one and the same box.
        is_pair = source.buffer.argument != target.buffer.argument
        return is_pair and node.args[1:] == coordinates(use.extent) and use.extent == getattr(source, "extent", None)

    def _pays_to_copy(self, load: Load, access: TileAccess, loops: list[tuple[Node, Use]]) -> bool:
        depth, is_dense = self._sites.of[load].nest.depth, steps(access.offset, access.extent)[1] == 1
        for node, use in loops:
            reshaped = any(None in steps(each, use.extent) for each in node.args[1:])
            if reshaped or use.factor is not None or use.site.before_loops(depth) != use.site:
                return True
            if own_extent(node, use.extent) != use.extent or (len(loops) > 1 and not is_dense):
                return True
        return False


def _uses_by(array: Node, site: Site) -> Iterator[Use]:
    """One for each operand."""
    match recipe := array.arg:
        case Reduction():
            yield Use(array, site, recipe.source)
        case Product((height, width), depth):
            yield from (Use(array, site, (height, depth), 0), Use(array, site, (depth, width), 1))
            yield Use(array, site, recipe.extent)
        case ByRow((height, _)):
            yield Use(array, site, (height, 1))
        case Joined():
            yield from (Use(array, site, piece) for piece in recipe.pieces)
        case _:
            yield from (Use(array, site, recipe.extent) for _ in array.args)
