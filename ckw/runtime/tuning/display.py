"""How reports show themselves in a terminal, a notebook and a plot."""

from __future__ import annotations

import io
from typing import TYPE_CHECKING, Any

from ckw.errors import Error

if TYPE_CHECKING:
    from rich.console import Console, RenderableType


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "us")
    return f"{seconds * scale:.4g} {unit}"


def new_axes() -> Any:
    try:
        from matplotlib import pyplot
    except ImportError:
        raise Error("plotting needs Matplotlib; install it with: pip install 'ckw[plots]'") from None
    return pyplot.subplots(layout="constrained")[1]


class Displayed:
    """Its text and its HTML are both what `__rich__` gives."""

    def __rich__(self) -> RenderableType:
        raise NotImplementedError

    def _console(self) -> Console:
        from rich.console import Console

        console = Console(file=io.StringIO(), width=120, record=True, force_jupyter=False, legacy_windows=False)
        console.print(self)
        return console

    def __repr__(self) -> str:
        return "\n".join(map(str.rstrip, self._console().export_text().replace("─", "-").splitlines()))

    def _repr_html_(self) -> str:
        return self._console().export_html(inline_styles=True, code_format="<pre>{code}</pre>")
