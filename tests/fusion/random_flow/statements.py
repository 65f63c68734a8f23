"""Random statements and functions, as lines of text."""

import re

from tests.fusion.random_flow.expressions import (
    COMPLEX,
    INT,
    REAL,
    Counter,
    Scope,
    Variable,
    array,
    call,
    condition,
    constant,
    extent,
    index,
    mask,
    operand,
    part,
    some_shape,
    subscripted,
    value,
    whole,
)
from tests.fusion.random_flow.idioms import IDIOMS

FEATURES = (
    *("shifts", "turns", "risks", "data", "slices", "masks", "scatters", "scans", "sorts", "reductions", "logic"),
    *("branches", "jumps", "whiles", "numbers", "rebinding", "making"),
)
RESULTS = "RESULTS"  # Stands for what a function returns, which is chosen last.


def indented(lines):
    return [f"    {line}" for line in lines]


def fresh(s, letter):
    """A name that nothing in sight has. Blocks side by side may share it."""
    return f"{letter}{len(s.variables) + len(s.masks)}"


def tamed(s, shape, kind):
    """Values would often grow without end."""
    text = operand(s, shape, kind, s.one(1, 1, 2, 2, 3))
    return f"{text} % 7" if kind < COMPLEX and s.loops and s.chance(0.3) else text


def write(s):
    shape = some_shape(s, s.one(*((1, 1, 1, 2, 2, 0), (0, 0, 1, 1, 1, 2), (0, 0, 0, 1))[min(s.loops, 2)]))
    target, kind = part(s, shape, COMPLEX)
    sign = s.one("=", "=", "=", "=", "+=", "+=", "-=", "*=")
    target += "[...]" if target.isidentifier() and sign == "=" else ""
    kind = max(kind, REAL) if sign == "=" and s.chance(0.2) else kind
    return [f"{target} {sign} {tamed(s, shape, kind)}"]


def exchange(s):
    variable, shape = s.one(*s.arrays()), s.one((), (), whole("n"))
    first, second = (subscripted(s, variable, shape) or subscripted(s, variable, ()) for _ in range(2))
    if "[" not in first or "[" not in second:
        return write(s)
    copy = ".copy()" if s.chance(0.5) else ""
    return [f"{first}, {second} = {second}{copy}, {first}{copy}"]


def carry(s):
    number, other = s.one(*s.numbers()), s.one(*s.numbers())
    name, term = number.name, value(s, (), number.kind, s.one(0, 1, 2))
    lines = [f"{name} += {term}", f"{name} = {name} - {term}", f"{name} = {term}", f"{name} += 1", f"{name} += {term}"]
    if number.kind < COMPLEX:
        lines += [f"{name} = {s.one('max', 'min')}({name}, {term})", f"{name} = ({name} * 2 + {term}) % 11"]
    if other.kind == number.kind and other != number:
        lines += [f"{name}, {other.name} = {other.name}, {term}"]
    return [s.one(*lines)]


def best_so_far(s):
    best, where = s.one(*s.numbers(REAL)), s.one(*s.numbers(INT))
    term = value(s, (), best.kind, 1)
    found = [f"{best.name} = {term}", f"{where.name} = {s.recent(s.counters).name}"]
    return [f"if {term} {s.one('<', '>', '>=')} {best.name}:", *indented(found)]


def rebind(s):
    variable = s.one(*s.arrays())
    name, peer = (
        variable.name,
        s.one(*(each for each in s.arrays() if (each.axes, each.kind) == (variable.axes, variable.kind))),
    )
    swap = f"{name}, {peer.name} = {peer.name}, {name}"
    computed = f"{name} = {name} {s.one('+', '-')} {tamed(s, whole(variable.axes), variable.kind)}"
    return [
        s.one(
            swap,
            swap,
            computed,
            computed,
            computed,
            f"{name} = {peer.name}.copy()",
            f"{name} = {peer.name}",
            f"{name} = {name}[::-1]",
        )
    ]


def define(s):
    axes, kind = s.one("", "", "n", "n", "m", "nm", "nn"), s.one(*s.arrays()).kind
    name, shape, dtype = fresh(s, "v"), f"({', '.join(axes)},)", ("int", "float", "complex")[kind]
    text = value(s, whole(axes), kind, s.one(0, 1, 2))
    if axes and s.chance(0.4, "making"):
        made = [
            f"np.zeros({shape}, {dtype})",
            f"np.ones({shape}, {dtype})",
            f"np.full({shape}, {index(s, 'n')}, {dtype})",
        ]
        text = s.one(*made, f"np.zeros_like({text})", f"np.array({text}, {dtype})", f"{text}.copy()")
    kinds = [each.kind for each in s.variables if text.startswith((f"{each.name}[", f"{each.name}.T"))]
    s.variables.append(Variable(name, min([kind, *kinds]), axes))
    return [f"{name} = {text}"]


