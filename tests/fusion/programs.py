"""Random NumPy programs, as source text so that a failure can be read and pasted.

Results must be equal to NumPy's. Elementwise arithmetic rounds as NumPy's does, so it takes any values. Sums take only
small whole numbers, on which they are exact in any order.
"""

import warnings
from random import Random

import numpy as np

from tests.fusion.agree import twin

DTYPES = ["float32"] * 5 + ["float64", "float16", "int32", "int64", "int8", "uint8", "uint16", "bool"]
SIZES = [1, 2, 3, 3, 4, 5, 7, 8, 16, 17, 31, 33, 64, 70, 130, 257, 1030]
MAX_ELEMENTS = 150_000
LIMITS = {"float16": 2**10, "float32": 2**23, "float64": 2**52}
SPACE = {"np": np, "window": np.lib.stride_tricks.sliding_window_view}


def argument(seed, shape):
    """Any dtype, in any order, perhaps reversed, with gaps, or broadcast. Those follow from the seed and the rank."""
    random = Random(seed)
    order = random.sample(range(len(shape)), len(shape)) if random.random() < 0.3 else list(range(len(shape)))
    steps = [random.choice([1] * 9 + [-1, 2, -3]) for _ in shape]
    sizes = [shape[axis] * abs(steps[axis]) + (random.random() < 0.1) for axis in order]
    whole = np.random.default_rng(random.getrandbits(32)).integers(-3, 4, sizes).astype(random.choice(DTYPES))
    view = whole.transpose(np.argsort(order))[*(slice(None, None, step) for step in steps), ...]
    view = view[*(slice(size) for size in shape), ...]
    return np.broadcast_to(view[:1], shape) if shape and random.random() < 0.05 else view


def subscript(random, shape, length):
    def part(size):
        start, stop = sorted(random.randint(0, size) for _ in range(2))
        choices = [":", ":", "1:", ":-1", "::-1", "::2", "1::3", f"{start}:{stop}", f"{stop}:{start}:-2", "None, :"]
        choices += [f":{length}", f"{length} // 2:", f"-{length} // 3:", f"{length} - 1"]
        return random.choice([*choices, str(random.randrange(-size, size))] if size else choices)

    parts = [part(size) for size in shape]
    return (
        ", ".join(parts[: random.randint(1, len(parts))] if random.random() < 0.7 else ["...", parts[-1]])
        if parts
        else "..."
    )


