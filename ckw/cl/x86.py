"""Declares Clang's x86 builtins, for a compiler that lacks them and yet ends in LLVM's x86 back end."""

from __future__ import annotations

import functools
import re

from ckw import templates

_BUILTIN = re.compile(r"__builtin_ia32_\w+")


@functools.cache
def known_builtins() -> dict[str, list[str]]:
    """The lines that declare each."""
    found: dict[str, list[str]] = {}
    for line in templates.render("x86_builtins.cl.j2").splitlines():
        if name := _BUILTIN.search(line):
            found.setdefault(name[0], []).append(line)
    return found


def declarations(helpers: str) -> list[str]:
    """The lines for those that the helper functions call."""
    return [line for name in dict.fromkeys(_BUILTIN.findall(helpers)) for line in known_builtins()[name]]
