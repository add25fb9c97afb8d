"""Tells in a few microseconds that thousands of objects are unchanged, by comparing words of their memory.

A model's weights push everything else out of the caches. Asking each object for its state then waits for one cache miss
after another, whereas reads from a list of addresses overlap. Nothing here writes to memory or interprets a word. A
word that has changed only sends the caller to its ordinary check.

Where the words lie is found by experiment. If an experiment fails, as it may in a later release of torch, the functions
that rely on it return None.
"""

from __future__ import annotations

import ctypes
import functools
from array import array
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch

from tilewright import torch_compat
from tilewright.runtime.plan import native

WORD_BYTES = 8
# torch's C++ objects start with a pointer to their methods and a count of references, and Python's with a count of
# references and a pointer to their type. Counts change all the time.
_HEAD_BYTES = 2 * WORD_BYTES

_allocated_bytes = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)(("malloc_usable_size", ctypes.CDLL(None)))


class Snapshot:
    """The words at some addresses, as they were at one moment.

    Words are compared in order, up to the first that has changed. So each address must lie in an object that the caller
    keeps alive, or in one that an earlier word points to.
    """

    def __init__(self, addresses: Iterable[int]) -> None:
        self._encoded = bytearray(array("Q", [word for address in addresses for word in (address, word_at(address))]))
        self._first_changed = native.functions().first_changed_word

    def is_unchanged(self) -> bool:
        """Tell whether every word still has its value."""
        return self._first_changed(self._encoded, 0) < 0

    def catch_up(self, is_harmless: Callable[[int], bool]) -> bool:
        """Take each changed word's new value if `is_harmless` says so of its index. Stop and return False if not."""
        words, index = memoryview(self._encoded).cast("Q"), -1
        while (index := self._first_changed(self._encoded, index + 1)) >= 0:
            new_value = word_at(words[2 * index])  # it is read first, so that a change during the question shows later
            if not is_harmless(index):
                return False
            words[2 * index + 1] = new_value
        return True


def layout_addresses(tensors: Iterable[torch.Tensor]) -> list[int] | None:
    """List the words that hold the tensors' types, dtypes, devices, shapes, strides and `requires_grad`."""
    if (fields := _tensor_fields()) is None:
        return None
    addresses: list[int] = []
    for tensor in tensors:
        # A tensor's record holds its shape and strides only for up to five dense axes.
        if tensor.layout != torch.strided or tensor.is_nested or tensor.ndim > 5:
            return None
        record = torch_compat.tensor_record(tensor)
        addresses += (id(tensor) + WORD_BYTES, id(tensor) + fields.record, *_body(record))
        addresses += fields.requires_grad.addresses(record)
    return addresses


def write_addresses(tensors: Iterable[torch.Tensor]) -> list[int] | None:
    """List the words that hold the tensors' addresses, version counters and copy-on-write marks."""
    if (fields := _tensor_fields()) is None:
        return None
    addresses: list[int] = []
    for tensor in tensors:
        record, storage = torch_compat.tensor_record(tensor), torch_compat.storage_record(tensor)
        addresses += (id(tensor) + fields.record, record + fields.version.pointer, *fields.version.addresses(record))
        addresses += (record + offset for offset in fields.position)
        addresses += (storage + offset for offset in fields.storage)
    return addresses


def word_at(address: int) -> int:
    """Return the word at an address that is known to be readable."""
    return ctypes.c_uint64.from_address(address).value


def pointers_to(target: object, addresses: Iterable[int]) -> list[int]:
    """List the addresses whose words point to a Python object."""
    return [address for address in addresses if word_at(address) == id(target)]


def changed_by(change: Callable[[], object], addresses: Sequence[int]) -> list[int]:
    """Call `change`, and list the addresses whose words it has altered."""
    before = list(map(word_at, addresses))
    change()
    return [address for address, word in zip(addresses, before, strict=True) if word_at(address) != word]


class _IndirectField(NamedTuple):
    """A word in an object that a tensor's record points to. Both members are offsets in bytes."""

    pointer: int
    offset: int

    def addresses(self, record: int) -> list[int]:
        """List the field's address for one tensor, unless the tensor has no such object."""
        owner = word_at(record + self.pointer)
        return [owner + self.offset] if owner else []


class _TensorFields(NamedTuple):
    """The offsets at which torch keeps a tensor's state.

    Attributes:
        record: The offset, in a Python tensor, of the pointer to its C++ record.
        position: The offsets, in that record, of the pointer to the storage and of the tensor's offset in it.
        storage: The offsets, in a storage's record, of the words that give its address, its size and its mark.
    """

    record: int
    requires_grad: _IndirectField
    version: _IndirectField
    position: list[int]
    storage: list[int]


@functools.cache
def _tensor_fields() -> _TensorFields | None:
    with torch_compat.untraced(), torch.inference_mode(False), torch.no_grad():
        try:
            return _TensorFields(
                _record_offset(), _requires_grad_field(), _version_field(), _position_offsets(), _storage_offsets()
            )
        except ValueError:  # an experiment did not single out one word
            return None


def _record_offset() -> int:
    tensor = _probe()
    body = range(id(tensor), id(tensor) + type(tensor).__basicsize__, WORD_BYTES)
    (pointer,) = (address for address in body if word_at(address) == torch_compat.tensor_record(tensor))
    return pointer - id(tensor)


def _requires_grad_field() -> _IndirectField:
    tensor = _probe()
    record = torch_compat.tensor_record(tensor)
    (pointer,) = changed_by(tensor.requires_grad_, _body(record))
    (flag,) = changed_by(lambda: tensor.requires_grad_(False), _body(word_at(pointer)))
    return _IndirectField(pointer - record, flag - word_at(pointer))


def _version_field() -> _IndirectField:
    """Find the version counter, which a tensor shares with its `detach()` but not with its `data`."""
    tensor = _probe()
    aliases = tensor, tensor.detach(), tensor.data
    record, sharing, apart = map(torch_compat.tensor_record, aliases)
    offsets = (address - record for address in _body(record))
    # The last word may be padding, which holds anything.
    (pointer,) = (n for n in list(offsets)[:-1] if word_at(record + n) == word_at(sharing + n) != word_at(apart + n))
    counter = word_at(record + pointer)
    (count,) = changed_by(tensor.zero_, _body(counter))
    return _IndirectField(pointer, count - counter)


def _position_offsets() -> list[int]:
    tensor, other = _probe(), torch.zeros(2, dtype=torch.float32, device="cpu")
    record = torch_compat.tensor_record(tensor)
    storage, offset = changed_by(lambda: tensor.set_(other.untyped_storage(), 1, [1], [1]), _body(record))
    return [storage - record, offset - record]


def _storage_offsets() -> list[int]:
    tensor = _probe()
    record = torch_compat.storage_record(tensor)
    moved = changed_by(lambda: tensor.untyped_storage().resize_(1 << 10), _body(record))
    marked = changed_by(lambda: torch_compat.lazy_clone(tensor), _body(record))
    if not (moved and marked):
        raise ValueError("a storage keeps its address or its mark elsewhere")
    return sorted({address - record for address in (*moved, *marked)})


def _probe() -> torch.Tensor:
    return torch.zeros(1, dtype=torch.float32, device="cpu")


def _body(record: int) -> range:
    """Return the addresses of the words of a C++ object of torch's, after its head."""
    return range(record + _HEAD_BYTES, record + _allocated_bytes(record) // WORD_BYTES * WORD_BYTES, WORD_BYTES)
