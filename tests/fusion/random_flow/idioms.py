"""The loops that rewrites look for, each with random changes that may well make the rewrite wrong.

Each takes a scope, and a function from a scope to some random lines, which it puts here and there.
"""

from tests.fusion.random_flow.expressions import Counter


def nested(headings, *body):
    return [*(f"{'    ' * at}{x}:" for at, x in enumerate(headings)), *(f"{'    ' * len(headings)}{x}" for x in body)]


def over(s, name, start, stop):
    plain = f"range({start}, {stop})"
    return f"for {name} in {s.one(*[plain] * 8, f'reversed({plain})', f'range({start}, {stop}, 2)')}"


def recurrence(s, noise):
    target, stop, is_odd = s.one("A", "A", "B"), s.one("", " - 1"), s.chance(0.4)
    shifts = ("", " - 1", " - 1", " + 1" if stop else "")

    def near():
        cell = f"{s.one(target, target, target, 'A', 'B')}[i{s.one(*shifts)}, j{s.one(*shifts)}]"
        odd = [f"{target}[i - 2, j - 2]", f"{target}[0, j]", f"{target}[i, -j]"] * is_odd
        return s.one(*[cell] * 8, "a[i - 1]", "c[j]", *odd)

    cell = f"{target}[i, j]"
    above, left = f"{target}[i - 1, j]", f"{target}[i, j - 1]"
    terms = f"max({above} - 1, {left} - 1, {near()} + 1)", f"({above} + {left} - {near()} * {near()}) % 7"
    body = s.one(*[[f"{cell} = {x}"] for x in terms], [f"if {near()} > {near()}:", f"    {cell} = {near()} + 1"])
    extras = [f"s1 = max(s1, {cell})", f"s1 += {cell}", f"B[i, j] = {near()}", f"c[j] = {cell}", f"a[i] += {cell}"]
    body += [s.one(*extras)] if s.chance(0.4) else noise(s.inner(Counter("i", "n"), Counter("j", "m"), loops=2))
    rows, columns = over(s, "i", 1, f"n{stop}"), over(s, "j", s.one(1, 1, 1, "i"), f"m{stop}")
    loops = s.one((rows, columns), (rows, columns), (over(s, "j", 1, f"m{stop}"), rows))
    loops = loops if is_odd else (f"for i in range(1, n{stop})", f"for j in range(1, m{stop})")
    return nested([*["for _ in range(2)"] * s.chance(0.25), *loops], *body)


def product(s, noise):
    inner, x, y = s.one(("m", "A", "B"), ("m", "A", "A"), ("n", "C", "C"), ("n", "D", "D.T"), ("n", "D", "C"))
    target = s.one("C[i, j]", "C[i, j]", "C[j, i]", "a[i]", "C[i, j - 1]")
    bounds = [(0, "n"), s.one((0, "n"), (0, "n"), (0, "i + 1"), ("i", "n")), (0, inner)]
    bounds[2] = s.one(bounds[2], (0, "i"), ("j", "n"), ("j + 1", "i")) if inner == "n" else bounds[2]
    loops, part = [over(s, name, *each) for name, each in zip("ijl", bounds, strict=True)], "{}:{}".format(*bounds[2])
    term, sign = f"{s.one('', '2 * ')}{x}[i, l] * {y}[j, l]", s.one("+=", "-=")
    extra = noise(s.inner(Counter("i", "n"), Counter("j", "n"), loops=2))
    forms = [
        nested(s.one(loops, loops if "j" in part else [loops[0], loops[2], loops[1]]), f"{target} {sign} {term}"),
        nested(loops[:2], "s1 = 0.0", *nested(loops[2:], f"s1 += {term}"), f"{target} = s1", *extra),
        nested(loops[:2], f"{target} {s.one('=', sign)} {x}[i, {part}] @ {y}[j, {part}]", *extra),
    ]
    return ["D = C % 3", *s.one(*forms)]


def time_steps(s, noise):
    u, v, inner, *shifted = s.one(
        ("a", "b", "1:-1", "2:", ":-2"),
        ("a", "b", "1:", ":-1", "1:"),
        ("A", "B", "1:-1, 1:-1", "2:, 1:-1", "1:-1, :-2"),
        ("A", "B", ":, 1:", "::-1, :-1", ":, 1:"),
    )
    new = f"(old[{shifted[0]}] + old[{s.one(shifted[1], inner)}] - {s.one('old', v)}[{inner}]) % 5"
    body = s.one(
        [f"old = {u}.copy()", f"{u}[{inner}] = {new}"],
        [f"old = {u}", f"{u}[{inner}] {s.one('=', '+=')} {new}"],
        [f"old = {u}", f"{v}[{inner}] = {new}", s.one(f"{u}, {v} = {v}, {u}", f"{u}[...] = {v}")],
    )
    extras = [
        f"{u}[0] = {u}[1]",
        f"{u}[-1] += 1",
        f"{u}[..., 0] = t",
        f"s1 += abs({u} - old).max()",
        f"{v}[0] = old[0]",
    ]
    for _ in range(s.one(0, 1, 1, 2)):
        body.insert(s.random.randint(1, len(body)), s.one(*extras))
    body += [f"if abs({u} - old).max() < {s.one(3, 4)}:", "    break"] * s.chance(0.25) + noise(s.inner(loops=1))
    return [*nested([f"for t in range({s.one(3, 4, 'n', 'k + 3')})"], *body), *[f"{v}[...] = old"] * s.chance(0.2)]


