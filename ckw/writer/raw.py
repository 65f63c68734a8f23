"""`w.raw`: the author's own OpenCL C, as a Jinja template over tiles and tensors."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping
from typing import Any

import jinja2

from ckw import templates
from ckw.cl.split import chunks
from ckw.errors import Location, TraceError
from ckw.ir.statements import Pointer, Raw, Value, Variable
from ckw.writer.recorder import Recorder
from ckw.writer.standins import need_static
from ckw.writer.tensor import Tensor
from ckw.writer.tile import Tile
from ckw.writer.variable import Var

_MARK = "\0"


def emit_raw(recorder: Recorder, template: str, values: Mapping[str, Any]) -> None:
    variables: list[Var] = []
    operands: list[Value | Variable | Pointer] = []
    location = Location.here()

    def pointer(tensor: Tensor, writable: bool = False) -> Pointer:
        recorder.footprints.record(tensor.buffer, None, writable)
        return Pointer(tensor.buffer, tensor.layout.offset, writable)

    def mark(value: Any) -> Any:
        need_static(value)  # The code may need a constant, and a literal has another type than a parameter.
        if isinstance(value, Tile | Tensor) and value.dtype.kind == "c":
            raise TraceError("OpenCL C has no complex type; pass a tile's .real and .imag", location)
        if isinstance(value, Tensor):
            value = pointer(value, writable=True)
        elif isinstance(value, Tile):
            if value.size != value.width or len(chunks(value.width)) > 1:
                raise TraceError(
                    f"C has no type for a tile of shape {value.shape}; pass rows of 1, 2, 4, 8 or 16 elements", location
                )
            node = value.row(0)
            if isinstance(value, Var):
                variables.append(value)
            value = value.storage[0] if isinstance(value, Var) else Value(node, value.width)
        elif not isinstance(value, Pointer):
            return value
        operands.append(value)
        return f"{_MARK}{len(operands) - 1}{_MARK}"

    environment = templates.environment.overlay(finalize=jinja2.pass_context(lambda _, value: mark(value)))
    environment.filters = {**environment.filters, "read_only": pointer}
    try:
        text = environment.from_string(textwrap.dedent(template.replace(_MARK, "")).strip()).render(values)
    except jinja2.TemplateError as error:
        raise TraceError(
            f"the raw template is wrong ({error}); pass each value it names as a keyword argument"
        ) from None
    parts = tuple(operands[int(part)] if at % 2 else part for at, part in enumerate(text.split(_MARK)))
    recorder.emit(Raw(parts, location))
    for variable in variables:
        if variable.wide is not None:  # The code knows only the float32 one.
            variable.wide.set(variable.astype(variable.dtype))
