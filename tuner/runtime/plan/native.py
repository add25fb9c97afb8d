"""Loads the native driver, and writes the 64-bit words that it reads. driver.h declares their layout."""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Callable, Iterable
from typing import NamedTuple

from tilewright.errors import Error
from tilewright.runtime.plan import build


class NativeFunctions(NamedTuple):
    """The functions of the library. driver.c, direct_call.c and snapshots.c describe their arguments."""

    run: Callable[..., list[object]]
    evaluate: Callable[[bytes, bytes], bytes | None]
    make_direct_call: Callable[[tuple[object, ...]], Callable[..., object]]
    first_changed_word: Callable[[bytearray, int], int]


@functools.cache
def functions() -> NativeFunctions:
    """Load the library, which must have been built from the sources that lie beside it."""
    advice = f"install Tilewright again, or in a checkout run: python -I {build.FOLDER / 'build.py'}"
    if not build.LIBRARY.exists():
        raise Error(f"Tilewright's native driver {build.LIBRARY} has not been built; {advice}")
    try:
        entry = ctypes.PyDLL(str(build.LIBRARY)).tilewright_driver
    except (AttributeError, OSError) as error:
        raise Error(f"Tilewright's native driver cannot be loaded ({error}); {advice}") from None
    entry.restype = ctypes.py_object
    digest, *loaded = entry()
    if digest != build.source_digest():
        raise Error(f"Tilewright's native driver {build.LIBRARY} was built from other sources; {advice}")
    return NativeFunctions(*loaded)


def words(integers: Iterable[int]) -> bytes:
    """Return the integers as signed 64-bit words."""
    return array("q", integers).tobytes()


def word_list(content: bytes) -> bytes:
    """Return the words as a `List`, which starts with their count."""
    return words([len(content) // 8]) + content