def sweeps(s, noise):
    axis, form = s.one(("n", "{}[{}]"), ("m", "{}[:, {}]"))

    def line(*places):
        return form.format(s.one("A", "B", "W"), s.one(*places)) + s.one(*[""] * 12, "[::-1]", "[0]", ".max()")

    lines = ["W = np.ones_like(A)", f"r = {form.format('A', 0)}{s.one('.copy()', ' * 2', '')}"]
    for _ in range(s.one(1, 2)):
        new = f"({line('i - 1', 'i - 1', 'i + 1')} - {line('i', 'i', '0')} * {s.one('r', '2')}) % 5"
        body = [f"{form.format(s.one('A', 'B', 'W'), 'i')} = {new}"]
        body += [s.one(f"r = r + {line('i')}", f"r += {line('i - 1')}")] * s.chance(0.5)
        lines += nested([over(s, "i", 1, f"{axis} - 1")], *body, *noise(s.inner(Counter("i", axis, 1), loops=1)))
    return [*lines, s.one("B += W", f"{form.format('B', 0)} = r", "pass")]


def masked_iteration(s, noise):
    x, y = s.one("AB", "ab")
    test = s.one(f"abs({x}) < 6", f"abs({x}) <= 4", f"{x}.real < 5", f"{x}.real < t", f"abs({x} - {y}) > 1")
    first = s.one(f"alive = {test}", f"alive = {test}", f"alive &= {test}", f"alive = alive ^ ({test})")
    new = s.one(f"{x}[alive] * 2 + {y}[alive]", f"{x}[alive] + 1", f"{x}[alive] + t", f"{x}[alive][::-1] + 1")
    step = s.one(f"{x}[alive] = {new}", f"{x} = np.where(alive, {x} + {y}, {s.one(x, x, y)})")
    count = s.one(
        "counts[alive] += 1", "counts[alive] = t", "counts[~alive] += 1", "counts += alive", "counts[~alive] = t"
    )
    body = [first, *s.random.sample([step, count], 2), *["if not alive.any():", "    break"] * s.chance(0.2)]
    loop = nested([f"for t in range({s.one(4, 6, 'n')})"], *body, *noise(s.inner(loops=1)))
    return [f"alive = {y}.real > -2", f"counts = np.zeros({x}.shape, int)", *loop, f"{y} += counts + alive"]


def workspace(s, noise):
    fills = [
        "w[:] = A[i]",
        "w[1:] = A[i, :-1]",
        "w[0] = a[i]",
        "w[:i] = 1",
        "w[i:] = 2",
        "w[::2] = i",
        "w[1::2] = a[i]",
    ]
    body = s.random.sample(fills, s.one(1, 2, 2))
    body += nested([over(s, "j", 1, "m")], s.one("w[j] = (w[j - 1] + A[i, j]) % 7", "w[j] = A[i, j]")) * s.chance(0.6)
    body += [s.one("B[i] = w", "b[i] = w.sum()", "B[i, 1:] += w[:-1]", "b[i] = w[-1]")]
    loop = nested([over(s, "i", 0, "n")], *body, *noise(s.inner(Counter("i", "n"), loops=1)))
    return ["w = np.zeros(m, A.dtype)", *loop, *["c += w"] * s.chance(0.25)]


def driven_state(s, noise):
    drive = s.one("B @ A[i]", "B @ A[i - 1]", "C[i] @ C", "(B * A[i]).max(1)", "B @ A[p[i]]")
    body = [f"h = ({drive} + {s.one('h', 'C @ h', 'h[::-1]')}) % 3"]
    body += [s.one("z[i] = h.sum()", "C[i] = h", "A[i - 1, 0] = h[0]", "B[:, 0] = h", "s1 += h[i]")]
    body += ["if h[0] == 2:", "    break"] * s.chance(0.2) + noise(s.inner(Counter("i", "n"), loops=1))
    return ["h = a % 2", *nested([over(s, "i", 0, "n")], *body), "b += h"]


IDIOMS = (recurrence, recurrence, product, time_steps, time_steps, sweeps, masked_iteration, workspace, driven_state)
