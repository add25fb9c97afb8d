"""Notices writes to weights, those through `.data`, NumPy or another tensor on the same memory included.

torch's version counter misses all of those, so each storage is watched by the cheapest `Method` that is exact for it.
What remains unseen is a write through a raw pointer or a DLPack view that is kept across calls, or to the file that a
storage maps. `recheck` is for those.
"""

from __future__ import annotations

import enum
import itertools
import math
import os
import threading
import time
import weakref
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch

from tilewright import torch_compat
from tilewright.graph.weights import marks, pages, snapshots

# The words in a row of a fingerprint's matrix. It is odd, so that flipping the top bit of every word changes each sum.
_ROW_WORDS = 1021
# A storage that changes twice within this time is taken to be in training, until it has rested for as long.
_BUSY_SECONDS = 1.0
# Some operators ask for a writable pointer in every call and change nothing, as eager's sparse products do. Each mark
# that is soon lost in that way makes the pause before the next one this many times as long.
_PAUSE_GROWTH = 8


class Method(enum.Enum):
    """The ways in which a storage can be watched."""

    # torch owns the memory, and has lent none of it to NumPy. The storage is marked copy-on-write with no other copy,
    # and torch removes that mark, at no cost, whenever anything asks it for a writable pointer.
    MARK = enum.auto()
    # The memory is a private mapping of a file, as for a checkpoint or a released weight, and no page of it is written.
    PAGES = enum.auto()
    # Others can write to the memory without asking torch, so each check reads all of it.
    CONTENT = enum.auto()


class _Watch:
    """The state of one storage. It holds no reference to the storage, so each method takes a tensor that lies on it.

    Attributes:
        revision: A number for the storage's content, which no other content has had.
        mapping: The file that the storage maps privately, if any.
        is_private: The memory can be reached only through this storage.
        is_settled: The last comparison found that nothing is writing to the storage. Only then may it be marked
            or moved: torch does neither safely while another thread starts to write.
    """

    def __init__(self, tensor: torch.Tensor, memory: pages.AddressSpace, holders: int) -> None:
        self._holders, self.is_settled = holders, False
        self.revision, self.method, self.extent = next(_revisions), Method.CONTENT, _extent(tensor)
        self._fingerprint: torch.Tensor | None = None
        self._changed_at = self._busy_until = -math.inf
        self._marked_at: float | None = None
        self._pause = 0.0
        self._foreign = not marks.mark(tensor)
        self.mapping = memory.mapping_of(*self.extent) if self._foreign and tensor.is_cpu else None
        self.is_private = not self._foreign or (self.mapping is not None and _is_checkpoint(self.mapping.path))
        if self.mapping and memory.is_unwritten(*self.extent):
            self.method = Method.PAGES
        else:
            self._fingerprint = _fingerprint(tensor)
            if not (self._foreign or self._is_lent(tensor)):
                self.method, self._marked_at = Method.MARK, time.monotonic()

    def is_quiet(self, tensor: torch.Tensor, memory: pages.AddressSpace) -> bool:
        """Tell whether the content is sure to be unchanged, without reading it."""
        if self.method is Method.MARK:
            return bool(torch_compat.is_copy_on_write(tensor))
        return self.method is Method.PAGES and memory.is_unwritten(*self.extent)

    def compare(self, tensor: torch.Tensor) -> None:
        """Read the content, take a new revision if it has changed, and mark the storage again once it has settled."""
        if self.method is not Method.CONTENT:
            self.method = Method.CONTENT
            _announce()
        self._read(tensor)
        if self._marked_at is not None:
            self._pause_after_losing_mark(time.monotonic() - self._marked_at)
            self._marked_at = None
        if self.is_settled and not (self._foreign or self._is_lent(tensor)):
            _announce()
            marked = marks.mark(tensor)
            self._read(tensor)  # a write may have come just before the mark
            if marked and self.is_settled:
                self.method, self._marked_at = Method.MARK, time.monotonic()

    def _pause_after_losing_mark(self, seconds_marked: float) -> None:
        """Mark ever more seldom a storage whose pointer is taken again and again, since other threads may be at it."""
        if not self.is_settled or seconds_marked >= max(self._pause, _BUSY_SECONDS):
            self._pause = 0.0
            return
        self._pause = self._pause * _PAUSE_GROWTH or _BUSY_SECONDS / _PAUSE_GROWTH
        self._busy_until, self.is_settled = time.monotonic() + self._pause, False

    def _read(self, tensor: torch.Tensor) -> None:
        before, self._fingerprint, now = self._fingerprint, _fingerprint(tensor), time.monotonic()
        unchanged = before is not None and torch.equal(before, self._fingerprint)
        if not unchanged:
            _announce()
            self.revision = next(_revisions)
            if now - self._changed_at < _BUSY_SECONDS:
                self._busy_until = now + _BUSY_SECONDS
            self._changed_at = now
        self.is_settled = unchanged and now >= self._busy_until

    def _is_lent(self, tensor: torch.Tensor) -> bool:
        """Tell whether a NumPy array may view the storage. `numpy()` fixes the storage's size, and holds it."""
        return not tensor.untyped_storage().resizable() and torch_compat.storage_holders(tensor) > self._holders


