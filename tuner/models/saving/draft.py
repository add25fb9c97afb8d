"""A saved model while it is being written: its weights and libraries are staged where the checks can load them."""

from __future__ import annotations

import contextlib
import itertools
import os
import zlib
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.weak import WeakTensorKeyDictionary

from tilewright import digests
from tilewright.artifacts import transaction
from tilewright.artifacts.kinds import SAVED_MODEL
from tilewright.artifacts.transaction import Transaction
from tilewright.huge_pages import HUGE_PAGE
from tilewright.runtime import dlpack
from tilewright.runtime.saved import weights
from tilewright.runtime.saved.description import DataFiles, ModelDescription
from tilewright.runtime.saved.weights import BLOCK, Checksums, Constant, Piece
from tilewright.search_space.arguments import dtype_of

_WEIGHTS = "weights.bin"  # the file's name until it is whole, and has a digest
# The description's entries for the files of a draft, which the checks against eager open while it still grows.
UNFINISHED = DataFiles(weights=_WEIGHTS, checksums=Checksums(kind="crc32", pieces=[]), files={})
_SAMPLED_BYTES = 1024
_COMPARED_BYTES = 1 << 16  # at a time, so that both copies stay in the CPU's cache
_MOST_BUFFERS = os.sysconf("SC_IOV_MAX")  # in one system call


@contextlib.contextmanager
def draft(target: Path) -> Iterator[Draft]:
    """Yield an empty draft of a model that will be saved in the folder `target`."""
    with (
        transaction.begin(SAVED_MODEL, target) as writer,
        (writer.staging / _WEIGHTS).open("w+b", buffering=0) as file,
        ThreadPoolExecutor(1) as thread,
    ):
        yield Draft(writer, _WeightsFile(file.fileno(), thread))


def check(target: Path, file_names: Collection[str]) -> None:
    """Refuse a folder in which a tokenizer's or a processor's files of these names would overwrite the user's."""
    transaction.check(SAVED_MODEL, target, file_names)


class Draft:
    """The files of a model that is being saved. They lie in `folder` until they are committed."""

    def __init__(self, writer: Transaction, weights_file: _WeightsFile) -> None:
        self.folder = writer.staging
        self._writer, self._weights = writer, weights_file

    def constants(self, tensors: Iterable[torch.Tensor]) -> list[Constant]:
        """Store each tensor's memory, from its first element to its last. Equal tensors are stored once.

        Another thread writes the file, so the tensors must not change afterwards.
        """
        constants = [self._weights.add(tensor) for tensor in tensors]
        self._weights.start_writing()
        return constants

    def finish_writing(self) -> None:
        """Wait until all constants so far can be read from the folder."""
        self._weights.finish_writing()

    def library(self, path: Path, stem: str | None = None) -> str:
        """Add a library, and return its name. A library from outside the cache has no digest yet, so give a `stem`."""
        content = path.read_bytes()
        name = f"{stem}-{digests.of_bytes(content)}.so" if stem else path.name
        self._writer.add(name, content)
        return name

    def commit(self, description: ModelDescription, files: Mapping[str, bytes]) -> None:
        """Add the tokenizer's and the processor's `files`, and replace the model in the target folder by this one."""
        for name, content in files.items():
            self._writer.add_with_fixed_name(name, content)
        self.finish_writing()
        path = (self.folder / _WEIGHTS).rename(self.folder / f"weights-{self._weights.digest()}.bin")
        checksums = Checksums(kind="crc32", pieces=self._weights.pieces)
        self._writer.adopt(path.name, lambda: weights.verify(path, checksums, os.cpu_count() or 1))
        file_digests = {name: digests.of_bytes(content) for name, content in files.items()}
        self._writer.commit({**description, "weights": path.name, "checksums": checksums, "files": file_digests})


