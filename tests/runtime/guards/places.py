"""Awkward places to keep a number. Each function hides a 2.0, and returns a way to read it and a way to change it."""

import collections
import contextlib
import contextvars
import dataclasses
import enum
import functools
import operator
import os
import sys
import threading
import types
import weakref

import numpy as np
import pytest

GLOBAL = 2.0
PLACES = {}


def place(function=None, *, provable=True):
    """One that is not `provable` is traced on every call."""
    if function is None:
        return functools.partial(place, provable=provable)
    PLACES[function.__name__] = function, provable
    return function


class Box:
    def __init__(self, value=2.0):
        self.value = value

    def put(self, value):
        self.value = value


def behind(kind, read):
    box = kind()
    return lambda: read(box), box.put


@place
def a_global():
    globals()["GLOBAL"] = 2.0
    return lambda: GLOBAL, functools.partial(globals().__setitem__, "GLOBAL")


@place
def a_cell():
    value = 2.0

    def change(new):
        nonlocal value
        value = new

    return lambda: value, change


@place
def a_default_argument():
    def read(value=2.0):
        return value

    return read, lambda new: setattr(read, "__defaults__", (new,))


@place
def an_object_that_refers_to_itself():
    class Model:
        def __init__(self):
            self.w, self.act = np.array([2.0]), self.scale

        def scale(self):
            return self.w[0]

    model = Model()
    return lambda: model.act(), model.w.fill


@place
def a_class_default_set_on_the_instance():
    class Settings:
        value = 2.0

    settings = Settings()
    return lambda: settings.value, functools.partial(setattr, settings, "value")


@place
def an_attribute_added_later():
    empty = types.SimpleNamespace()
    return lambda: getattr(empty, "value", 2.0), functools.partial(setattr, empty, "value")


@place
def an_attribute_that_is_tested_for():
    empty = Box()
    return lambda: empty.more if hasattr(empty, "more") else 2.0, functools.partial(setattr, empty, "more")


@place
def a_base_class():
    class Base:
        value = 2.0

        def get(self):
            return self.value

    class Derived(Base):
        def get(self):
            return super().get()

    made = Derived()
    return lambda: made.get(), functools.partial(setattr, Base, "value")


@place
def a_replaced_method():
    class Model:
        def get(self):
            return 2.0

    model = Model()
    return lambda: model.get(), lambda new: setattr(Model, "get", lambda self: new)


@place
def an_attribute_from_post_init():
    @dataclasses.dataclass
    class Settings:
        half: float

        def __post_init__(self):
            self.value = self.half * 2

    settings = Settings(1.0)
    return lambda: settings.value, functools.partial(setattr, settings, "value")


@place
def an_iter_method():
    class Items(Box):
        def __iter__(self):
            yield self.value

    return behind(Items, lambda items: sum(items))


@place
def a_getitem_method():
    class Table(Box):
        def __getitem__(self, key):
            return self.value

    return behind(Table, lambda table: table["any"])


@place
def a_getattr_method():
    class Proxy(Box):
        def __getattr__(self, name):
            return self.value

    return behind(Proxy, lambda proxy: proxy.anything)


@place
def a_property():
    class Computed(Box):
        @property
        def twice_half(self):
            return self.value / 2 * 2

    return behind(Computed, lambda box: box.twice_half)


@place
def a_descriptor():
    class Field:
        def __get__(self, instance, owner):
            return instance.value

    class Record(Box):
        field = Field()

    return behind(Record, lambda record: record.field)


@place
def a_computed_name():
    settings = types.SimpleNamespace(s0=0.0, s1=2.0)
    return lambda: sum(getattr(settings, f"s{i}") for i in range(2)), functools.partial(setattr, settings, "s1")


@place
def a_private_name():
    class Secret:
        def put(self, value):
            self.__value = value

        def get(self):
            return self.__value

    secret = Secret()
    secret.put(2.0)
    return secret.get, secret.put


@place
def a_cache():
    box = Box()

    @functools.cache
    def lookup(name):
        return box.value

    return lambda: lookup("value"), lambda new: (box.put(new), lookup.cache_clear())


@place
def a_cached_property():
    class Lazy(Box):
        @functools.cached_property
        def found(self):
            return self.value

    lazy = Lazy()
    assert lazy.found
    return lambda: lazy.found, functools.partial(setattr, lazy, "found")


@place
def a_callable_object():
    class Callable(Box):
        def __call__(self):
            return self.value

    return behind(Callable, lambda box: box())


@place
def a_method_that_calls_a_method():
    class Model(Box):
        def outer(self):
            return self.inner()

        def inner(self):
            return self.value

    return behind(Model, lambda model: model.outer())


