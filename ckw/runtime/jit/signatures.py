"""What a type checker is told of calls to decorated functions. None of it has any effect when a program runs."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Concatenate, Generic, overload

if TYPE_CHECKING:  # With defaults, `Fused` alone is still a whole type. Python's own have them from 3.13.
    from typing_extensions import ParamSpec, TypeVar

    P = ParamSpec("P", default=...)
    R = TypeVar("R", default=Any, covariant=True)
else:
    from typing import ParamSpec, TypeVar

    P, R = ParamSpec("P"), TypeVar("R")

Q = ParamSpec("Q")


class KernelCalls(Generic[P]):
    """`P` is what the function takes after its writer.

    A caller gives arrays and numbers where the function gets tensors and tiles, so positional arguments are only
    counted. Keywords keep their types, except beside `work_group`, which the function does not declare.
    """

    if TYPE_CHECKING:

        @overload
        def __call__(self, *args: P.args, **keywords: P.kwargs) -> None: ...
        @overload
        def __call__(
            self: KernelCalls[Concatenate[Any, Q]], a: Any, /, *rest: Q.args, **keywords: Q.kwargs
        ) -> None: ...
        @overload
        def __call__(
            self: KernelCalls[Concatenate[Any, Any, Q]], a: Any, b: Any, /, *rest: Q.args, **keywords: Q.kwargs
        ) -> None: ...
        @overload
        def __call__(
            self: KernelCalls[Concatenate[Any, Any, Any, Q]],
            a: Any,
            b: Any,
            c: Any,
            /,
            *rest: Q.args,
            **keywords: Q.kwargs,
        ) -> None: ...
        @overload
        def __call__(
            self: KernelCalls[Concatenate[Any, Any, Any, Any, Q]],
            a: Any,
            b: Any,
            c: Any,
            d: Any,
            /,
            *rest: Q.args,
            **keywords: Q.kwargs,
        ) -> None: ...
        @overload
        def __call__(
            self: KernelCalls[Concatenate[Any, Any, Any, Any, Any, Q]],
            a: Any,
            b: Any,
            c: Any,
            d: Any,
            e: Any,
            /,
            *rest: Q.args,
            **keywords: Q.kwargs,
        ) -> None: ...
        @overload
        def __call__(
            self: KernelCalls[Concatenate[Any, Any, Any, Any, Any, Any, Q]],
            a: Any,
            b: Any,
            c: Any,
            d: Any,
            e: Any,
            f: Any,
            /,
            *rest: Q.args,
            **keywords: Q.kwargs,
        ) -> None: ...
        @overload
        def __call__(
            self: KernelCalls[Concatenate[Any, Any, Any, Any, Any, Any, Any, Q]],
            a: Any,
            b: Any,
            c: Any,
            d: Any,
            e: Any,
            f: Any,
            g: Any,
            /,
            *rest: Q.args,
            **keywords: Q.kwargs,
        ) -> None: ...
        @overload
        def __call__(
            self: KernelCalls[Concatenate[Any, Any, Any, Any, Any, Any, Any, Any, Q]],
            a: Any,
            b: Any,
            c: Any,
            d: Any,
            e: Any,
            f: Any,
            g: Any,
            h: Any,
            /,
            *rest: Q.args,
            **keywords: Q.kwargs,
        ) -> None: ...
        @overload
        def __call__(
            self, a: Any, b: Any, c: Any, d: Any, e: Any, f: Any, g: Any, h: Any, i: Any, /, *rest: Any, **keywords: Any
        ) -> None: ...
        @overload
        def __call__(self, *args: Any, work_group: Any, **keywords: Any) -> None: ...
        def __call__(self, *args: Any, **keywords: Any) -> None: ...  # type: ignore[misc]
