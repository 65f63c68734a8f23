"""Python means the same inside a fused function, in its corners too."""

import abc
import collections
import copy
import dataclasses
import enum
import functools
import itertools
import operator
import typing

import pytest

import ckw
from tests.runtime.guards.undecorated import NS, Box, X, as_undecorated, double, triple
from tests.traces import count_traces


@as_undecorated
def test_bound_methods_equal(fuse):
    class M:
        def __init__(self):
            self.act = self.relu

        def relu(self):
            pass

    m = M()
    yield fuse(lambda x: x * (2.0 if m.act == m.relu else 3.0))(X)


@as_undecorated
def test_index_of_function(fuse):
    acts = [double, triple]
    yield fuse(lambda x: x * (2.0 + acts.index(triple)))(X)


@as_undecorated
def test_match_function_value(fuse):
    acts = NS(double=double, now=double)

    @fuse
    def f(x):
        match acts.now:
            case acts.double:
                return x * 2.0
        return x * 3.0

    yield f(X)


@as_undecorated
def test_super_contains_and_len(fuse):
    class L(list):
        def __len__(self):
            return super().__len__() + 1

    d = L([1])
    yield fuse(lambda x: x * float(len(d)))(X)


@as_undecorated
def test_enum_property(fuse):
    table = {"A": 2.0}

    class E(enum.Enum):
        A = 1

        @property
        def s(self):
            return table[self.name]

    f = fuse(lambda x, e: x * e.s)
    yield f(X, E.A)
    table["A"] = 3.0
    yield f(X, E.A)


@as_undecorated
def test_enum_mutable_value(fuse):
    class E(enum.Enum):
        A = {"s": 2.0}  # noqa: RUF012

    f = fuse(lambda x: x * E.A.value["s"])
    yield f(X)
    E.A.value["s"] = 3.0
    yield f(X)


@as_undecorated
def test_enum_call_operator(fuse):
    b = Box()

    class E(enum.Enum):
        A = 1

        def __mul__(self, x):
            return x * b.s

    f = fuse(lambda x: E.A * x)
    yield f(X)
    b.s = 3.0
    yield f(X)


@as_undecorated
def test_exception_attribute(fuse):
    b = Box()

    class Stop(Exception):
        @property
        def s(self):
            return b.s

    f = fuse(lambda x: x * Stop().s)
    yield f(X)
    b.s = 3.0
    yield f(X)


@as_undecorated
def test_metaclass_registry(fuse):
    class Meta(type):
        def __getitem__(cls, k):
            return cls.table[k]

    class R(metaclass=Meta):
        table = {"act": double}  # noqa: RUF012

    f = fuse(lambda x: R["act"](x))
    yield f(X)
    R.table["act"] = triple
    yield f(X)


@as_undecorated
def test_class_getitem_registry(fuse):
    class R:
        table = {"s": 2.0}  # noqa: RUF012

        def __class_getitem__(cls, k):
            return cls.table[k]

    f = fuse(lambda x: x * R["s"])
    yield f(X)
    R.table["s"] = 3.0
    yield f(X)


@as_undecorated
def test_copy_of_dataclass_with_post_init_attribute(fuse):
    @dataclasses.dataclass
    class C:
        n: int = 1

        def __post_init__(self):
            self.s = 2.0

    c = C()
    f = fuse(lambda x: x * copy.copy(c).s)
    yield f(X)
    c.s = 3.0
    yield f(X)


@as_undecorated
def test_namedtuple_default_object(fuse):
    shared = {"s": 2.0}

    class C(typing.NamedTuple):
        b: dict = shared

    f = fuse(lambda x: x * C().b["s"])
    yield f(X)
    shared["s"] = 3.0
    yield f(X)


@as_undecorated
def test_slots_dataclass_default(fuse):
    b = Box()

    @dataclasses.dataclass(slots=True)
    class C:
        b_: Box = b

    f = fuse(lambda x: x * C().b_.s)
    yield f(X)
    b.s = 3.0
    yield f(X)


