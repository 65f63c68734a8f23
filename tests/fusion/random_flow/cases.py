"""A random program with its calls, and the proof that it has one right answer.

NumPy runs each call under a watch, which sees every value. All must be small multiples of a quarter. Sums and products
are then exact in any order, so that no rounding can flip a branch.
"""

import ast
import functools
import itertools
import linecache
import re
import warnings
from dataclasses import dataclass, replace
from random import Random

import numpy as np

from tests.fusion.random_flow import statements
from tests.fusion.random_flow.expressions import COMPLEX, INT, REAL
from tests.fusion.random_flow.pretences import PRETENCES

ERRORS = (IndexError, ValueError, ZeroDivisionError)
DTYPES = {
    INT: ["int64", "int64", "int32"],
    REAL: ["float64", "float64", "float32"],
    COMPLEX: ["complex128", "complex64"],
}
_files = itertools.count()


@dataclass(frozen=True)
class Reach:
    """The sizes to draw from, and how many values a call may compute."""

    sizes: tuple[int, ...]
    fuel: int


SHORT = Reach((2, 3, 4, 5, 6, 8, 8, 9), 900)  # For the interpreter, whose every step is slow.
LONG = Reach((2, 3, 5, 8, 9, 16, 17, 21, 33, 40, 70), 30_000)


@dataclass(frozen=True)
class Call:
    """`layout` seeds what a program's calls share, such as strides and overlaps, and `data` their values."""

    dtypes: tuple[str, ...]
    layout: int
    n: int
    m: int
    data: int

    def arguments(self):
        random, rng, n, m = Random(self.layout), np.random.default_rng(self.data), self.n, self.m

        def array(dtype, shape):
            step = random.choice([1] * 12 + [-1, 2])
            values = rng.integers(-3, 5, (*shape[:-1], shape[-1] * abs(step))).astype(dtype)
            values += 1j * rng.integers(-2, 3, values.shape) if values.dtype.kind == "c" else 0
            return np.asarray(values, order=random.choice("CCCCCF"))[..., ::step]

        a, b, c, *matrices = map(array, self.dtypes, [(n,), (n,), (m,), (n, m), (n, m), (n, n)])
        if a.dtype == b.dtype and random.random() < 0.12:
            both = array(a.dtype, (n + 1,))
            a, b = random.choice([(a, a), (a, a[::-1]), (both[1:], both[:-1])])
            b.flags.writeable = a is b  # A launch refuses two written arrays that overlap.
        low, high = random.choice([(0, n), (0, n), (-n, n), (-n, n), (0, n + 1)])
        indices = rng.permutation(n) if random.random() < 0.2 else rng.integers(low, high, n)
        bounds = np.sort(rng.integers(0, n + 1, n + 1))
        return [a, b, c, *matrices, array("int64", (n,)), indices, bounds, int(rng.integers(-1, 4))]


@dataclass(frozen=True)
class Case:
    source: str
    calls: tuple[Call, ...]
    fuel: int
    pretence: str = "none"

    def function(self):
        """With its source where `inspect` finds it."""
        name, space = f"<random program {next(_files)}>", {"np": np, "__name__": __name__}
        linecache.cache[name] = (len(self.source), None, f"{self.source}\n".splitlines(keepends=True), name)
        exec(compile(self.source, name, "exec"), space)
        return space["f"]

    def __str__(self):
        return "\n".join([self.source, *(f"# {call}" for call in self.calls), f"# {self.pretence=}"])


class UnfitError(Exception):
    """The call takes too long, or its result depends on rounding or on the platform."""


@dataclass(frozen=True)
class _Written:
    """Between two lines that cross, such as a row and a column, NumPy may read an element that it has just written."""

    array: np.ndarray

    def __setitem__(self, key, value):
        if isinstance(value, np.ndarray) and value.ndim and np.may_share_memory(self.array, value):
            part = self.array[key]
            cross = part.ndim == 1 and part.strides != value.strides[-1:] and part.strides[0] * value.strides[-1] > 0
            if cross and np.shares_memory(part, value):
                raise UnfitError
        self.array[key] = value