@place
def operators():
    class Quantity(Box):
        def __rmul__(self, other):
            return other * self.value

    return behind(Quantity, lambda quantity: 1 * quantity)


@place
def a_truth_value():
    class Flag(Box):
        def __bool__(self):
            return self.value == 2

    return behind(Flag, lambda flag: 2.0 if flag else 3.0)


@place
def a_partial():
    box = Box()
    return functools.partial(lambda box: box.value, box), box.put


@place
def a_context_manager():
    box = Box()

    @contextlib.contextmanager
    def opened():
        yield box.value

    def read():
        with opened() as value:
            return value

    return read, box.put


@place
def a_decorated_helper():
    box = Box()

    def logged(function):
        @functools.wraps(function)
        def wrapper(*args, **keywords):
            return function(*args, **keywords)

        return wrapper

    return logged(lambda: box.value), box.put


@place
def a_set():
    values = {2.0}
    return lambda: max(values), lambda new: (values.clear(), values.add(new))


@place
def membership():
    names = set()
    return lambda: 3.0 if "three" in names else 2.0, lambda new: names.add("three") if new == 3 else names.clear()


@place
def a_user_dict():
    table = collections.UserDict(value=2.0)
    return lambda: table["value"], functools.partial(table.__setitem__, "value")


@place
def a_chain_map():
    table = collections.ChainMap({}, {"value": 2.0})
    return lambda: table["value"], functools.partial(table.__setitem__, "value")


@place
def a_key_that_is_an_object():
    layer = Box()
    rates = {layer: 2.0}
    return lambda: rates.get(layer), functools.partial(rates.__setitem__, layer)


@place
def a_key_that_is_an_arrays_id():
    layer = Box(np.ones(3))
    rates = {id(layer.value): 2.0}
    return lambda: rates.get(id(layer.value)), functools.partial(rates.__setitem__, id(layer.value))


@place
def a_long_list():
    values = [0.0] * 20_000 + [2.0]
    return lambda: sum(values), functools.partial(values.__setitem__, -1)


@place
def modules_nested_eight_deep():
    outer = inner = types.ModuleType("level")
    for _ in range(7):
        inner.below = inner = types.ModuleType("level")
    inner.value = 2.0
    return lambda: outer.below.below.below.below.below.below.below.value, functools.partial(setattr, inner, "value")


@place
def an_import_inside():
    def read():
        from tests.runtime.guards.places import GLOBAL

        return GLOBAL

    assert __name__ in sys.modules
    return read, a_global()[1]


@place
def an_enumeration():
    kinds = enum.Enum("Kind", {"TWO": 2.0, "THREE": 3.0})
    box = Box(kinds.TWO)
    return lambda: box.value.value, lambda new: box.put(kinds(new))


@place
def a_pattern():
    box = Box("two")

    def read():
        match box.value:
            case "two":
                return 2.0
        return 3.0

    return read, lambda new: box.put("two" if new == 2 else "three")


@place
def an_attribute_named_random():
    settings = types.SimpleNamespace(random=2.0, time=0.0)
    return lambda: settings.random + settings.time, functools.partial(setattr, settings, "random")


@place
def the_values_of_an_array():
    table = np.array([0.0, 2.0])
    return lambda: float(table.max()), functools.partial(table.__setitem__, 1)


@place
def thread_local_state():
    local = threading.local()
    local.value = 2.0
    return lambda: local.value, functools.partial(setattr, local, "value")


@place
def an_attrgetter():
    box, get = Box(), operator.attrgetter("value")
    return lambda: get(box), box.put


@place(provable=False)
def a_weak_reference():
    box = Box()
    reference = weakref.ref(box)
    return lambda: reference().value, box.put


@place(provable=False)
def a_context_variable():
    variable = contextvars.ContextVar("value", default=2.0)
    return lambda: variable.get(), variable.set


@place(provable=False)
def the_environment():
    os.environ["CKW_TEST_VALUE"] = "2.0"
    return lambda: float(os.environ["CKW_TEST_VALUE"]), lambda new: os.environ.update(CKW_TEST_VALUE=str(new))


@place(provable=False)
def a_function_with_no_source():
    box = Box()
    return eval("lambda: box.value", {"box": box}), box.put


@place(provable=False)
def a_data_frame():
    frame = pytest.importorskip("pandas").DataFrame({"value": [2.0]})
    return lambda: float(frame["value"].sum()), functools.partial(frame.loc.__setitem__, (0, "value"))


@place(provable=False)
def a_tensor():
    tensor = pytest.importorskip("torch").tensor([2.0])
    return lambda: tensor.item(), tensor.fill_


@place(provable=False)
def a_sparse_matrix():
    matrix = pytest.importorskip("scipy.sparse").csr_array([[0, 2.0]])
    return lambda: float(matrix.sum()), matrix.data.fill
