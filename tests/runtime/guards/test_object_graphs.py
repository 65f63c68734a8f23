"""Draws objects that refer to each other, functions that read them, and changes. Calls must agree with plain Python."""

import collections
import dataclasses
import linecache
import random
import types

import numpy as np
import pytest

import ckw
from tests.traces import count_traces

NAMES = "abc"


class Plain:
    a = b = c = 1.0

    def get(self, name):
        return getattr(self, name)


class Slotted:
    __slots__ = tuple(NAMES)


@dataclasses.dataclass(eq=False)
class Record:
    a: object = 1.0
    b: object = 1.0
    c: object = 1.0


class Hidden:
    def __init__(self):
        vars(self)["table"] = {}

    def __getattr__(self, name):
        try:
            return self.table[name]
        except KeyError:
            raise AttributeError(name) from None

    def __setattr__(self, name, value):
        self.table[name] = value

    def __getitem__(self, name):
        return self.table[name]

    def __call__(self, name):
        return self[name]

    @property
    def first(self):
        return self.a


ATTRIBUTES = ["{0}.{1}", "getattr({0}, '{1}')", "getattr({0}, '{1}', 7.0)"]
ITEMS = ["{0}['{1}']", "{0}.get('{1}', 7.0)", "dict({0})['{1}']", "next(v for k, v in {0}.items() if k == '{1}')"]
POSITIONS = ["{0}[{2}]", "list({0})[{2}]", "[*{0}][{2}]", "[v for v in reversed({0})][2 - {2}]"]
# How to make each kind of object, and the ways to read one of its three parts.
KINDS = [
    (Plain, [*ATTRIBUTES, "{0}.get('{1}')", "vars({0}).get('{1}', 7.0)"]),
    (Slotted, ATTRIBUTES),
    (Record, ATTRIBUTES),
    (types.SimpleNamespace, ATTRIBUTES),
    (lambda: types.ModuleType("drawn"), ATTRIBUTES),
    (lambda: type("Drawn", (), {}), ATTRIBUTES),
    (Hidden, [*ATTRIBUTES, "{0}['{1}']", "{0}('{1}')", "{0}.first"]),
    (dict, [*ITEMS, "{{**{0}}}['{1}']"]),
    (collections.OrderedDict, ITEMS),
    (collections.UserDict, ITEMS),
    (lambda: [1.0] * 3, [*POSITIONS, "({0} + [])[{2}]", "{0}[{2}:][0]"]),
    (lambda: collections.deque([1.0] * 3), POSITIONS),
]


def total(value):
    """What a leaf counts for. A change may have put any object there."""
    if isinstance(value, np.ndarray):
        return value[1]
    return value if isinstance(value, float) else 5.0


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.arrays = [np.full(2, 2.0) for _ in range(2)]
        kinds = self.random.choices(KINDS, k=6)
        self.objects = [make() for make, _ in kinds]
        self.ways = {id(each): ways for each, (_, ways) in zip(self.objects, kinds, strict=True)}
        for each in self.objects:
            for position in range(3):
                self.put(each, position)
        self.space = {"root": self.objects[0], "total": total}

    def put(self, owner, position):
        value = self.random.choice([*self.objects, *self.arrays, 2.0, 3.0, 4.0])
        if isinstance(owner, list | collections.deque):
            owner[position] = value
        elif isinstance(owner, dict | collections.UserDict):
            owner[NAMES[position]] = value
        else:
            setattr(owner, NAMES[position], value)

    def change(self):
        match self.random.randrange(8):
            case 0:
                self.random.choice(self.arrays)[1] = self.random.choice([2, 3, 4])
            case 1:
                self.space["root"] = self.random.choice(self.objects)
            case 2:
                vars(self.random.choice([x for x in self.objects if type(x) is Plain] or [Plain()])).clear()
            case _:
                self.put(self.random.choice(self.objects), self.random.randrange(3))

    def path(self):
        text = "root"
        for _ in range(6):
            if (ways := self.ways.get(id(eval(text, self.space)))) is None:
                break
            position = self.random.randrange(3)
            text = self.random.choice(ways).format(text, NAMES[position], position)
        return text

    def reader(self, name):
        """A function with a source file, which reads along a path and then along another."""
        source = (
            "def read():\n"
            "    try:\n"
            f"        return total({self.path()}) if {self.path()} is not {self.path()} else total({self.path()})\n"
            "    except (AttributeError, LookupError, TypeError, ValueError, StopIteration):\n"
            "        return 6.0\n"
        )
        linecache.cache[name] = len(source), None, source.splitlines(True), name
        exec(compile(source, name, "exec"), self.space)
        return self.space["read"]


@pytest.mark.thorough
@pytest.mark.parametrize("seeds", [range(start, start + 50) for start in (0, 50, 100)], ids=str)
def test_calls_agree_with_python_after_any_changes(seeds):
    x, out, traces, calls = np.ones(4), np.zeros(1), 0, 0
    for seed in seeds:
        world = World(seed)
        read = world.reader(f"drawn{seed}.py")
        fused, kernel = ckw.fuse(lambda x: x * read()), ckw.kernel(lambda w, out: out.store(read(), 0))  # noqa: B023
        counted = count_traces(fused), count_traces(kernel)
        for step in range(20):
            kernel(out)
            assert fused(x)[0] == out[0] == read(), (seed, step)
            world.change()
        traces, calls = traces + sum(map(len, counted)), calls + 40
    assert traces < calls / 2, "most calls should have used an earlier trace"