def masking(s):
    variable, name = s.one(*s.arrays()), fresh(s, "w")
    first = f"{name} = {mask(s, whole(variable.axes), 1)}"
    peers = [f"{each.name}[{name}]" for each in s.arrays(variable.kind) if each.axes == variable.axes]
    new = s.one(
        constant(s, variable.kind),
        f"{s.one(*peers)} - {s.one(*peers)} * 2",
        f"{s.one(*peers)}.sum()",
        f"{s.one(*peers)}[::-1]",
    )
    s.masks.append(Variable(name, INT, variable.axes))
    return [first, f"{variable.name}[{name}] {s.one('=', '=', '+=')} {new}"]


def scatter(s):
    target, kind = part(s, whole("n"), REAL)
    at = s.one("p", "p[::-1]", f"{value(s, whole('n'), INT, 1)} % n")
    values = operand(s, whole("n"), kind, 1)
    return [
        s.one(
            f"np.{s.one('add', 'add', 'maximum', 'subtract')}.at({target}, {at}, {values})",
            f"{target}[{at}] {s.one('=', '+=')} {values}",
            f"{target}[:] = np.bincount({at} % n, {s.one('None', array(s, 'n', REAL))}, n)",
            f"{array(s, 'nm', REAL)}[{at}, p % m] {s.one('=', '+=')} {operand(s, whole('n'), INT, 1)}",
            f"np.fill_diagonal({array(s, 'nn', REAL)}, {value(s, (), INT, 1)})",
        )
    ]


def in_place(s):
    target = part(s, (extent(s, "n", may_be_advanced=False),), REAL)[0]
    return [s.one(f"{target}.sort()", f"{target}.fill({value(s, (), INT, 1)})")]


def jump(s):
    word = s.one(*("break", "continue") * 2 * bool(s.loops), f"return {RESULTS}")
    return [f"if {condition(s)}:", *indented([*block(s.inner(), s.one(0, 0, 1)), word])]


def branch(s):
    lines = [f"if {condition(s)}:", *indented(block(s.inner(), s.one(1, 1, 2)))]
    for heading, odds in ((f"elif {condition(s)}:", 0.15), ("else:", 0.4)):
        lines += [heading, *indented(block(s.inner(), 1))] if s.chance(odds) else []
    return lines


def loop(s, heading, inner, first=(), last=()):
    lines = [heading, *indented([*first, *block(inner, s.one(1, 1, 1, 2, 2, 3)), *last])]
    return [*lines, "else:", *indented(block(s.inner(), 1))] if s.chance(0.06, "jumps") else lines


def for_range(s):
    i, axis = f"i{s.depth}", s.one(*"nnnm")
    outer, margin = index(s, axis), s.one(0, 0, 0, 1, 1, 2)
    plain = f"{margin}, {axis} - {margin}" if margin else axis
    backwards = f"reversed(range({plain}))", f"range({axis} - {margin + 1}, {margin - 1}, -{s.one(1, 1, 2)})"
    sources = s.pick(
        (8, "", lambda: (f"range({plain})", margin)),
        (2, "turns", lambda: (s.one(*backwards), margin)),
        (1.5, "turns", lambda: (f"range({margin}, {axis} - {margin}, {s.one(2, 3)})", margin)),
        (
            4 if s.counters else 0.5,
            "",
            lambda: (f"range({s.one(outer, f'{outer}, {axis}', f'{outer} + 1, {axis}')})", 0),
        ),
        (axis == "n", "data", lambda: (f"range(q[{outer}], q[{outer} + 1])", 0)),
        (0.5 * (axis == "n"), "data", lambda: (s.one("p", "range(0, n, abs(k) + 1)", "range(k, n)"), 0)),
    )
    lines = loop(s, f"for {i} in {sources[0]}:", s.inner(Counter(i, axis, sources[1]), loops=1))
    return [f"{i} = -1", *lines, f"{s.one(*s.numbers(INT)).name} += {i}"] if s.chance(0.04) else lines


def for_steps(s):
    return loop(s, f"for _ in range({s.one('2', '3', '5', 'm', 'k + 2')}):", s.inner(loops=1))


def for_items(s):
    i, axes, inner = f"i{s.depth}", s.one("n", "n", "nm", "mn"), s.inner(loops=1)
    source, kind = part(s, whole(axes), COMPLEX)
    item = Variable(fresh(s, "e"), kind, axes[1:])
    heading = s.one(f"{item.name} in {source}", f"{item.name} in reversed({source})")
    if s.chance(0.6):
        inner = s.inner(Counter(i, axes[0]), loops=1)
        heading = s.one(
            f"{i}, {item.name} in enumerate({source})", f"{item.name}, {i} in zip({source}, range({axes[0]}))"
        )
    inner.variables.append(item)
    return loop(s, f"for {heading}:", inner)


