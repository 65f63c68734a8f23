"""What a tuning result belongs to. Generated source is no part of it, so results outlive upgrades of ckw."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ckw.runtime.device.devices import identify
from ckw.runtime.tuning.choices import Config
from ckw.runtime.tuning.identity import spell
from ckw.runtime.values.arguments import View, is_tensor
from ckw.runtime.values.constants import Constant
from ckw.runtime.values.overlap import aliasing

if TYPE_CHECKING:
    from ckw.runtime.device.context import Context


def _argument(value: Any) -> Any:
    if not is_tensor(value):
        return None if value is None else type(value).__name__
    view = View.of(value) or View.packed(value.shape)
    described = {"dtype": value.dtype.name, "shape": list(view.shape), "strides": list(view.strides)}
    return described | ({"constant": True} if isinstance(value, Constant) else {})


def tuning_key(context: Context, name: str, code: str, values: Sequence[Any], pinned: Config) -> dict[str, Any]:
    return {
        "kernel": name,
        "code": code,
        "constants": {name: spell(value) for name, value in sorted(pinned.items())},
        "arguments": [_argument(value) for value in values],
        "aliasing": [list(pair) for pair in aliasing(values)],
        "device": identify(context.device),
        "build_options": os.environ.get("PYOPENCL_BUILD_OPTIONS", ""),
        "paths": list(context.target.paths),
    }
