"""Random expressions, as text, of a given kind and shape.

Every axis has length `n` or `m`. A shape is a tuple of extents, each a set of subscripts that pick as many elements.
"""

from dataclasses import dataclass, field, replace
from random import Random

INT, REAL, COMPLEX = range(3)


@dataclass(frozen=True)
class Variable:
    name: str
    kind: int
    axes: str = ""


@dataclass(frozen=True)
class Counter:
    """An index along an axis, which stays `margin` away from both its ends."""

    name: str
    axis: str
    margin: int = 0


@dataclass(frozen=True)
class Extent:
    axis: str
    subscripts: tuple[str, ...]
    is_advanced: bool = False


def whole(axes):
    return tuple(Extent(axis, (":",) * 6 + ("::-1",)) for axis in axes)


@dataclass(frozen=True)
class Scope:
    """What the code at one place may use. The arrays `p` (indices) and `q` (sorted bounds) and the int `k` are global.

    `taste` scales the odds of each feature. It differs between programs, so that each has much of a few features.
    """

    random: Random
    taste: dict[str, float]
    variables: list[Variable]
    counters: tuple[Counter, ...] = ()
    masks: list[Variable] = field(default_factory=list)
    helpers: tuple[str, ...] = ()
    loops: int = 0
    depth: int = 0

    def inner(self, *counters, loops=0):
        lists = {"variables": [*self.variables], "masks": [*self.masks], "counters": (*self.counters, *counters)}
        return replace(self, **lists, loops=self.loops + loops, depth=self.depth + 1)

    def one(self, *options):
        return self.random.choice(options)

    def pick(self, *options):
        """Each option is a weight, a feature and a function. This calls one."""
        weights = [weight * self.taste.get(feature, 1) for weight, feature, _ in options]
        return self.random.choices(options, weights)[0][2]()

    def chance(self, odds, feature=""):
        return self.random.random() < odds * self.taste.get(feature, 1)

    def recent(self, items):
        return items[-1] if self.chance(0.4) else self.random.choice(items)

    def numbers(self, kind=COMPLEX):
        return [each for each in self.variables if not each.axes and each.kind <= kind]

    def arrays(self, kind=COMPLEX):
        return [each for each in self.variables if each.axes and each.kind <= kind]


def index(s, axis, avoid=()):
    """Mostly inside the axis."""
    counters = [each for each in s.counters if each.axis == axis]
    counters = [each for each in counters if each.name not in avoid] or counters
    fixed = [(1, "", lambda: s.one("0", "1", "-1", f"{axis} - 1", f"{axis} // 2")), (0.3, "data", lambda: "k")]
    fixed += [(0.5, "data", lambda: f"int({value(s, (), INT, 1)}) % {axis}")]
    fixed += [(0.2, "data", lambda: f"np.{s.one('argmax', 'argmin')}({value(s, whole(axis), REAL, 0)})")]
    if not counters:
        return s.pick(*fixed)
    i, other = s.recent(counters), s.random.choice(s.counters).name
    near = [f"{i.name} - 1", *(f"{i.name} {sign} {by + 1}" for by in range(i.margin) for sign in "+-")]
    turned = [f"{axis} - 1 - {i.name}", f"-{i.name}", f"{i.name} // 2", f"({i.name} + {s.one(1, 2, other)}) % {axis}"]
    turned += [
        f"min({i.name} + 1, {axis} - 1)",
        f"max({i.name} - 1, 0)",
        f"{i.name} - {other}",
        f"2 * {i.name} % {axis}",
    ]
    risky = [f"{i.name} + 1", f"2 * {i.name}", f"{i.name} + {other}", f"{i.name} + k", f"2 * {i.name} + 1"]
    return s.pick(
        (12, "", lambda: i.name),
        (3, "shifts", lambda: s.one(*near)),
        (2, "turns", lambda: s.one(*turned)),
        (0.7, "risks", lambda: s.one(*risky)),
        (1.5, "data", lambda: f"p[{i.name}]" if axis == "n" else f"p[{i.name} % n] % m"),
        *fixed,
    )


def extent(s, axis, may_be_advanced=True):
    def moving():
        i = index(s, axis)
        i = i if i.isidentifier() else f"({i})"
        plain = i in [each.name for each in s.counters]
        sets = [
            (f":{i}", f"{axis} - {i}:"),
            (f"{i}:", f":{axis} - {i}"),
            (f"{i} + 1:", f"{i}:-1"),
            (f":{i} + 1", f"{i}::-1"),
        ]
        sets += [(f"{i}:{i} + 2",), (f"{i}::2",), (f"max({i} - 1, 0):{i} + 2",), (f"{i} - 2:{i}",)]
        sets += [(f"{i}:{index(s, axis)}",), (f"q[{i}]:q[{i} + 1]",), (f"2 * {i}:2 * {i} + 2",)]
        return Extent(axis, s.one(*sets)[: 1 + plain])

    def packed():
        named = [each.name for each in s.masks if each.axes == axis]
        return Extent(axis, (s.one(*named) if named else mask(s, whole(axis), 0),), True)

    def gathered():
        subscripts = s.one(
            ("p", "p[::-1]"), ("p[1:]", "p[:-1]"), (f"np.argsort({array(s, 'n', REAL)}, kind='stable')",)
        )
        return Extent(axis, subscripts, True)

    return s.pick(
        (5, "", lambda: whole(axis)[0]),
        (
            3,
            "shifts",
            lambda: Extent(axis, s.one(("1:", ":-1"), ("1:-1", "2:", ":-2"), ("::2", "::-2"), ("1::2", ":-1:2"))),
        ),
        (4 if s.counters else 0.7, "slices", moving),
        (1.5 * may_be_advanced, "masks", packed),
        (may_be_advanced and axis == "n", "scatters", gathered),
    )