class _Watched(ast.NodeTransformer):
    def visit_BinOp(self, node):
        return ast.Call(ast.Name("watch", ast.Load()), [self.generic_visit(node)], [])

    visit_Call = visit_Compare = visit_BinOp

    def visit_AugAssign(self, node):
        root = node.target
        while not isinstance(root, ast.Name):
            root = root.func if isinstance(root, ast.Call) else root.value
        return [self.generic_visit(node), ast.parse(f"watch({root.id})").body[0]]

    def visit_Assign(self, node):
        for each in ast.walk(self.generic_visit(node)):
            if isinstance(each, ast.Subscript) and isinstance(each.ctx, ast.Store):
                each.value = ast.Call(ast.Name("Written", ast.Load()), [each.value], [])
        return node

    def visit_While(self, node):
        node.test = ast.Call(ast.Name("watch", ast.Load()), [node.test], [])
        return self.generic_visit(node)


@functools.lru_cache(4)
def _watched(source):
    return compile(ast.fix_missing_locations(_Watched().visit(ast.parse(source))), "<watched>", "exec")


def raises(source, call, fuel):
    """Whether NumPy raises one of the errors that are compared. Raises `UnfitError` if nothing can be compared."""
    ticks = itertools.count()

    def watch(value):
        if next(ticks) > fuel:
            raise UnfitError
        if isinstance(value, np.ndarray):
            fits = value.dtype == bool or abs(value).max(initial=0) < 500
            fits = fits and (value.dtype.kind not in "fc" or (np.rint(value * 4) == value * 4).all())
        else:
            numeric = isinstance(value, int | float | complex | np.number)
            fits = not numeric or (abs(value) < 500 and value.real * 4 % 1 == 0 and value.imag * 4 % 1 == 0)
        if not fits:
            raise UnfitError
        return value

    space = {"np": np, "watch": watch, "Written": _Written}
    try:
        with warnings.catch_warnings(action="error"):
            exec(_watched(source), space)
            space["f"](*call.arguments())
    except ERRORS as error:
        if "read-only" in str(error):
            raise UnfitError from error
        return True
    except (TypeError, NameError, AttributeError, OverflowError, SyntaxError, Warning) as error:
        raise UnfitError from error
    return False


def is_fit(source, call, fuel):
    try:
        raises(source, call, fuel)
    except UnfitError:
        return False
    return True


def case(seed, reach=SHORT):
    """Its later calls have other values, and mostly other sizes. About one first call in ten raises."""
    random = Random(seed)
    while True:
        most, single = random.choices([INT, REAL, COMPLEX], [1, 7, 1.5])[0], random.random()
        kinds = [random.choice([most, most, most, random.randint(0, most)]) for _ in range(6)]
        dtypes = tuple(Random(single if single < 0.7 else random.random()).choice(DTYPES[kind]) for kind in kinds)
        source = statements.source(random, kinds)
        if not re.search(r"^    (for|while) ", source, re.MULTILINE) and random.random() < 0.7:
            continue
        first = Call(dtypes, random.getrandbits(16), *random.choices(reach.sizes, k=2), random.getrandbits(16))
        try:
            if not raises(source, first, reach.fuel) or random.random() < 0.5:
                break
        except UnfitError:
            continue
    calls = [first]
    for _ in range(random.choice([0, 0, 1, 1, 2])):
        n, m = random.choices((1, *reach.sizes), k=2) if random.random() < 0.75 else (first.n, first.m)
        later = replace(first, n=n, m=m, data=random.getrandbits(16))
        calls += [later] if is_fit(source, later, reach.fuel) else []
    return Case(source, tuple(calls), reach.fuel, random.choices([*PRETENCES], [2, 2, 4, 2])[0])