@as_undecorated
def test_defaultdict_from_captured(fuse):
    d = {"s": 2.0}
    f = fuse(lambda x: x * collections.defaultdict(float, d)["s"])
    yield f(X)
    d["s"] = 3.0
    yield f(X)


@as_undecorated
def test_nondata_descriptor_overridden(fuse):
    class Default:
        def __get__(self, o, k):
            return 2.0

    class C:
        s = Default()

    c = C()
    f = fuse(lambda x: x * c.s)
    yield f(X)
    c.s = 3.0
    yield f(X)


@as_undecorated
def test_super_mixin_inserted(fuse):
    class A:
        def g(self):
            return 2.0

    class B(A):
        pass

    class C(B):
        def g(self):
            return super().g()

    c = C()
    f = fuse(lambda x: x * c.g())
    yield f(X)
    B.g = lambda self: 3.0
    yield f(X)


@as_undecorated
def test_super_staticmethod_patched(fuse):
    class A:
        @staticmethod
        def g():
            return 2.0

    class C(A):
        def h(self):
            return super().g()

    c = C()
    f = fuse(lambda x: x * c.h())
    yield f(X)
    A.g = staticmethod(lambda: 3.0)
    yield f(X)


@as_undecorated
def test_class_default_added_for_new_object(fuse):
    class C:
        pass

    f = fuse(lambda x: x * getattr(C(), "s", 2.0))
    yield f(X)
    C.s = 3.0
    yield f(X)


@as_undecorated
def test_protocol_isinstance(fuse):
    class A(abc.ABC):  # noqa: B024
        pass

    f = fuse(lambda x: x * (2.0 if isinstance(Box(), A) else 3.0))
    yield f(X)
    A.register(Box)
    yield f(X)


@as_undecorated
def test_deque_maxlen(fuse):
    m = NS(q=collections.deque([1.0], 2))
    f = fuse(lambda x: x * float(m.q.maxlen))
    yield f(X)
    m.q = collections.deque([1.0], 3)
    yield f(X)


@as_undecorated
def test_deque_copy_keeps_maxlen(fuse):
    q = collections.deque([1.0, 2.0], 2)

    @fuse
    def f(x):
        r = q + collections.deque([3.0])
        return x * sum(r)

    yield f(X)


@as_undecorated
def test_defaultdict_copy(fuse):
    d = collections.defaultdict(lambda: 2.0)
    yield fuse(lambda x: x * d.copy()["s"])(X)


@as_undecorated
def test_dotdict(fuse):
    class D(dict):
        __getattr__ = dict.__getitem__

    d = D(s=2.0)
    f = fuse(lambda x: x * d.s)
    yield f(X)
    d["s"] = 3.0
    yield f(X)


@as_undecorated
def test_keyword_named_o(fuse):
    yield fuse(lambda x: x * NS(q=1.0, o=2.0).o)(X)


@as_undecorated
def test_iter_of_iterator_class(fuse):
    class It:
        def __init__(self):
            self.i = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.i += 1
            if self.i > 2:
                raise StopIteration
            return X * 2

    @fuse
    def f(x):
        for w in It():
            x = x * w
        return x

    yield f(X)


@dataclasses.dataclass
class Checked:
    s: float

    def __post_init__(self):
        self.s *= 2


TABLE, BOXES, cached = {"a": 2.0, "b": 1.0}, {"b": Box(3.0), "a": Box()}, functools.cache(lambda n: 2.0)


@pytest.mark.parametrize(
    "read",
    [
        lambda: Checked(1.0).s,
        lambda: sorted(BOXES.items())[0][1].s,
        lambda: TABLE[max(TABLE, key=TABLE.get)],
        lambda: min(BOXES.values(), key=operator.attrgetter("s")).s,
        lambda: cached(n=1),
        lambda: next(itertools.chain.from_iterable([TABLE.values()])),
        lambda: next(itertools.accumulate(TABLE.values())),
        lambda: dict.fromkeys("a", 2.0)["a"],
    ],
)
def test_pure_code_is_traced_once(read):
    fused = ckw.fuse(lambda x: x * read())
    traces = count_traces(fused)
    assert [fused(X)[0], fused(X)[0], len(traces)] == [2, 2, 1]