def some_shape(s, rank):
    axes = s.one(*(each.axes for each in s.arrays() if len(each.axes) >= rank))
    return tuple(extent(s, axis, at == 0) for at, axis in enumerate(s.random.sample(axes, rank)))


def subscripted(s, variable, shape):
    """A part of an array that has this shape, or None if it has no such part."""
    parts, free, taken = [None] * len(variable.axes), [*range(len(variable.axes))], []
    for each in shape:
        if not (fitting := [at for at in free if variable.axes[at] == each.axis]):
            return None
        taken.append(at := s.one(*fitting))
        free.remove(at)
        parts[at] = s.one(*each.subscripts)
    for at in free:
        parts[at] = index(s, variable.axes[at], parts)
    if taken != sorted(taken):
        return f"{variable.name}.T[{', '.join(parts[::-1])}]"
    if len(parts) == 2 and free[:1] == [0] and s.chance(0.1):
        return f"{variable.name}[{parts[0]}][{parts[1]}]"
    return variable.name if set(parts) == {":"} and s.chance(0.8) else f"{variable.name}[{', '.join(parts)}]"


def part(s, shape, kind):
    """Of some array, with its kind."""
    arrays = s.arrays(kind)
    for variable in [s.recent(arrays), *s.random.sample(arrays, len(arrays))]:
        if text := subscripted(s, variable, shape):
            return text, variable.kind
    return f"np.add.outer({', '.join(f'np.arange({x.axis})[{x.subscripts[0]}]' for x in shape)})" if shape[1:] else (
        f"np.arange({shape[0].axis})[{shape[0].subscripts[0]}]"
    ), INT


def array(s, axes, kind):
    return part(s, whole(axes), kind)[0]


def constant(s, kind):
    return s.one(*("1", "2", "3", "0", "(-1)", "1.0", "2.0", "0.5", "1j", "(1 - 1j)")[: (5, 8, 10)[kind]])


def operand(s, shape, kind, depth):
    """Something that broadcasts to the shape."""
    return s.pick(
        (6, "", lambda: value(s, shape, kind, depth)),
        (2, "", lambda: constant(s, kind)),
        (2, "", lambda: value(s, shape[1:], kind, depth)),
        (len(shape) == 2, "", lambda: f"{value(s, shape[:1], kind, depth)}[:, None]"),
    )


def mask(s, shape, depth):
    sign = s.one("<", ">", "<=", ">=", "!=", "<", ">", "==")
    test = f"({value(s, shape, REAL, depth)} {sign} {operand(s, shape, REAL, 0)})"
    if shape and s.chance(0.15):
        return f"({s.one('', '~')}{test} {s.one('&', '|')} {mask(s, shape, 0)})"
    return test


def condition(s, depth=1):
    def on_counters():
        i = s.recent(s.counters)
        return s.one(
            f"{i.name} % 2",
            f"{i.name} > 0",
            f"{i.name} + 1 < {i.axis}",
            f"{i.name} {s.one('==', '<', '!=')} {index(s, i.axis)}",
        )

    def guarded():
        i = s.recent(s.counters)
        return f"({i.name} + 1 < n and {s.one('p', 'a')}[{i.name} + 1] > 0)"

    return s.pick(
        (6, "", lambda: mask(s, (), depth)),
        (3 * bool(s.counters), "", on_counters),
        (0.7 * bool(s.counters), "logic", guarded),
        (2 * depth, "logic", lambda: f"({condition(s, 0)} {s.one('and', 'or')} {condition(s, 0)})"),
        (0.5 * depth, "logic", lambda: f"(not {condition(s, 0)})"),
        (0.5, "logic", lambda: f"(-1 < {value(s, (), REAL, 0)} <= {value(s, (), REAL, 0)})"),
        (0.5, "", lambda: value(s, (), REAL, 0)),
        (1, "reductions", lambda: f"{mask(s, some_shape(s, 1), 0)}.{s.one('any', 'all')}()"),
    )


