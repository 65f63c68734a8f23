"""Programs that say exactly which steps they are. Each is a function that `InNumPy` runs, or `AsSteps` writes down."""

import contextlib
import itertools

import numpy as np

import ckw
from ckw.fusion import graph
from ckw.fusion.graph import MapFunction, MicroOp
from ckw.fusion.graph.computation import Computation
from ckw.fusion.graph.indices import Data, as_index, axes
from ckw.fusion.graph.scatters import ADD, coordinate, scatter
from ckw.fusion.graph.shapes import c_strides
from ckw.fusion.graph.steps import Assign, Branch, Check, FailedError, Leave, Let, Repeat, Scope
from ckw.fusion.jit.compile import Compiled
from ckw.ir.local_sizes import LocalSizes
from ckw.ir.sizes import Assumptions, Symbol, Symbolic, symbolic
from ckw.runtime.values.forms import Form


class _Left(Exception):
    pass


class InNumPy:
    def var(self, value):
        return np.array(value)

    def range(self, *bounds):
        return range(*bounds) if bounds else itertools.count()

    def when(self, condition):
        return range(bool(condition))

    def let(self, value, most=None):
        return int(value)

    def check(self, wrong, number):
        if wrong:
            raise FailedError(number)

    @contextlib.contextmanager
    def scope(self):
        try:
            yield (label := object())
        except _Left as left:
            if left.args[0] is not label:
                raise

    def add_at(self, target, places, values):
        np.add.at(target, places, values.copy())

    def leave(self, label):
        raise _Left(label)


def _node(value, like=np.int64):
    if isinstance(value, Symbolic):
        return graph.cast(graph.make(MicroOp.INDEX, graph.INT64, (), indices=[as_index(value)]), np.dtype(like))
    return value.node if isinstance(value, Value) else graph.const(value, np.dtype(like))


