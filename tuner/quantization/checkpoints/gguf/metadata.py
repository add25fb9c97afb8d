"""Typed access to a GGUF file's keys. A key that nothing has read, and that may change a result, is refused."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TypeVar

from tilewright.errors import InputError

_Item = TypeVar("_Item")
_KIND_NAMES: dict[type, str] = {bool: "true or false", int: "an integer", float: "a number", str: "text"}


@dataclass(frozen=True)
class Metadata:
    """The keys that start with `prefix`, by the rest of their names.

    Attributes:
        readers: A function for each key of the file that returns its value. A vocabulary is slow to decode.
        settled: The keys that have been used, or are known not to matter. All views of one file share it.
    """

    readers: Mapping[str, Callable[[], object]]
    prefix: str = ""
    settled: set[str] = field(default_factory=set)

    def under(self, name: str) -> Metadata:
        """Return a view of the keys that start with this name."""
        return Metadata(self.readers, f"{self.prefix}{name}.", self.settled)

    def __contains__(self, key: str) -> bool:
        return self.prefix + key in self.readers

    def raw(self, key: str) -> object:
        """Return the key's value unchecked, or None if the file lacks the key."""
        if key not in self:
            return None
        self.settled.add(self.prefix + key)
        try:
            return self.readers[self.prefix + key]()
        except UnicodeError:
            raise InputError(f"{self.prefix}{key} is not text in UTF-8") from None

    def get(self, key: str, default: _Item) -> _Item:
        """Return the key's value, which must be of the default's type. An integer serves as a float."""
        value, kind = self.raw(key), type(default)
        if value is None:
            return default
        if kind is float and type(value) is int:
            value = float(value)
        if not isinstance(value, kind) or isinstance(value, bool) != (kind is bool):
            raise self._must_be(key, _KIND_NAMES[kind], value)
        return value

    def items(self, key: str, *kinds: type[_Item]) -> list[_Item]:
        """Return an array whose items are of one of these types. A missing key gives an empty one."""
        value = self.raw(key)
        if value is None:
            return []
        # The items of a GGUF array all have one type.
        if not isinstance(value, list) or (value and type(value[0]) not in kinds):
            raise self._must_be(key, f"an array whose items are {_KIND_NAMES[kinds[0]]}", value)
        return value

    def positive(self, key: str, default: float | None = None) -> float:
        """Return a finite number above zero. The key is required if there is no default."""
        value = self.raw(key) if key in self else default
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < math.inf:
            raise self._must_be(key, "a positive number", value)
        return float(value)

    def size(self, key: str, default: int | None = None) -> int:
        """Return an integer above zero. A file may repeat a size once for each block."""
        value = self.raw(key) if key in self else default
        if isinstance(value, list) and len(set(value)) == 1:
            value = value[0]
        if type(value) is not int or not 0 < value < 2**63:
            raise self._must_be(key, "a positive number, whole and the same in every block", value)
        return value

    def accept(self, key: str, *supported: object) -> None:
        """Refuse the key unless it is missing or has one of these values."""
        if key in self and (value := self.raw(key)) not in supported:
            raise InputError(f"its {self.prefix}{key} is {value!r:.60}, and only {supported[0]!r} is supported")

    def ignore(self, *patterns: str) -> None:
        """Mark the keys that match these shell patterns as changing no result."""
        for pattern in patterns:
            self.settled.update(key for key in self.readers if fnmatchcase(key, self.prefix + pattern))

    def refuse_the_rest(self) -> None:
        """Refuse any key under the prefix that is neither used nor known not to matter."""
        unknown = [key for key in self.readers if key.startswith(self.prefix) and key not in self.settled]
        if unknown:
            raise InputError(
                f"it has the key {unknown[0][:100]}, which is not supported; "
                "if you know that it changes no result, drop it with gguf-new-metadata --remove-metadata"
            )

    def _must_be(self, key: str, expected: str, value: object) -> InputError:
        return InputError(f"{self.prefix}{key} must be {expected}, not {value!r:.60}")