_watches: weakref.WeakKeyDictionary[torch.UntypedStorage, _Watch] = weakref.WeakKeyDictionary()
_revisions = itertools.count()
_epoch = 0  # it moves whenever a watch changes, so that a call need not look at each one
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


def _announce() -> None:
    """Tell every stamp that some watch has changed, so that its next check is a full one."""
    global _epoch
    _epoch += 1


class Stamp:
    """The content of some tensors at one moment. Any number of threads may ask whether it is still current.

    Args:
        holders: How many tensors lie on each storage without the user having taken a view of it.

    Attributes:
        revisions: A number for each tensor. It is the same in two stamps only if the storage's content is.
    """

    def __init__(self, tensors: Sequence[torch.Tensor], holders: int = 1) -> None:
        self._holders = holders
        self._counted = [not tensor.is_inference() for tensor in tensors]
        self._versions = self._versions_of(tensors)
        with _lock:
            self.revisions = self._survey(tensors)
            self._addresses, self._epoch = _addresses(tensors), _epoch

    def is_current(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Tell whether the same tensors still lie where they did, with the same content."""
        quiet = self._is_quiet(tensors)
        if not quiet and _addresses(tensors) != self._addresses:
            return False
        if quiet and not self._compared and not (self._paged and self._faults != pages.fault_count()):
            return True
        with _lock:
            if quiet and self._others_are_unchanged(tensors):
                return True
            # torch counts a write when it ends, which may be long after the write removed the mark.
            versions, counted = self._versions_of(tensors), itertools.compress(tensors, self._counted)
            recheck(tensor for tensor, old, new in zip(counted, self._versions, versions, strict=True) if old != new)
            if self._survey(tensors) != self.revisions:
                return False
            self._versions, self._epoch = versions, _epoch
            return True

    def _is_quiet(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Tell whether no watch has changed, and every tensor has kept its address, its mark and its version."""
        if _addresses(tensors) != self._addresses:
            return False
        marked = all(map(torch_compat.is_copy_on_write, itertools.compress(tensors, self._marked)))
        return marked and self._epoch == _epoch and self._versions == self._versions_of(tensors)

    def _versions_of(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        return list(map(torch_compat.version, itertools.compress(tensors, self._counted)))

    def _survey(self, tensors: Sequence[torch.Tensor]) -> list[int]:
        """Bring the watches up to date, note what later calls have to look at, and return the revisions."""
        self._epoch = -1  # until the caller sets it, no call takes the quick way
        faults, memory = pages.fault_count(), pages.AddressSpace()
        by_storage: dict[torch.UntypedStorage, _Watch] = {}
        watches = []
        for tensor in tensors:
            if (storage := tensor.untyped_storage()) not in by_storage:
                by_storage[storage] = _updated_watch(tensor, memory, self._holders)
            watches.append(by_storage[storage])
        indices = {watch: index for index, watch in enumerate(watches)}
        self._marked = [watch.method is Method.MARK for watch in watches]
        self._compared = [index for watch, index in indices.items() if watch.method is Method.CONTENT]
        self._paged = _merged(watch.extent for watch in indices if watch.method is Method.PAGES)
        self._faults = faults
        return [watch.revision for watch in watches]

    def _others_are_unchanged(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Check the storages that have no mark. False asks for a survey of all."""
        faults, memory = pages.fault_count(), pages.AddressSpace()
        if faults != self._faults and not all(memory.is_unwritten(*extent) for extent in self._paged):
            return False
        self._faults = faults
        for index in self._compared:
            _updated_watch(tensors[index], memory)
        return self._epoch == _epoch


class FixedStamp(Stamp):
    """A stamp that is always asked about the very same tensor objects. It need not then ask each one for its state."""

    _quiet_at: tuple[int, snapshots.Snapshot | None] = -1, None  # an epoch, and the tensors when quiet in it

    def _is_quiet(self, tensors: Sequence[torch.Tensor]) -> bool:
        epoch, snapshot = self._quiet_at
        if snapshot is not None and epoch == self._epoch == _epoch and snapshot.is_unchanged():
            return True
        if not super()._is_quiet(tensors):
            return False
        if snapshot is not None or epoch != _epoch:
            epoch, addresses = _epoch, snapshots.write_addresses(tensors)
            snapshot = None if addresses is None else snapshots.Snapshot(addresses)
            # A write may have come just before the snapshot.
            if not super()._is_quiet(tensors):
                return False
            self._quiet_at = epoch, snapshot
        return True


def recheck(tensors: Iterable[torch.Tensor]) -> None:
    """Have these tensors read again, whatever their marks and the page map say."""
    with _lock:
        for tensor in tensors:
            if (watch := _watches.get(tensor.untyped_storage())) is None or watch.method is Method.CONTENT:
                continue
            if watch.method is Method.MARK:
                watch.method = Method.CONTENT
            else:  # the file may have been overwritten, and no earlier fingerprint could tell
                watch.revision = next(_revisions)
            _announce()


def is_on_disk(tensor: torch.Tensor) -> bool:
    """Tell whether a file has all of the tensor's present content."""
    with _lock:
        return _updated_watch(tensor, pages.AddressSpace()).method is Method.PAGES


def can_move(tensor: torch.Tensor) -> bool:
    """Tell whether nothing else reaches the tensor's memory, so that giving it other memory cuts off no view."""
    with _lock:
        watch = _updated_watch(tensor, pages.AddressSpace())
        return watch.is_private and torch_compat.storage_holders(tensor) == 1


def note_private(tensor: torch.Tensor) -> None:
    """Declare that the tensor lies on a mapping which no other storage or array can reach."""
    with _lock:
        _updated_watch(tensor, pages.AddressSpace()).is_private = True


def _updated_watch(tensor: torch.Tensor, memory: pages.AddressSpace, holders: int = 1) -> _Watch:
    """Return the watch of the tensor's storage, made or brought up to date. The caller holds the lock."""
    watch = _watches.get(storage := tensor.untyped_storage())
    if watch is None or watch.extent != _extent(tensor):
        if watch is not None:  # the storage was resized, or moved to shared memory
            _announce()
        watch = _watches[storage] = _Watch(tensor, memory, holders)
    elif not watch.is_quiet(tensor, memory):
        watch.compare(tensor)
    written_mapping = watch.mapping is not None and watch.is_settled
    if written_mapping and watch.is_private and torch_compat.storage_holders(tensor) == 1:
        return _moved_into_torch(tensor, watch.revision, memory)
    return watch


def _moved_into_torch(tensor: torch.Tensor, revision: int, memory: pages.AddressSpace) -> _Watch:
    """Copy a mapped tensor into memory that can be marked, since a second write to a page does not show."""
    _announce()
    with torch.inference_mode(tensor.is_inference()):
        tensor.data = _whole_storage(tensor).clone().as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
    watch = _watches[tensor.untyped_storage()] = _Watch(tensor, memory, holders=1)
    watch.revision = revision
    return watch


def _addresses(tensors: Sequence[torch.Tensor]) -> list[int]:
    return list(map(torch_compat.read_only_address, tensors))


def _extent(tensor: torch.Tensor) -> tuple[int, int]:
    """Return the address and the length of a tensor's storage. Asking the storage itself would remove its mark."""
    start = torch_compat.read_only_address(tensor) - tensor.storage_offset() * tensor.itemsize
    return start, tensor.untyped_storage().nbytes()


def _merged(extents: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    """Join the extents that touch, as a checkpoint's tensors do, so that Linux is asked once for them all."""
    merged: list[tuple[int, int]] = []
    for address, length in sorted(extents):
        if merged and address == sum(merged[-1]):
            merged[-1] = merged[-1][0], merged[-1][1] + length
        else:
            merged.append((address, length))
    return merged


def _is_checkpoint(path: Path) -> bool:
    """Tell whether the file is safetensors or torch's own archive.

    Their loaders give each storage bytes of its own. Another file may have been mapped by NumPy, whose array then
    shares the memory.
    """
    try:
        with path.open("rb") as file:
            start = file.read(9)
    except OSError:
        return False
    return start.endswith(b"{") or start.startswith(b"PK\3\4")


def _whole_storage(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().as_strided([tensor.untyped_storage().nbytes() // tensor.itemsize], [1], 0)


def _fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """Return the sums of the rows and of the columns of the storage, taken as a matrix of words, and its last bytes.

    Any change to up to three words shows, and so does an exchange of two. A larger change shows unless it cancels
    exactly in every row and every column. Sums run on the tensor's own device, at the speed of its memory.
    """
    content = _whole_storage(tensor).view(torch.uint8)
    in_rows = len(content) - len(content) % (_ROW_WORDS * torch.int64.itemsize)
    if not in_rows:
        return content.clone()
    words = content[:in_rows].view(torch.int64).view(-1, _ROW_WORDS)
    return torch.cat([words.sum(0).view(torch.uint8), words.sum(1).view(torch.uint8), content[in_rows:]])