def value(s, shape, kind, depth):
    """Its kind is at most `kind`."""

    def leaf():
        names = [each.name for each in (*s.numbers(kind), *s.counters)]
        return s.one(*names, "k") if not shape and s.chance(0.35) else part(s, shape, kind)[0]

    def same(at_most=kind):
        return value(s, shape, min(kind, at_most), depth - 1)

    def other(at_most=kind):
        return operand(s, shape, min(kind, at_most), depth - 1)

    def reduced():
        inner = value(s, (*shape, extent(s, s.one(*"nnm"), not shape)), min(kind, REAL), depth - 1)
        return s.one(f"{inner}.sum(-1)", f"np.sum({inner}, axis=-1)", f"{inner}.{s.one('max', 'min', 'argmax')}(-1)")

    def product():
        along = extent(s, s.one(*"nnm"), not shape)
        return f"({value(s, (*shape[:1], along), kind, 0)} @ {value(s, (along, *shape[1:]), kind, 0)})"

    if depth <= 0 or s.chance(0.15):
        return leaf()
    options = [
        (8, "", lambda: f"({same()} {s.one('+', '-')} {other()})"),
        (2, "", lambda: f"({other()} * {same()})"),
        (2, "", lambda: f"({same(REAL)} {s.one('% 5', '% 3', '// 2', '% -4')})"),
        (0.3, "risks", lambda: f"({same(INT)} {s.one('//', '%')} {other(INT)})"),
        (0.5, "", lambda: f"({same(INT)} {s.one('&', '^', '|')} {other(INT)})"),
        (1, "", lambda: s.one(f"abs({same(REAL)})", f"(-{same()})")),
        (1, "", lambda: f"np.{s.one('minimum', 'maximum')}({same(REAL)}, {other(REAL)})"),
        (1.5 * (len(shape) < 2), "reductions", reduced),
        (1.5, "reductions", product),
    ]
    if kind >= REAL and len(s.arrays()) > len(s.arrays(REAL)):
        options += [(3, "", lambda: f"{value(s, shape, COMPLEX, depth - 1)}.{s.one('real', 'imag')}")]
        options += [(kind - REAL, "", lambda: f"np.conj({same()})")]
    return s.pick(*options, *(array_options if shape else number_options)(s, shape, kind, same, other))


def array_options(s, shape, kind, same, other):
    axis = s.random.randrange(len(shape))
    return [
        (1.5, "", lambda: f"np.where({mask(s, shape, 0)}, {same()}, {other()})"),
        (0.5, "", lambda: f"np.roll({same()}, {index(s, shape[axis].axis)}, {axis})"),
        (0.4, "", lambda: f"{same(REAL)}.astype({s.one('int', 'np.int32') if kind == INT else 'np.float32'})"),
        (len(shape) == 2, "", lambda: f"np.outer({', '.join(value(s, (each,), kind, 0) for each in shape)})"),
        (1, "scans", lambda: f"np.cumsum({same()}, {axis})"),
        (0.6, "scans", lambda: f"np.{s.one('maximum', 'minimum')}.accumulate({same(REAL)}, {axis})"),
        (0.2, "scans", lambda: f"np.cumprod(np.sign({same(REAL)}), {axis})"),
        (0.8, "sorts", lambda: f"np.sort({same(REAL)}, {axis})"),
        (0.4, "sorts", lambda: f"np.argsort({same(REAL)}, {axis}, kind='stable')"),
        (0.4, "sorts", lambda: f"np.searchsorted(q, {same(REAL)}, {s.one('left', 'right')!r})"),
    ]


def number_options(s, shape, kind, same, other):
    def gathered():
        name, axis = f"g{len(s.counters)}", s.one(*"nm")
        inner = s.inner(Counter(name, axis))
        test = f" if {condition(inner, 0)}" if s.chance(0.3) else ""
        return f"{s.one('sum', 'sum', 'max')}({value(inner, (), min(kind, REAL), 1)} for {name} in range({axis}){test})"

    def counted():
        chosen = mask(s, some_shape(s, 1), 0)
        return s.one(f"np.count_nonzero({chosen})", f"len(np.nonzero({chosen})[0])", f"np.flatnonzero({chosen}).sum()")

    return [
        (2, "logic", lambda: f"{s.one('min', 'max')}({same(REAL)}, {other(REAL)})"),
        (1.5, "logic", lambda: f"({same()} if {condition(s, 0)} else {other()})"),
        (0.5, "logic", lambda: f"({same(REAL)} {s.one('and', 'or')} {other(REAL)})"),
        (0.7, "", lambda: f"{s.one('int', 'float') if kind else 'int'}({value(s, (), REAL, 0)})"),
        (0.5, "reductions", gathered),
        (0.5, "reductions", lambda: f"{value(s, some_shape(s, 2), kind, 1)}.sum()"),
        (0.6, "masks", counted),
        (0.2, "sorts", lambda: f"np.unique({value(s, some_shape(s, 1), min(kind, REAL), 0)}).sum()"),
        (0.3 * bool(kind), "sorts", lambda: f"np.median({value(s, some_shape(s, 1), REAL, 0)})"),
        (2 * bool(s.helpers and kind), "", lambda: call(s)),
    ]


def call(s):
    """Of a helper, which may write to its arrays."""
    arrays = f"{array(s, 'n', REAL)}, {array(s, 'nm', REAL)}"
    return f"{s.one(*s.helpers)}({arrays}, p, q, k, {index(s, 'n')})"