def reshaped(random, shape):
    sizes = list(shape) or [1]
    at = random.randrange(len(sizes))
    factor = random.choice([each for each in (1, 2, 3, 4, 5, 8) if sizes[at] % each == 0])
    split = [*sizes[:at], sizes[at] // factor, factor, *sizes[at + 1 :]]
    return random.choice([split, [*sizes[:at], -1], sizes[::-1], [-1]])


def statement(random, values, name):
    """One line, which NumPy may yet refuse."""
    names = list(values)
    a, b, c = (random.choice(names[-2:] if random.random() < 0.6 else names) for _ in range(3))
    shape = np.shape(values[a])
    axis = random.randrange(-len(shape), len(shape)) if shape else None
    axes = random.choice([axis, axis, -1, None, tuple(x for x in range(len(shape)) if random.random() < 0.5)])
    keep, other = random.random() < 0.5, random.choice([b, b, b, "2", "-1.0", "np.float32(3)"])
    reduction = random.choice(["sum", "sum", "sum", "max", "min", "any", "all"])
    widths = [(random.randint(0, 3), random.randint(0, 3)) for _ in shape]
    length = f"np.shape({random.choice([a, b])})[{random.choice([0, -1])}]"
    key = subscript(random, shape, length)
    size = shape[axis] if shape else 1
    expressions = [
        *(f"{a} {sign} {other}" for sign in ("+", "-", "*", "<", "==", "//", "%", "&")),
        f"{a} * 0.3 + {other}",
        f"{a} / 7 * {b} - {c} * 1.1",
        f"np.sqrt(abs({a} * 0.7)) * {other} + {a} ** 2",
        f"{a} / (abs({b}) + 0.1)",
        f"np.{random.choice(['maximum', 'minimum', 'logical_or'])}({a}, {other})",
        f"np.{random.choice(['abs', 'negative', 'sign', 'square', 'floor', 'copy', 'ones_like'])}({a})",
        f"np.where({a} > 0, {other}, {c})",
        f"np.clip({a}, -1, {other})",
        f"np.floor(np.exp(np.sign({a}).astype('f4')) * 3)",
        f"{a}.astype('{random.choice(DTYPES)}')",
        *[f"{a}.{reduction}({axes}, keepdims={keep})"] * 3,
        *[f"{a} - {a}.{reduction}({axes}, keepdims=True)"] * 3,
        f"np.sign({a}).prod({axes})",
        f"{a}.{random.choice(['argmax', 'argmin'])}({random.choice([axis, None])}, keepdims={keep})",
        *[f"{a}[{key}]"] * 3,
        f"{a}.transpose({random.sample(range(len(shape)), len(shape))})",
        f"{a}.T.copy()",
        *[f"{a}.reshape({reshaped(random, shape)})"] * 2,
        f"{a}.reshape({length}, -1)",
        f"{a}.ravel({random.choice('CFA')!r})",
        f"np.broadcast_to({a}, ({length}, *{a}.shape))",
        f"np.diagonal({a}, {random.choice([0, 1, -2, f'{length} // 2'])})",
        f"np.array_split({a}, 3, {axis})[{random.randrange(3)}]",
        f"np.roll({a}, {length} // 3, {axis})",
        f"{a} * {length}",
        f"np.flip({a}, {axis})",
        f"np.roll({a}, {random.randint(-9, 9)}, {axis})",
        f"np.repeat({a}, {random.randint(1, 3)}, {axis})",
        f"np.tile({a}, 2)",
        f"np.tril({a}, {random.randint(-2, 2)})",
        f"np.pad({a}, {widths}, {random.choice(['constant', 'edge', 'reflect', 'wrap', 'symmetric'])!r})",
        f"np.concatenate([{a}, {b}, {a}[{key}]][:{random.randint(2, 3)}], {axis})",
        f"np.stack([{a}, {b}, {c}], {axis})",
        f"window({a}, {random.randint(1, 6)}, {axis})",
        f"np.outer({a}, {b})",
        f"{a} @ {b}{random.choice(['', '.T'])}",
        f"np.einsum('...i,...i', {a}, {b})",
        f"np.take({a}, {[random.randrange(-size, size) for _ in range(5 if size else 0)]}, {axis})",
        f"np.take_along_axis({a}, {b}.astype('i4') % {size} - {random.choice([0, size])}, {axis})",
    ]
    writes = [
        f"{a}[{key}] = {other}",
        f"{a}[{key}] += {b}[{key}]",
        f"{a} *= {other}",
        f"{a}.reshape({reshaped(random, shape)})[::2] = 1",
        f"{a}[1:] -= {a}[:-1]",
        f"{a}[{b} > 1] = 0",
    ]
    return random.choice(writes) if random.random() < 0.12 else f"{name} = {random.choice(expressions)}"


def modest(value):
    """Whether it is small enough, in size and in its values, for exact sums and for casts to integers."""
    value = np.asarray(value)
    if value.size > MAX_ELEMENTS or value.ndim > 5:
        return False
    limit = LIMITS.get(value.dtype.name, 2**40)
    return bool(abs(value.astype(float)).max(initial=0) < limit)


def run(lines, arguments):
    """The values after these lines."""
    values = {f"x{at}": twin(each) for at, each in enumerate(arguments)}
    with warnings.catch_warnings(action="error"):
        exec("\n".join(lines), dict(SPACE), values)
    return values


def safe(line, values):
    """Leaves out what NumPy itself leaves to the platform, and what would take too much memory."""
    used = [np.asarray(value) for name, value in values.items() if name in line]
    floats = [each for each in used if each.dtype.kind == "f"]
    sums = any(word in line for word in ("sum", "@", "einsum"))
    products = 2 if "@" in line or "einsum" in line else 1
    limit = min((LIMITS[each.dtype.name] for each in floats), default=np.inf)
    if sums and any((each != np.floor(each)).any() for each in floats):
        return False
    if sums and any((abs(each.astype(float)) ** products).sum() >= limit for each in used):
        return False
    if ("astype" in line or "] = " in line) and any(
        each.size and (each.min() < 0 or each.max() > 127) for each in floats
    ):
        return "astype('f" in line or (
            "astype('i4')" in line and all(float(abs(each).max(initial=0)) < 2**20 for each in floats)
        )
    return np.prod([float(each.size) for each in used]) < 1e7 or not any(word in line for word in ("outer", "@"))


def comparable(lines, arguments):
    """Whether each line is safe and modest, up to one that NumPy refuses."""
    for count, line in enumerate(lines):
        if not safe(line, run(lines[:count], arguments)):
            return False
        try:
            if not all(map(modest, run(lines[: count + 1], arguments).values())):
                return False
        except (ValueError, IndexError):
            return "take" not in line  # Indices in an array are checked last.
        except (TypeError, OverflowError, MemoryError, Warning):
            return False
    return True


def resized(random, shapes, count):
    """Other shapes, of which the second has a 1. Sizes that were equal mostly stay so."""
    sizes = sorted({size for shape in shapes for size in shape} - {1})
    for number in range(count):
        new = {
            size: random.choice([size, size + 1, random.choice(SIZES[:12]), random.choice(SIZES[:12])])
            for size in sizes
        }
        new |= {random.choice(sizes): 1} if sizes and number == 1 else {}
        yield [[new.get(size, 1) if random.random() < 0.97 else 1 for size in shape] for shape in shapes]


def program(random, others=0):
    """The source of `f`, its arguments, and up to so many lists of arguments of other sizes, which NumPy may refuse."""
    shape = [random.choice(SIZES) for _ in range(random.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 4]))]
    while np.prod(shape) > MAX_ELEMENTS:
        shape[random.randrange(len(shape))] = random.choice(SIZES[:8])
    shapes = [shape, shape, shape[1:], [random.choice([1, size]) for size in shape], shape[::-1]]
    shapes = [shape, *random.sample(shapes, random.randint(0, 2))]
    seeds = [random.getrandbits(32) for _ in shapes]
    arguments = [*map(argument, seeds, shapes)]
    lines, length = [], random.randint(2, 9)
    values = run(lines, arguments)
    for _ in range(60):
        line = statement(random, values, f"v{len(lines)}")
        try:
            if (
                len(lines) < length
                and safe(line, values)
                and all(map(modest, (after := run([*lines, line], arguments)).values()))
            ):
                lines, values = [*lines, line], after
        except (ValueError, TypeError, IndexError, OverflowError, MemoryError, Warning):
            pass
    names = list(values)
    returned = ", ".join(dict.fromkeys([names[-1], *random.sample(names, min(len(names), random.randint(0, 3)))]))
    heading = f"def f({', '.join(names[: len(arguments)])}):"
    calls = [[*map(argument, seeds, each)] for each in resized(random, shapes, others)]
    calls = [each for each in calls if all(map(modest, each)) and comparable(lines, each)]
    return "\n    ".join([heading, *lines, f"return {returned},"]), arguments, *calls


def function(source):
    space = dict(SPACE)
    exec(source, space)
    return space["f"]
