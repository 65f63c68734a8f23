"""Whole NumPy programs, written without regard to ckw, against NumPy and Numba.

`python -m benchmarks.programs --help` shows how to pick some.
"""

from benchmarks.programs import data, dense, discrete, fluids, particles, signals, weather

FIELDS = (fluids, weather, dense, signals, particles, discrete, data)
PROGRAMS = {program.function.__name__: program for field in FIELDS for program in field.PROGRAMS}


def run():
    from benchmarks.programs.report import rows

    return rows()