class Value(np.lib.mixins.NDArrayOperatorsMixin):
    """Unlike NumPy's views, it means what its variables hold when it is used."""

    def __init__(self, maker, node):
        self.maker, self.node, self.shape, self.dtype = maker, node, node.shape, node.dtype

    def __array_ufunc__(self, ufunc, method, *operands, out=None):
        if ufunc is np.matmul:
            a, b = operands
            return (a[:, None] * b if len(b.shape) > len(a.shape) else a * b).sum(-len(b.shape))
        dtype = ufunc(*[np.ones(1, self.dtype)] * len(operands)).dtype
        return Value(self.maker, graph.apply(MapFunction(ufunc), dtype, *(_node(x, self.dtype) for x in operands)))

    def __add__(self, other):
        return np.add(self, Value(self.maker, _node(other, self.dtype)))

    def sum(self, axis=None):
        over = range(len(self.shape)) if axis is None else [axis % len(self.shape)]
        return Value(self.maker, graph.reduce("sum", self.node, over))

    def max(self):
        return Value(self.maker, graph.reduce("max", self.node, range(len(self.shape))))

    def _part(self, key):
        key = [*key] if isinstance(key, tuple) else [key] * (key is not ...)
        sizes, parts, shape = iter(self.shape), [], []
        for each in key + [slice(None)] * (len(self.shape) - sum(x is not None for x in key)):
            if each is None:
                shape.append(1)
            elif not isinstance(each, slice):
                parts.append((as_index(Data(each.node) if isinstance(each, Value) else each), 0, next(sizes)))
            else:
                size, step = next(sizes), each.step or 1
                start, stop = 0 if each.start is None else each.start, size if each.stop is None else each.stop
                stop += size if isinstance(stop, int) and stop < 0 else 0
                parts.append((as_index(start if step > 0 else size - 1), step, len(shape)))
                shape.append((stop - start + abs(step) - 1) // abs(step))
        return tuple(shape), tuple(x + axes(tuple(shape))[axis] * step if step else x for x, step, axis in parts)

    def __getitem__(self, key):
        return Value(self.maker, graph.reindex(self.node, *self._part(key)))

    def __setitem__(self, key, value):
        shape, at = self._part(key)
        self.maker.steps.append(Assign(self.node, graph.broadcast(_node(value, self.dtype), shape), at or None))


class AsSteps:
    def __init__(self, local):
        self.steps, self.variables, self._local, self._numbers = [], [], local, itertools.count()

    def var(self, value):
        node = _node(value, np.asarray(0 if isinstance(value, Value) else value).dtype)
        place = graph.Input(100 + len(self.variables), c_strides(node.shape))
        self.variables.append(graph.make(MicroOp.INPUT, node.dtype, node.shape, arg=place))
        self.steps.append(Assign(self.variables[-1], node))
        return Value(self, self.variables[-1])

    @contextlib.contextmanager
    def _block(self, make):
        outer, self.steps = self.steps, []
        yield
        self.steps = [*outer, make(tuple(self.steps))]

    def range(self, *bounds):
        start, stop = (0, *bounds)[-2:] if bounds else (0, None)
        count, counter = None if stop is None else stop - start, Symbol(f"k{next(self._numbers)}", 0)
        with self._block(lambda body: Repeat(counter, count, body)):
            yield self._local.declare(counter, None if count is None else count - 1, 1) + start

    def when(self, condition):
        with self._block(lambda body: Branch(condition.node, body)):
            yield

    def let(self, value, most=None):
        self.steps.append(Let(symbol := Symbol(f"s{next(self._numbers)}", 0), as_index(Data(value.node)), most))
        return self._local.declare(symbol, most, 1)

    def check(self, wrong, number):
        self.steps.append(Check(wrong.node, number))

    @contextlib.contextmanager
    def scope(self):
        with self._block(lambda body: Scope(label, body)):
            yield (label := next(self._numbers))

    def add_at(self, target, places, values):
        self.steps.append(Assign(target.node, scatter(target.node, values.node, [coordinate(places.node)], ADD)))

    def leave(self, label):
        self.steps.append(Leave(label))


def computation(program, arrays, dynamic=False):
    """And the values that it takes. If it is `dynamic`, each length is a symbol, which may be 0."""
    lengths = {size: Symbol(f"n{at}", 0) for at, size in enumerate({x for a in arrays for x in a.shape if dynamic})}
    shapes = [tuple(symbolic(lengths[size]) if dynamic else size for size in each.shape) for each in arrays]
    forms = tuple(Form(np.ndarray, x.dtype, shape, c_strides(shape)) for x, shape in zip(arrays, shapes, strict=True))
    inputs = tuple(
        graph.make(MicroOp.INPUT, x.dtype, x.shape, arg=graph.Input(at, x.strides)) for at, x in enumerate(forms)
    )
    with Assumptions({symbol: size for size, symbol in lengths.items()}) as assumptions:
        assumptions.local = LocalSizes()
        maker = AsSteps(assumptions.local)
        results = tuple(each.node for each in program(maker, *(Value(maker, node) for node in inputs)) or ())
    names = (*(f"x{at}" for at in range(len(inputs))), *(f"out{at}" for at in range(len(results))))
    steps = {"symbols": (*lengths.values(),), "steps": (*maker.steps,), "variables": (*maker.variables,)}
    return Computation(program.__name__, names, inputs, forms, results, **steps), [*arrays, *lengths]


def agrees(program, *arrays, dynamic=False, code=Compiled):
    """Returns the plan of its kernel."""
    own = [each.copy() for each in arrays]
    expected = program(InNumPy(), *own) or ()
    work, values = computation(program, [each.copy() for each in arrays], dynamic)
    results = (compiled := code(work, {})).run(ckw.context(), values)
    for got, wanted in zip([*results, *values[: len(own)]], [*expected, *own], strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4 if got.dtype == np.float32 else 1e-9, atol=1e-11, strict=True)
    return compiled.plan
