"""Integer division that rounds up."""

from __future__ import annotations

from typing import Protocol, Self, TypeVar


class _Divisible(Protocol):
    """The arithmetic that `ceil_div` needs."""

    def __add__(self, other: int, /) -> Self: ...

    def __floordiv__(self, other: int, /) -> Self: ...


_Total = TypeVar("_Total", bound=_Divisible)  # an int, a TIR expression, or a tensor of integers


def ceil_div(total: _Total, part: int) -> _Total:
    return (total + (part - 1)) // part


def round_up(total: int, multiple: int) -> int:
    return -(-total // multiple) * multiple
