"""Turns the author's names into C identifiers that clash with nothing."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager

_WORDS = """
asm auto break case complex const constant continue default do else enum extern false for generic global goto if
imaginary inline kernel local main pipe private read_only read_write register restrict return signed sizeof static
struct switch true typedef typeof uniform union unsigned vec_step void volatile while write_only defined linux unix
abs abs_diff acos acosh acospi add_sat all any asin asinh asinpi atan atan2 atan2pi atanh atanpi barrier bitselect
cbrt ceil clamp clz copysign cos cosh cospi cross ctz degrees distance dot erf erfc exp exp10 exp2 expm1 fabs fdim
floor fma fmax fmin fmod fract frexp hadd hypot ilogb isequal isfinite isgreater isgreaterequal isinf isless
islessequal islessgreater isnan isnormal isnotequal isordered isunordered ldexp length lgamma lgamma_r log log10 log1p
log2 logb mad mad24 mad_hi mad_sat max maxmag mem_fence memcpy memmove memset min minmag mix modf mul24 mul_hi nan
nextafter normalize popcount pow pown powr prefetch printf radians read_mem_fence remainder remquo rhadd rint rootn
rotate round rsqrt select shuffle shuffle2 sign signbit sin sincos sinh sinpi smoothstep sqrt step sub_sat tan tanh
tanpi tgamma to_global to_local to_private trunc upsample wait_group_events write_mem_fence kernel_exec fast_distance
fast_length fast_normalize enqueue_kernel enqueue_marker memory_order memory_scope
"""
_RESERVED = frozenset(_WORDS.split())
_RESERVED_SHAPE = re.compile(
    r"(bool|u?char|u?short|u?int|u?long|half|float|double|quad)(\d+(x\d+)?)?$"
    r"|\w+_t$|[A-Z][A-Z0-9_]{2,}$"  # Types, and the macros of any driver's headers.
)
# A suffix cannot free these, since whole families of builtins start so.
_RESERVED_PREFIX = re.compile(
    r"[_\d]|(ckw|cl|cles|CLK?|pocl|as|convert|atomic|atom|native|half|async|work_group|sub_group|intel|amd|arm)_"
    r"|v(load|store)|(read|write|get)_image|get_(global|local|group|num|work|sub|max|enq|fence|kernel|default|pipe)"
)
_MAX_LENGTH = 48


def in_ascii(name: str) -> str:
    """Accents are dropped, and so are the letters of other scripts."""
    return unicodedata.normalize("NFKD", name.replace("ß", "ss")).encode("ascii", "ignore").decode()


def identifier(name: str) -> str:
    text = re.sub(r"\W+", "_", in_ascii(name))[:_MAX_LENGTH].rstrip("_") or "value"
    if _RESERVED_PREFIX.match(text):
        text = f"my_{text.lstrip('_')}"
    return f"{text}_" if text in _RESERVED or (_RESERVED_SHAPE.match(text) and text[-1] != "_") else text


class Names:
    """Hands out identifiers. One that was taken inside a `scope` is free again after it."""

    def __init__(self) -> None:
        self._taken: dict[str, int] = {}  # For each, the next suffix to try.
        self._undo: list[tuple[str, int | None]] = []

    def take(self, wish: str) -> str:
        stem = name = identifier(wish)
        while name in self._taken:
            count = self._taken[stem]
            self._set(stem, count + 1)
            name = f"{stem.rstrip('_')}_{count}"
        self._set(name, 1)
        return name

    def avoid(self, code: str) -> None:
        """Keeps clear of every identifier in a piece of the author's own C."""
        for name in re.findall(r"[A-Za-z_]\w*", code):
            if name not in self._taken:
                self._set(name, 1)

    def _set(self, name: str, count: int) -> None:
        self._undo.append((name, self._taken.get(name)))
        self._taken[name] = count

    @contextmanager
    def scope(self) -> Iterator[None]:
        mark = len(self._undo)
        yield
        while len(self._undo) > mark:
            name, count = self._undo.pop()
            if count is None:
                del self._taken[name]
            else:
                self._taken[name] = count