def while_loop(s):
    i, axis = f"i{s.depth}", s.one(*"nnm")
    inner = s.inner(Counter(i, axis), loops=1)
    test = s.one("", f" and {condition(inner, 0)}")
    step = s.one("1", "1", "2", f"1 + int({value(inner, (), INT, 0)}) % 2")
    match s.random.randrange(4):
        case 0:
            return [f"{i} = 0", *loop(s, f"while {i} < {axis}{test}:", inner, last=[f"{i} += {step}"])]
        case 1:
            return [f"{i} = {index(s, axis)}", *loop(s, f"while {i} > 0{test}:", inner, [f"{i} -= 1"])]
        case 2:
            first = [f"{i} += {step}", f"if {i} >= {axis}:", "    break"]
            return [f"{i} = -1", *loop(s, "while True:", inner, first)]
    settling = s.one(*s.arrays(REAL)).name
    return loop(s, f"while abs({settling}).max() > 1:", s.inner(loops=1), last=[f"{settling}[...] = {settling} // 2"])


def idiom(s):
    return s.one(*IDIOMS)(s, lambda inner: block(inner.inner(), int(s.chance(0.25))))


def statement(s):
    nest = (2, 1, 0.35, 0, 0, 0)[s.depth]
    return s.pick(
        (10, "", lambda: write(s)),
        (0.6, "", lambda: exchange(s)),
        (3, "numbers", lambda: carry(s)),
        (0.7 * bool(s.counters), "numbers", lambda: best_so_far(s)),
        (2, "rebinding", lambda: rebind(s)),
        (2.5, "making", lambda: define(s)),
        (1, "masks", lambda: masking(s)),
        (1, "scatters", lambda: scatter(s)),
        (0.4, "sorts", lambda: in_place(s)),
        (2 * bool(s.helpers), "", lambda: [call(s)]),
        (2 * bool(nest or s.depth == 3) * (1 if s.loops else 0.3), "jumps", lambda: jump(s)),
        (3 * bool(nest), "branches", lambda: branch(s)),
        (25 * (not s.depth), "", lambda: idiom(s)),
        (9 * nest, "", lambda: for_range(s)),
        (1.5 * nest, "", lambda: for_steps(s)),
        (1.5 * nest, "", lambda: for_items(s)),
        (1.5 * nest, "whiles", lambda: while_loop(s)),
    )


def block(s, count):
    return [line for _ in range(count) for line in statement(s)]


def named_in(text, variables):
    words = set(re.findall(r"\w+", text))
    return [each for each in variables if each.name in words]


def corner(s, kind):
    variable = s.one(*(each for each in s.arrays(kind) if len(each.name) == 1))
    return f"{variable.name}[{', '.join('0' for _ in variable.axes)}]"


def function(s, heading, count, results):
    """`results` gives the text of what is returned, from the variables that every `return` can see."""
    numbers, lines = s.numbers(), [line for _ in range(s.one(0, 0, 1)) for line in define(s)]
    visible = [*s.variables]
    lines += block(s, count)
    text = "\n".join([*lines, f"return {RESULTS}"])
    text = text.replace(RESULTS, results(named_in(text, s.variables if text.count(RESULTS) == 1 else visible), text))
    first = [f"{each.name} = {s.one(constant(s, each.kind), corner(s, each.kind))}" for each in named_in(text, numbers)]
    return [heading, *indented(["n, m = A.shape", *first, *text.splitlines()])]


def source(random, kinds):
    """Of `f` and its helpers. `kinds` are those of the arrays a, b, c, A, B and C."""
    taste = {feature: random.choice([0, 0, 0.5, 1, 1, 3]) for feature in FEATURES}
    if random.random() < 0.25:  # Nests of plain reads and writes, which are the likeliest to run in parallel.
        taste |= dict.fromkeys(set(FEATURES) - {"shifts", "turns", "slices", "numbers", "making"}, 0)
    lines, helpers = [], ()
    for name in ("first", "second")[: random.choices([0, 1, 2], [16, 3, 1])[0]]:
        variables = [Variable("a", REAL, "n"), Variable("A", REAL, "nm"), Variable("p", INT, "n")]
        variables += [Variable("s0", INT), Variable("s1", REAL)]
        s = Scope(random, taste, variables, (Counter("at", "n"),), helpers=helpers, depth=1)
        lines += function(
            s, f"def {name}(a, A, p, q, k, at):", s.one(1, 2), lambda *_, s=s: s.one("s0", "s1", "s0 + s1")
        )
        helpers += (name,)
    variables = [*map(Variable, "abcABC", kinds, ("n", "n", "m", "nm", "nm", "nn")), Variable("z", INT, "n")]
    random.shuffle(variables)
    variables += [Variable("s0", INT), Variable("s1", REAL), Variable("s2", max(kinds))]
    s = Scope(random, taste, variables, helpers=helpers)

    def results(used, text):
        kept = [each.name for each in used if s.chance(0.9 if each.name[1:] or f"{each.name} = " in text else 0.1)]
        return f"({''.join(f'{name}, ' for name in kept)})"

    main = "\n".join(function(s, "def f(a, b, c, A, B, C, z, p, q, k):", s.one(1, 1, 2, 2, 3), results))
    return "\n".join([*lines, main]) if any(f"{name}(" in main for name in helpers) else main
