"""Runs some of the programs, and prints each row as it comes."""

import argparse

from benchmarks.harness import cells
from benchmarks.programs import FIELDS, PROGRAMS
from benchmarks.programs.report import SIZES, rows

GROUPS = {name: [name] for name in PROGRAMS}
GROUPS |= {field.__name__.rpartition(".")[2]: [each.function.__name__ for each in field.PROGRAMS] for field in FIELDS}

parser = argparse.ArgumentParser("python -m benchmarks.programs", description=__doc__)
parser.add_argument("names", nargs="*", help=f"programs or fields, of {', '.join(GROUPS)}")
parser.add_argument("--size", choices=("tiny", *SIZES), help="NumPy takes about 10 ms for small, and 1 s for large")
parser.add_argument("--quick", action="store_true", help="leave Numba out")
parser.add_argument("--one-thread", action="store_true", help="compare CPU time on one thread, for a busy machine")
parser.add_argument("--patience", type=int, default=90, help="the seconds after which a program is given up")
options = parser.parse_args()
if unknown := set(options.names) - set(GROUPS):
    parser.error(f"no program or field named {', '.join(unknown)}")
names = [name for group in options.names or PROGRAMS for name in GROUPS[group]]
for row in rows(names, [options.size] if options.size else SIZES, options.quick, options.one_thread, options.patience):
    print("{:30} {:>9}  {:33} {:>9}  {:10} {}".format(*cells(row)), flush=True)
