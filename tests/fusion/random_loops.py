"""Seeded nests of loops over integers, for `by_hand`, whose results are the same in any order that is allowed."""

import numpy as np

PARAMETERS = "m, a, b, x, y, p"


class _Writer:
    def __init__(self, rng):
        self.rng, self.lines, self.made = rng, [], 0
        # Some programs sweep along one axis, and some keep to their outermost counter's own elements.
        self.style, self.order = self.pick("any", "sweep", "own"), self.pick(1, -1)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def name(self, stem):
        self.made += 1
        return f"{stem}{self.made}"

    def position(self, names):
        """Each counter is from 1 to n - 2."""
        counters = [each for each in names if each[0] == "i"] or ["1"]
        own = self.pick(counters[-1], *counters)
        return self.pick(*[own] * 9, f"{own} - 1", f"{own} + 1", f"n - 1 - {own}", "0", f"{own} // 2")

    def part(self, names, span, arrays="abxy"):
        array, at = self.pick(*arrays), span or self.position(names)
        pair, order = [at, self.position(names)], self.pick(1, -1)
        if self.style != "any" and array in "by" and self.rng.integers(20):
            pair, order = ["i0", at] if self.style == "own" else pair, self.order
            array = array if span is None or self.style == "sweep" else "b"
        return f"{array}[{pair[0]}]" if array in "xy" else f"{array}[{', '.join(pair[::order])}]"

    def span(self, names):
        own = self.pick(*[each for each in names if each[0] == "i"] or ["2"])
        return self.pick(":", ":", "1:-1", f":{own}", f":{own} + 1", f"{own}:", f"{own} + 1:")

    def value(self, names, span, arrays, depth=2):
        kind = self.rng.integers(10) if depth else 0
        if kind < 3:
            return self.part(names, span, arrays)
        if kind == 3 and (inner := self.span(names)):
            return f"({self.value(names, span, arrays, 0)} + ({self.value(names, inner, arrays, depth - 1)}).sum())"
        other = self.value(names, self.pick(span, span, None), arrays, depth - 1)
        if kind in (4, 5):
            other = self.pick(*names, f"x[p[{self.position(names)}]]")
        sign = "+" if other[0] == "i" else self.pick("+", "-", "*", "*")
        return f"({self.value(names, span, arrays, depth - 1)} {sign} {other})"

    def statement(self, names, indent, depth):
        kind, arrays, inner = self.rng.integers(14), self.pick("abxy", "ax", "ax", "abx"), indent + "    "
        span = self.pick(None, None, self.span(names))
        if self.style != "any":
            arrays, span = self.pick("abxy", "b"), ":" if self.style == "sweep" else span
        if kind < 4 and depth:
            outer = [each for each in names if each[0] == "i"]
            start, stop = self.pick(
                ("1", "n - 1"), *(x for i in outer for x in (("1", i), (i, "n - 1"), (f"{i} + 1", "n - 1")))
            )
            start, stop = self.pick(
                (start, stop), ("1", "n - 1"), (start, stop), (self.pick("2", *outer), self.pick("n - 3", *outer))
            )
            self.lines.append(f"{indent}for {(counter := self.name('i'))} in m.range({start}, {stop}):")
            self.block([*names, counter], inner, depth - 1)
        elif kind == 4 and names:
            sign = self.pick(f"{self.value(names, None, arrays, 1)} % 3 == 0", f"p[{self.position(names)}] > 3")
            self.lines.append(f"{indent}for _ in m.when({sign}):")
            self.block([*names], inner, depth)
        elif kind == 5:
            self.lines.append(f"{indent}{(own := self.name('t'))} = m.var({self.value(names, None, arrays)})")
            names.append(own)
            self.statement(names, indent, depth)
        else:
            temporaries = [f"{each}[...]" for each in names if each[0] == "t"]
            target = self.part(names, span, self.pick("by", "by", "b", "abxy"))
            target = target if span else self.pick(target, target, *temporaries)
            value = self.value(names, span, arrays)
            forms = value, f"{target} + {value}", f"{target} - {value}", f"np.maximum({target}, {value})"
            self.lines.append(f"{indent}{target} = {self.pick(*forms)}")

    def block(self, names, indent, depth):
        for _ in range(self.pick(1, 1, 2, 2, 3)):
            self.statement(names, indent, depth)


def program(seed):
    """The function, whose `source` is an attribute, and its arrays."""
    rng = np.random.default_rng(seed)
    writer = _Writer(rng)
    writer.lines += [
        f"def loops({PARAMETERS}):",
        "    n, t0 = a.shape[0], m.var(0)",
        "    for i0 in m.range(1, n - 1):",
    ]
    writer.block(["t0", "i0"], " " * 8, 2)
    source, space = "\n".join([*writer.lines, "    return (t0,)"]), {"np": np}
    exec(source, space)
    space["loops"].source, n = source, int(rng.choice([3, 5, 10, 11, 12]))
    shapes = (n, n), (n, n), n, n
    return space["loops"], [*(rng.integers(-9, 9, shape) for shape in shapes), rng.integers(0, n, n)]