class _WeightsFile:
    """Appends constants to the file of weights.

    Many constants are written in one system call. The page cache then keeps them in huge pages, and the writing thread
    seldom waits for Python's lock. Each huge page of the file has a checksum, which is computed from memory and so
    shows whatever the disk loses.

    Args:
        descriptor: The open file, which is empty.
        thread: An executor with one worker, which makes the writes in order.
    """

    def __init__(self, descriptor: int, thread: Executor) -> None:
        self._descriptor, self._thread = descriptor, thread
        self.pieces = [Piece(0, 0, 0)]
        self._pending: deque[memoryview] = deque()  # the end of the file, which the thread has not been given yet
        self._writes: list[Future[None]] = []
        self._by_tensor = WeakTensorKeyDictionary()  # the graphs of a model pass the same tensors
        self._by_sample: dict[str, list[Constant]] = defaultdict(list)
        self._append(memoryview(bytes(BLOCK)))  # an empty file cannot be mapped

    def add(self, tensor: torch.Tensor) -> Constant:
        """Return where the tensor's memory lies in the file. It is appended unless the file has an equal constant."""
        if tensor not in self._by_tensor:
            self._by_tensor[tensor] = self._constant_for(tensor)
        constant: Constant = self._by_tensor[tensor]
        return constant

    def _constant_for(self, tensor: torch.Tensor) -> Constant:
        flat = tensor.detach().resolve_conj().resolve_neg().as_strided([dlpack.reach(tensor)], [1])
        content, dtype = flat.view(torch.uint8).numpy(), dtype_of(tensor.dtype)
        # Hashing every byte takes longer than comparing, so a sample picks the constants to compare with.
        # Its stride is odd, so that it does not always meet the same byte of a number.
        stride = len(content) // _SAMPLED_BYTES | 1
        candidates = self._by_sample[digests.of_bytes(dtype, str(len(content)), content[::stride].tobytes())]
        for constant in candidates:
            if self._holds(constant, content):
                return constant
        candidates.append(Constant(self.pieces[-1].end, len(content), len(flat), dtype))
        self._append(content.data)
        self._append(memoryview(bytes(-len(content) % BLOCK)))
        return candidates[-1]

    def start_writing(self) -> None:
        """Hand all constants so far to the writing thread."""
        if self._pending:
            self._writes.append(self._thread.submit(_write_all, self._descriptor, self._pending))
            self._pending = deque()

    def finish_writing(self) -> None:
        """Make all constants so far readable from the file, or raise the error that a write has met."""
        self.start_writing()
        for write in self._writes:
            write.result()
        self._writes.clear()

    def digest(self) -> str:
        """Return a digest of the file's content, from the constants' samples and the pieces' checksums."""
        return digests.of_json([self._by_sample, self.pieces])

    def _holds(self, constant: Constant, content: NDArray[np.uint8]) -> bool:
        """Tell whether a constant of the same length has exactly this content."""
        if constant.offset + constant.bytes > os.fstat(self._descriptor).st_size:
            self.finish_writing()
        for start in range(0, len(content), _COMPARED_BYTES):
            expected = content[start : start + _COMPARED_BYTES].tobytes()
            if os.pread(self._descriptor, len(expected), constant.offset + start) != expected:
                return False
        return True

    def _append(self, content: memoryview) -> None:
        """Add bytes to the file of weights. They are checksummed and written in pieces of one huge page."""
        if content:
            self._pending.append(content)
        while content:
            if self.pieces[-1].end - self.pieces[-1].start == HUGE_PAGE:
                self.pieces.append(Piece(self.pieces[-1].end, self.pieces[-1].end, 0))
            start, end, checksum = self.pieces[-1]
            room = start + HUGE_PAGE - end
            part, content = content[:room], content[room:]
            self.pieces[-1] = Piece(start, end + len(part), zlib.crc32(part, checksum))


def _write_all(descriptor: int, buffers: deque[memoryview]) -> None:
    """Append the buffers to the file. One system call may write only a part of what it is given."""
    while buffers:
        written = os.writev(descriptor, list(itertools.islice(buffers, _MOST_BUFFERS)))
        while buffers and written >= len(buffers[0]):
            written -= len(buffers.popleft())
        if written:
            buffers[0] = buffers[0][written:]
