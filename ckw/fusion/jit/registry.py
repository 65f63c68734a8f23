"""The operators by name."""

from __future__ import annotations

from typing import Any


class Registry(dict[str, Any]):
    """Each change to one makes every trace out of date."""

    revision = 0


REGISTRY = Registry()
