"""What a fused function stores or hands to others is real, and its writes arrive."""

import collections
import copy
import functools
import json

import numpy as np

from tests.runtime.guards.undecorated import NS, Box, X, as_undecorated


@as_undecorated
def test_lazy_momentum_local(fuse):
    state = {}

    @fuse
    def f(x):
        if "v" not in state:
            v = state["v"] = np.zeros_like(x)
        else:
            v = state["v"]
        v += x
        return x * 2.0

    for _ in range(3):
        f(X)
        yield state["v"]


@as_undecorated
def test_lazy_state_literal(fuse):
    state = {}

    @fuse
    def f(x):
        st = state.get("p")
        if st is None:
            st = state["p"] = {"m": np.zeros_like(x), "t": 0}
        st["m"] += x
        st["t"] += 1
        return x * 2.0

    for _ in range(3):
        f(X)
        yield state


@as_undecorated
def test_lazy_two_names(fuse):
    m = NS(w=None)

    @fuse
    def f(x):
        if m.w is None:
            m.w = m.tied = np.ones_like(x)
        return x * m.w

    f(X)
    yield m.w is m.tied


@as_undecorated
def test_stored_list_keeps_identity(fuse):
    m = NS()

    @fuse
    def f(x, lr):
        m.log = log = [lr]
        log.append(1)
        return x * lr

    f(X, 2.0)
    yield m.log


@as_undecorated
def test_lazy_momentum_setdefault(fuse):
    state = {}

    @fuse
    def f(x):
        v = state.setdefault("v", np.zeros_like(x))
        v += x
        return x * 2.0

    for _ in range(3):
        f(X)
        yield state["v"]


@as_undecorated
def test_defaultdict_of_arrays(fuse):
    h = collections.defaultdict(lambda: np.zeros(4, np.float32))

    @fuse
    def f(x):
        h["m"] += x
        return x * 2.0

    f(X)
    f(X)
    yield h["m"]


@as_undecorated
def test_keep_view(fuse):
    m = NS(w=np.arange(8, dtype=np.float32), v=None)

    @fuse
    def f(x):
        m.v = m.w[:4]
        return x * 2.0

    f(X)
    m.w += 1
    yield m.v


@as_undecorated
def test_sorted_items_write(fuse):
    state = {"a": {"m": X.copy(), "t": 0}}

    @fuse
    def f(x):
        for _, st in sorted(state.items()):
            st["t"] += 1
        return x * 2.0

    f(X)
    f(X)
    yield state["a"]["t"]


@as_undecorated
def test_shallow_copy_shares(fuse):
    st = {"inner": {"w": X.copy(), "t": 0}}

    @fuse
    def f(x):
        copy.copy(st)["inner"]["t"] += 1
        return x * 2.0

    f(X)
    yield st["inner"]["t"]


@as_undecorated
def test_match_write(fuse):
    state = {"m": X.copy(), "t": 0}

    @fuse
    def f(x):
        match state:
            case dict() as st:
                st["t"] += 1
        return x * 2.0

    f(X)
    f(X)
    yield state["t"]


@as_undecorated
def test_super_setitem(fuse):
    class D(dict):
        def __setitem__(self, k, v):
            super().__setitem__(k, v * 2)

    d = D()

    @fuse
    def f(x):
        d["a"] = 1
        return x * 2.0

    f(X)
    yield d


@as_undecorated
def test_setdefault_append(fuse):
    h = {}

    @fuse
    def f(x, lr):
        h.setdefault("lr", []).append(lr)
        return x * lr

    f(X, 2.0)
    f(X, 3.0)
    yield [type(v) for v in h["lr"]]


@as_undecorated
def test_nested_new_container_gets_number(fuse):
    m = NS()

    @fuse
    def f(x, lr):
        log = []
        m.state = {"log": log}
        log.append(lr)
        return x * lr

    f(X, 2.0)
    yield type(m.state["log"][0])


@as_undecorated
def test_log_of_records(fuse):
    log = []

    @fuse
    def f(x, lr):
        log.append(Box(lr))
        return x * lr

    f(X, 2.0)
    f(X, 3.0)
    yield [type(b.s) for b in log]


@as_undecorated
def test_varied_number_to_unfollowed(fuse):
    b = Box()
    g = {"log": []}
    exec("def note(v): log.append(v)", g)
    note = g["note"]

    @fuse
    def f(x):
        note(b.s)
        return x * 2.0

    for _ in range(4):
        f(X)
        b.s += 1
    yield [type(v) for v in g["log"]]


@as_undecorated
def test_exception_args(fuse):
    @fuse
    def f(x, n):
        raise ValueError(n)

    try:
        f(X, 2)
    except ValueError as e:
        yield type(e.args[0])


@as_undecorated
def test_json_of_number(fuse):
    yield fuse(lambda x, s: x * json.loads(json.dumps({"s": s}))["s"])(X, 2.0)


@as_undecorated
def test_captured_view_to_rng(fuse):
    rng, p = np.random.default_rng(0), np.zeros((2, 4), np.float32)

    @fuse
    def f(x):
        rng.random(out=p[0], dtype=np.float32)
        return x * p[0]

    for _ in range(2):
        yield f(X)
        yield p


@as_undecorated
def test_captured_dict_by_element(fuse):
    w = np.arange(1, 5, dtype=np.float32)
    f = fuse(lambda x: x * np.float32(np.sum({1: 2.0, 2: 3.0}[w[0]])))
    yield f(X).round(3)
    w += 1
    yield f(X).round(3)


@as_undecorated
def test_lazy_lambda_used_outside(fuse):
    m = NS(fn=None, w=np.full(4, 2, np.float32))

    @fuse
    def f(x):
        if m.fn is None:
            m.fn = lambda t: t * m.w
        return x * 2.0

    f(X)
    yield m.fn(X)


@as_undecorated
def test_lazy_lambda_used_inside(fuse):
    m = NS(fn=None, w=np.full(4, 2, np.float32))

    @fuse
    def f(x):
        if m.fn is None:
            m.fn = lambda t: t * m.w
        return m.fn(x)

    for _ in range(3):
        yield f(X)
        m.w += 1


@as_undecorated
def test_classproperty_counter(fuse):
    class cp:
        def __init__(self, f):
            self.f = f

        def __get__(self, o, k):
            return self.f(k)

    class C:
        n = 0.0

        @cp
        def step(k):
            k.n += 1
            return k.n

    f = fuse(lambda x: x * C.step)
    for _ in range(3):
        yield f(X)


@as_undecorated
def test_lru_miss_in_guard(fuse):
    calls = []

    @functools.lru_cache(1)
    def g(n):
        calls.append(n)
        return float(len(calls))

    f = fuse(lambda x: x * (g(1) + g(2)))
    for _ in range(3):
        yield f(X)
        yield calls


@as_undecorated
def test_live_view(fuse):
    d = {}

    @fuse
    def f(x):
        keys = d.keys()
        d["a"] = 1
        return x * (2.0 + len(keys))

    yield f(X)
