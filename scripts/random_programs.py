"""Runs a range of the seeded random programs with loops and branches, and prints each new kind of fault, shrunk.

python -m scripts.random_programs 0 100000
python -m scripts.random_programs 0 500 --way gpu
"""

import argparse
import collections
import signal
import sys
import threading
import time

from tests.fusion.random_flow.cases import LONG, SHORT, case
from tests.fusion.random_flow.shrink import shrunk
from tests.fusion.random_flow.trial import judge, way


def options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("start", type=int)
    parser.add_argument("stop", type=int, nargs="?", help="without it, only the first seed runs, and is shown")
    parser.add_argument("--way", choices=("interpreted", "cpu", "gpu"), default="interpreted")
    parser.add_argument("--refusals", action="store_true", help="show refused programs too")
    parser.add_argument("--tries", type=int, help="the most trials that shrinking one program takes")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    return parser.parse_args()


def main(start, stop, name, refusals, tries, seconds):
    seeds, deadline, seed = collections.defaultdict(list), time.monotonic() + seconds, start
    reach, usual_tries = (SHORT, 600) if name == "interpreted" else (LONG, 40)
    stopped = threading.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopped.set())
    with way(name):
        for seed in range(start, stop or start + 1):
            # A crash ends the process, and so does the alarm for a hang, so the seed is kept on show.
            print(f"seed {seed}", end="\r", file=sys.stderr)
            signal.alarm(200)
            verdict = judge(program := case(seed, reach))
            alike = seeds[verdict.outcome, verdict.cause]
            if not alike and (verdict.outcome == "FAILED" or (verdict.outcome == "refused" and refusals)):
                program, verdict = shrunk(program, verdict, usual_tries if tries is None else tries)
                print(f"\n--- seed {seed}: {verdict.cause}\n{program}\n{verdict.details}", flush=True)
            elif stop is None:
                print(program)
            alike.append(seed)
            if stopped.is_set() or time.monotonic() > deadline:
                break
    print(f"\nseeds {start} to {seed}, {name}:")
    for (outcome, cause), alike in sorted(seeds.items(), key=lambda item: (item[0][0], -len(item[1]))):
        print(f"{len(alike):7} {outcome} {cause} {alike[:6] if cause else ''}")
    return any(outcome == "FAILED" for outcome, _ in seeds)


if __name__ == "__main__":
    sys.exit(main(*vars(options()).values()))
