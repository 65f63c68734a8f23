"""Checks and times one program. It runs in a process of its own, so that its first call is cold."""

import json
import statistics
import sys
import time

import numpy as np

import ckw
from benchmarks.harness import optional
from benchmarks.programs import PROGRAMS
from benchmarks.programs.catalogue import copies

# Each contender is called for this long, or once. Other libraries' idle threads spin for a while after their last call.
SECONDS, PAUSE = 0.12, 0.05


class Trial:
    """A program at one size. Every call gets the same values in the same arrays, which are refilled off the clock."""

    def __init__(self, program, size, clock):
        self.program, self.clock = program, clock
        self.fresh = program.arguments(size)
        self.arguments = copies(self.fresh)
        self.written = [at for at, each in enumerate(self.fresh) if isinstance(each, np.ndarray)]
        self.numpy_seconds, result = self.call(program.function)
        self.wanted = copies(result) if isinstance(result, tuple) else copies([result])[0]
        self.written = [at for at in self.written if not np.array_equal(self.arguments[at], self.fresh[at])]
        self.left = [self.arguments[at].copy() for at in self.written]

    def call(self, function):
        for at in self.written:
            self.arguments[at][...] = self.fresh[at]
        start = self.clock()
        result = function(*self.arguments)
        return self.clock() - start, result

    def checked(self, function):
        """The seconds of one call, whose results and arguments must be NumPy's."""
        seconds, result = self.call(function)
        self.program.check(result, self.wanted)
        self.program.check([self.arguments[at] for at in self.written], self.left)
        for at, each in enumerate(self.fresh):
            assert at in self.written or np.array_equal(self.arguments[at], each), f"argument {at} was written"
        return seconds

    def typical(self, function):
        time.sleep(PAUSE)
        times = []
        while sum(times) < SECONDS:
            times.append(self.call(function)[0])
        return statistics.median(times)


def ours(trial):
    fused = ckw.fuse(trial.program.function)
    try:
        first = trial.checked(fused)
    except ckw.Error as error:
        return {"failure": f"refused: {str(error).strip().splitlines()[0]}"}
    except AssertionError as error:
        return {"failure": f"WRONG: {error}"}
    return {"first": first, "ckw": trial.typical(fused)}


def numbas(trial, variants):
    times = {}
    for name, variant in variants.items():
        trial.checked(variant)
        times[name] = trial.typical(variant)
    return {"Numba": min(times.values()), "variant": min(times, key=times.get)} if times else {}


def measure(name, sizes, with_numba, clock):
    """Prints a line of JSON after each contender, so that a crash or a hang costs only what comes after it."""
    program, trials = PROGRAMS[name], {}
    for size in sizes:
        trial = trials[size] = Trial(program, size, clock)
        seconds = trial.numpy_seconds if trial.numpy_seconds > SECONDS else trial.typical(program.function)
        print(json.dumps({"size": size, "NumPy": seconds}), flush=True)
        print(json.dumps({"size": size, **ours(trial)}), flush=True)
    variants = optional("benchmarks.programs.rivals").variants(program) if with_numba else {}
    for size, trial in trials.items():
        print(json.dumps({"size": size, **numbas(trial, variants)}), flush=True)


if __name__ == "__main__":
    name, sizes, with_numba, clock = json.loads(sys.argv[1])
    measure(name, sizes, with_numba, getattr(time, clock))
