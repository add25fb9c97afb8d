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
import types
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from tilewright import torch_compat

WORD_BYTES = 8
# torch's C++ objects start with a pointer to their methods and a count of references, and Python's with a count of
# references and a pointer to their type. Counts change all the time.
_HEAD_BYTES = 2 * WORD_BYTES

# The address space as an array, whose item n is the word at the address 8 * (n + 1). NumPy refuses the address 0.
_ADDRESS_SPACE = {"data": (WORD_BYTES, True), "shape": (1 << 56,), "typestr": "=u8", "version": 3}
_memory: npt.NDArray[np.uint64] = np.asarray(types.SimpleNamespace(__array_interface__=_ADDRESS_SPACE))
_allocated_bytes = ctypes.CFUNCTYPE(ctypes.c_size_t, ctypes.c_void_p)(("malloc_usable_size", ctypes.CDLL(None)))


class Snapshot:
    """The words at some addresses, as they were at one moment. The caller keeps that memory allocated."""

    def __init__(self, addresses: Iterable[int]) -> None:
        self._indices = np.fromiter(addresses, np.intp) // WORD_BYTES - 1
        self._words = self.read()

    def read(self) -> bytes:
        """Return the words as they are now."""
        return _memory.take(self._indices, mode="clip").tobytes()

    def is_unchanged(self) -> bool:
        """Tell whether every word still has its value."""
        return _memory.take(self._indices, mode="clip").tobytes() == self._words

    def differences(self, words: bytes) -> list[int]:
        """List the positions at which a result of `read` differs from the snapshot."""
        return np.flatnonzero(np.frombuffer(words, np.uint64) != np.frombuffer(self._words, np.uint64)).tolist()

    def accept(self, words: bytes) -> None:
        """Make a result of `read` the snapshot."""
        self._words = words


class TensorSnapshot:
    """What torch records about some tensors, without their elements. The caller keeps the tensors alive.

    It covers each tensor's type, dtype, device, shape, strides, storage and `requires_grad`. With `writes`, it also
    covers the version counter, and the storage's address, size and copy-on-write mark.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], fields: _TensorFields, writes: bool) -> None:
        objects: list[int] = []
        records: list[int] = []
        details: list[int] = []
        for tensor in tensors:
            record = torch_compat.tensor_record(tensor)
            objects += (id(tensor) + WORD_BYTES, id(tensor) + fields.record)
            records += _body(record)
            details += fields.requires_grad.addresses(record)
            if writes:
                details += fields.version.addresses(record)
                details += (torch_compat.storage_record(tensor) + offset for offset in fields.storage)
        # Each of these holds the pointers to the memory of the next, which may be read only while they are unchanged.
        self._objects, self._records, self._details = Snapshot(objects), Snapshot(records), Snapshot(details)

    @classmethod
    def of(cls, tensors: Sequence[torch.Tensor], writes: bool) -> TensorSnapshot | None:
        """Take a snapshot, or return None if some of the tensors' state is not where a snapshot looks."""
        fields = _tensor_fields()
        if fields is None or not all(map(_has_inline_shape, tensors)):
            return None
        return cls(tensors, fields, writes)

    def is_unchanged(self) -> bool:
        """Tell whether all that the snapshot covers is as it was."""
        return self._objects.is_unchanged() and self._records.is_unchanged() and self._details.is_unchanged()


def word_at(address: int) -> int:
    """Return the word at an address that is known to be readable."""
    return ctypes.c_uint64.from_address(address).value


def pointers_to(target: object, addresses: Iterable[int]) -> list[int]:
    """List the addresses whose words point to a Python object."""
    return [address for address in addresses if word_at(address) == id(target)]


def changed_by(change: Callable[[], object], addresses: Sequence[int]) -> list[int]:
    """Call `change`, and list the addresses whose words it has altered."""
    before = Snapshot(addresses)
    change()
    return [addresses[position] for position in before.differences(before.read())]


class _IndirectField(NamedTuple):
    """A word in an object that a tensor's record points to. Both members are offsets in bytes."""

    pointer: int
    offset: int

    def addresses(self, record: int) -> list[int]:
        """List the field's address for one tensor, unless the tensor has no such object."""
        owner = word_at(record + self.pointer)
        return [owner + self.offset] if owner else []


class _TensorFields(NamedTuple):
    """Where torch keeps a tensor's state.

    Attributes:
        record: The offset, in a Python tensor, of the pointer to its C++ record.
        storage: The offsets, in a storage's record, of the words that give its address, its size and its mark.
    """

    record: int
    requires_grad: _IndirectField
    version: _IndirectField
    storage: list[int]


@functools.cache
def _tensor_fields() -> _TensorFields | None:
    with torch_compat.untraced(), torch.inference_mode(False), torch.no_grad():
        try:
            return _TensorFields(_record_offset(), _requires_grad_field(), _version_field(), _storage_offsets())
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


def _has_inline_shape(tensor: torch.Tensor) -> bool:
    """Tell whether the tensor's record holds its shape and strides, which it does for up to five dense axes."""
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return plain and tensor.ndim <= 5 and not tensor.is_nested
