"""Helper functions: which ones a kernel needs, rendered from `ckw/templates/helpers`."""

from __future__ import annotations

import functools
from typing import Any

from ckw import templates
from ckw.cl.alignment import moves_as_words, vector_alignment
from ckw.cl.syntax import type_name
from ckw.cl.target import Target
from ckw.ir.types import BY_NAME, SIGNED, UNSIGNED, Type

# If a static function is not inlined and always gets the same local array, PoCL shares that array between groups.
_INLINE = "static inline __attribute__((always_inline))"
_TYPES = {type_name(type): type for type in BY_NAME.values() if not type.is_narrow and type.kind != "c"}


def conversion(target: Target, type: Type, lanes: int) -> str:
    """The form that converts operand 0 to this type."""
    name = type_name(type, lanes)
    if lanes == 1:
        return f"({name}){{0:1}}"
    return f"__builtin_convertvector({{0}}, {name})" if target.clang_vectors else f"convert_{name}({{0}})"


@functools.lru_cache(maxsize=1024)
def _render(
    template: str, type: Type, lanes: int, target: Target, space: str, variant: str = ""
) -> tuple[str, dict[str, str]]:
    """The helper's name, and the definitions it needs, its own last."""
    definitions: dict[str, str] = {}

    def use(other: str, element: str | None = None, width: int | None = None) -> str:
        name, needed = _render(other, _TYPES[element] if element else type, width or lanes, target, space)
        definitions.update(needed)
        return name

    def convert(element: str, text: str) -> str:
        return conversion(target, _TYPES[element], lanes).replace("{0:1}", "({0})").format(text)

    name = "_".join(filter(None, ("ckw", template.rpartition("/")[2], variant, space, type_name(type, lanes))))
    values: dict[str, Any] = {
        "name": name, "type": type, "lanes": lanes, "target": target, "space": space, "use": use, "convert": convert,
        "N": lanes if lanes > 1 else "", "S": type_name(type), "T": type_name(type, lanes),
        "I": type_name(SIGNED[type.size], lanes), "U": type_name(UNSIGNED[type.size], lanes),
        "variant": variant, "inline": _INLINE, "alignment": vector_alignment(type, lanes),
        "as_words": moves_as_words(type, lanes),
    }  # fmt: skip
    text = templates.render(f"{template}.cl.j2", **values).strip()
    return name, {**definitions, name: text}


class Helpers:
    """The helpers of one source file, in an order in which each is defined before its use."""

    def __init__(self, target: Target) -> None:
        self._target = target
        self.definitions: dict[str, str] = {}

    def use(
        self, name: str, type: Type, lanes: int, space: str = "", folder: str = "helpers", variant: str = ""
    ) -> str:
        function, needed = _render(f"{folder}/{name}", type, lanes, self._target, space, variant)
        self.definitions.update(needed)
        return function

    def own(self, name: str, type: Type, lanes: int) -> str | None:
        """Our version of a function, if OpenCL lacks it, or on the cpu path if ours is faster."""
        folders = ("helpers", "math") if self._target.path == "cpu" else ("helpers",)
        folder = next((each for each in folders if templates.exists(f"{each}/{name}.cl.j2")), None)
        return folder and self.use(name, type, lanes, folder=folder)
