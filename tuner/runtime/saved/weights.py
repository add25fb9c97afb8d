"""This module loads a saved model's file of weights, by reading or by mapping it, and verifies its checksums.

The file holds the constants for every kind of CPU that the model was built for. It is checksummed in pieces, so that
only the pieces that this CPU needs are read.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import threading
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, TypedDict

import numpy as np

from tilewright import huge_pages
from tilewright.artifacts.kinds import SAVED_MODEL
from tilewright.errors import OutOfMemory
from tilewright.runtime.saved.numpy_arrays import Array

BLOCK = 4096  # each constant starts at a multiple of this many bytes, and is padded to one
_MOST_THREADS = 8  # more threads would be limited by the memory's bandwidth


class Constant(NamedTuple):
    """A constant is a vector of `length` elements, which takes `bytes` bytes from `offset` on in the file."""

    offset: int
    bytes: int
    length: int
    dtype: str


class Piece(NamedTuple):
    """A range of the file's bytes, which is read and checked as one."""

    start: int
    end: int
    checksum: int


class Checksums(TypedDict):
    """The manifest's checksums of the file. `kind` names their function."""

    kind: str
    pieces: Sequence[Sequence[int]]  # the fields of each `Piece`


def _crc32(content: Array) -> int:
    return zlib.crc32(content.data)


def _crc32_of_sums(content: Array) -> int:
    """Return the checksum of saved models of format 1. It does not detect words that are swapped within a block."""
    return zlib.crc32(content.view(np.uint64).reshape(-1, BLOCK // 8).sum(axis=1).data)


_CHECKSUM_FUNCTIONS = {"crc32": _crc32, "crc32 of sums": _crc32_of_sums}


def read(path: Path, checksums: Checksums, constants: Collection[Constant], threads: int) -> Array:
    """Read the pieces that hold `constants` into this process's own memory, at their offsets, and check them.

    A piece is checked right after it is read, while it is still in the CPU's cache.
    """
    pieces = _overlapping_pieces(checksums, constants)
    size = max((piece.end for piece in pieces), default=BLOCK)
    with _opened(path, size) as file:
        try:
            content = np.frombuffer(huge_pages.allocate(size), np.uint8)
        except OutOfMemory:
            raise OutOfMemory(f"there is no memory for the {size >> 20} MiB of {path}") from None

        def load(piece: Piece) -> None:
            position = piece.start
            while position < piece.end:
                if not (count := os.preadv(file, [content[position : piece.end].data], position)):
                    raise SAVED_MODEL.damaged(path, "it was cut short")
                position += count
            _check(path, content, piece, checksums["kind"])

        _run_in_threads(load, pieces, threads)
    return content


def mapped(
    path: Path, checksums: Checksums, constants: Collection[Constant], packed: Collection[Constant], threads: int
) -> Array:
    """Return the file's bytes as a memory map, after checking the pieces that hold `constants`.

    Nothing writes to the pages, so processes share them. `packed` lists the kernels' packed weights, which every call
    of the model reads whole. Other pieces of a huge page or more, such as a table of embeddings, are dropped from
    memory after the check, and so take memory only where they are read.
    """
    pieces, always_read = _overlapping_pieces(checksums, constants), set(_overlapping_pieces(checksums, packed))
    with _opened(path, max((piece.end for piece in pieces), default=BLOCK)) as file:
        pages = mmap.mmap(file, 0, access=mmap.ACCESS_COPY)
    content = np.frombuffer(pages, np.uint8)
    _advise(pages, mmap.MADV_HUGEPAGE, 0, len(content))

    def check(piece: Piece) -> None:
        seldom_read = piece not in always_read and piece.end - piece.start >= huge_pages.HUGE_PAGE
        if seldom_read:
            _advise(pages, mmap.MADV_NOHUGEPAGE, piece.start, piece.end)
        _check(path, content, piece, checksums["kind"])
        if seldom_read:
            _advise(pages, mmap.MADV_DONTNEED, piece.start, piece.end)

    _run_in_threads(check, pieces, threads)
    return content


def verify(path: Path, checksums: Checksums, threads: int) -> None:
    """Check every piece of the file."""
    size = checksums["pieces"][-1][1]
    whole_file = [Constant(0, size, size, "uint8")]
    mapped(path, checksums, whole_file, whole_file, threads)


@contextlib.contextmanager
def _opened(path: Path, size: int) -> Iterator[int]:
    """Yield the descriptor of a file that must have at least `size` bytes."""
    try:
        with path.open("rb", buffering=0) as file:
            if (actual := os.fstat(file.fileno()).st_size) < size:
                raise SAVED_MODEL.damaged(path, "it was cut short" if actual else "it is empty")
            yield file.fileno()
    except OSError as error:
        raise SAVED_MODEL.damaged(path, error.strerror or str(error)) from None


def _overlapping_pieces(checksums: Checksums, constants: Collection[Constant]) -> list[Piece]:
    """Return the pieces of the file that overlap any of `constants`."""
    starts = np.array([constant.offset for constant in constants], np.int64)
    ends = starts + np.array([constant.bytes for constant in constants], np.int64)
    pieces = (Piece(*fields) for fields in checksums["pieces"])
    return [piece for piece in pieces if ((starts < piece.end) & (ends > piece.start)).any()]


def _check(path: Path, content: Array, piece: Piece, kind: str) -> None:
    if _CHECKSUM_FUNCTIONS[kind](content[piece.start : piece.end]) != piece.checksum:
        raise SAVED_MODEL.damaged(path, f"the bytes from {piece.start} to {piece.end} have changed")


def _advise(pages: mmap.mmap, advice: int, start: int, end: int) -> None:
    start -= start % mmap.PAGESIZE
    with contextlib.suppress(OSError):  # not every kernel and file system has huge pages
        pages.madvise(advice, start, end - start)


def _run_in_threads(work: Callable[[Piece], None], pieces: Sequence[Piece], threads: int) -> None:
    """Call `work` with each piece on several threads, since reading and checksums release the GIL.

    Importing `concurrent.futures` would take longer than a small model's whole check.
    """
    remaining, failures = iter(pieces), list[Exception]()

    def run() -> None:
        try:
            for piece in remaining:
                work(piece)
        except Exception as error:  # the caller's thread raises it
            failures.append(error)

    helpers = [threading.Thread(target=run) for _ in range(min(threads, _MOST_THREADS, len(pieces) // 2) - 1)]
    for helper in helpers:
        helper.start()
    run()
    for helper in helpers:
        helper.join()
    if failures:
        raise failures[0]
