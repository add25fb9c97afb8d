"""Checks of users' arguments, which raise errors that name the argument."""

from __future__ import annotations

import operator
from collections.abc import Collection

from tilewright.errors import InputError

MAX_EXTENT = 2**31 - 1


def whole_number(name: str, value: object, lowest: int = 0, highest: int = MAX_EXTENT) -> int:
    """Return `value` as an int within the limits, or raise an error that names the argument."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise InputError(f"{name} must be an integer, not {value!r}")
    number = operator.index(value)
    if not lowest <= number <= highest:
        shown = number if abs(number) < 10**40 else "a number of over 40 digits"  # Python may refuse to print it
        verdict = ", which is too large" if number > highest else ""
        raise InputError(f"{name} must be from {lowest} to {highest}, not {shown}{verdict}")
    return number


def one_of(name: str, value: object, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, not {value!r}")
    return value


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise InputError(f"{name} must be True or False, not a {type(value).__name__}")
    return value


def dtype_of(value: object) -> str:
    """Return the name of a torch dtype. A name stays as it is."""
    return str(value).removeprefix("torch.")
