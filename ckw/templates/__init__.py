"""The Jinja templates that hold ckw's C syntax."""

from __future__ import annotations

import functools
from typing import Any

import jinja2

environment = jinja2.Environment(
    loader=jinja2.PackageLoader(__name__, ""),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
    auto_reload=False,
)


def render(template: str, /, **values: Any) -> str:
    return environment.get_template(template).render(values)


@functools.cache
def exists(template: str) -> bool:
    return template in environment.list_templates()
