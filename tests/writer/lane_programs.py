"""Random programs of branches, loops and jumps, which can be written on tiles or run for one point in Python."""

import numpy as np

import ckw

VARIABLES = 3
SLOTS = 4


class Jumped(Exception):
    pass


def draw(rng, depth=0, in_loop=False):
    """A block. A test's `scope` says whether it is of each lane, of each column, or of the whole tile."""

    def test():
        return (
            str(rng.choice(["lane", "lane", "lane", "column", "all"])),
            int(rng.integers(VARIABLES)),
            int(rng.integers(2, 5)),
        )

    block = []
    for _ in range(rng.integers(1, 4) if depth else 7):
        kinds = ["update", "update", "store", "atomic"] + ["if", "if", "jump", "loop", "while", "range"] * (depth < 3)
        match kind := str(rng.choice(kinds + ["jump"] * 2 * in_loop)):
            case "if":
                tests = [test() for _ in range(rng.integers(1, 3))] + [None] * int(rng.integers(2))
                block.append((kind, [(each, draw(rng, depth + 1, in_loop)) for each in tests]))
            case "jump":
                word = str(rng.choice(["return", *["break", "continue"] * 3 * in_loop]))
                tests = [test() for _ in range(3 if word == "return" else rng.integers(1, 3))]
                for each in tests:
                    word = ("if", [(each, [word if isinstance(word, tuple) else (word,)])])
                block.append(word)
            case "loop" | "while" | "range":
                block.append((kind, int(rng.integers(VARIABLES)), draw(rng, depth + 1, True)))
            case _:
                block.append((kind, *rng.integers(VARIABLES, size=2).tolist(), int(rng.integers(SLOTS))))
    return block


def _holds(test, values, column, counter):
    scope, variable, modulus = test
    return ({"lane": values[variable], "column": column, "all": counter}[scope] + counter) % modulus == 0


def write(w, block, values, column, counter, trail, totals, at):
    def inner(body, step=0):
        write(w, body, values, column, counter + step, trail, totals, at)

    for statement in block:
        match statement:
            case ("update", a, b, constant):
                values[a].set((values[a] * 3 + values[b] + constant + counter) % 101)
            case ("store", a, _, slot):
                trail.store(values[a], (slot, *at))
            case ("atomic", a, b, _):
                totals.atomic("add", values[a], values[b] % SLOTS, where=trail.inside((0, *at), values[a].shape))
            case ("if", arms):
                for number, (test, body) in enumerate(arms):
                    opening = w.elif_ if number else w.if_
                    with opening(_holds(test, values, column, counter)) if test else w.else_():
                        inner(body)
            case ("loop", _, body):
                with w.loop(3) as k:
                    inner(body, k)
            case ("range", a, body):
                with w.loop(values[a] % 4):
                    inner(body)
            case ("while", a, body):
                left = w.var(values[a] % 4)
                with w.while_(lambda left=left: left > 0):
                    left -= 1
                    inner(body)
            case (word,):
                getattr(w, f"{word}_")()


def run(block, values, column, counter, trail, totals):
    for statement in block:
        match statement:
            case ("update", a, b, constant):
                values[a] = (values[a] * 3 + values[b] + constant + counter) % 101
            case ("store", a, _, slot):
                trail[slot] = values[a]
            case ("atomic", a, b, _):
                totals[values[b] % SLOTS] += values[a]
            case ("if", arms):
                body = next((body for test, body in arms if not test or _holds(test, values, column, counter)), [])
                run(body, values, column, counter, trail, totals)
            case (kind, a, body):
                for step in range(3) if kind == "loop" else [0] * (values[a] % 4):
                    try:
                        run(body, values, column, counter + step, trail, totals)
                    except Jumped as jump:
                        if jump.args == ("return",):
                            raise
                        if jump.args == ("break",):
                            break
            case (word,):
                raise Jumped(word)


def check(seed):
    rng = np.random.default_rng(seed)
    tile = int(rng.integers(1, 3)), int(rng.choice([1, 2, 3, 4, 8, 16, 21]))
    starts = rng.integers(0, 101, (VARIABLES, rng.integers(1, 4), rng.integers(1, 40)), np.int32)
    block, counter = [*draw(rng), ("store", 0, 0, 0)], int(rng.integers(12))

    @ckw.kernel(fold=bool(rng.integers(2)))
    def lane_program(w, starts, counter, trail, totals):
        i, j = w.grid(*map(ckw.cdiv, starts.shape[1:], tile))
        at = i * tile[0], j * tile[1]
        values = [w.var(starts.load((number, *at), tile)) for number in range(VARIABLES)]
        write(w, block, values, at[1] + ckw.arange(tile[1]), counter, trail, totals, at)

    ours, theirs = ((np.full((SLOTS, *starts.shape[1:]), -1, np.int32), np.zeros(SLOTS, np.int32)) for _ in range(2))
    with ckw.Context(paths=str(rng.choice(["cpu", "gpu"]))):
        lane_program(starts, counter, *ours)
    for i, j in np.ndindex(starts.shape[1:]):
        try:
            run(block, starts[:, i, j].tolist(), j, counter, theirs[0][:, i, j], theirs[1])
        except Jumped:
            continue
    for got, expected in zip(ours, theirs, strict=True):
        np.testing.assert_array_equal(got, expected)
