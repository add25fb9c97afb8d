"""A saved model's files. The manifest names the others, whose names hold digests, and is written last."""

from __future__ import annotations

import contextlib
import json
import mmap
import os
import zlib
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilewright.errors import InputError
from tilewright.runtime import cache

FORMAT, FORMAT_VERSION = "tilewright-model", 1
MANIFEST = "tilewright-model.json"
BLOCK = 4096  # each constant starts on one, and is padded to whole ones
_PIECE = 4 << 20


class Constant(NamedTuple):
    """A vector in the weights' file."""

    offset: int
    bytes: int
    length: int
    dtype: str
    checksum: int


def path_of(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or "\0" in str(value) or not str(value):
        raise InputError(f"{name} must be a path, not {value!r}")
    return Path(value).absolute()


def encoded(model: dict[str, Any]) -> bytes:
    manifest = {"format": FORMAT, "version": FORMAT_VERSION, "checksum": _digest(model), "model": model}
    return json.dumps(manifest, separators=(",", ":")).encode()


def read(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        if manifest["format"] != FORMAT:
            raise ValueError("it belongs to another program")
        if manifest["version"] <= FORMAT_VERSION:
            # Kernels trust their plan: with other sizes they would read out of bounds.
            if manifest["checksum"] != _digest(manifest["model"]):
                raise ValueError("it was altered")
            return dict(manifest["model"])
    except OSError as error:
        raise InputError(f"{folder} is not a saved model: cannot read {MANIFEST} ({error.strerror})") from None
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise damaged(path, str(error) if isinstance(error, ValueError) else repr(error)) from None
    raise InputError(f"{folder} is a saved model of format {manifest['version']}, which needs a newer Tilewright")


def library(folder: Path, name: str) -> Path:
    if not cache.intact(folder / name):
        raise damaged(
            folder / name, "its content does not match its name" if (folder / name).exists() else "it is missing"
        )
    return folder / name


def weights(path: Path, constants: Sequence[Constant], packed: Container[Constant]) -> np.ndarray[Any, Any]:
    """The file's bytes, mapped, with these constants checked. Nothing writes to them, so processes share the pages.

    Every call reads the `packed` ones whole. Others, such as a table of embeddings, take memory only where they are
    read.
    """
    try:
        with path.open("rb") as file:
            pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    except (OSError, ValueError) as error:
        raise damaged(path, getattr(error, "strerror", None) or "it is empty") from None

    def advise(advice: int, start: int, end: int) -> None:
        with contextlib.suppress(OSError):  # few file systems have huge pages
            pages.madvise(advice, start - start % mmap.PAGESIZE, end - start + start % mmap.PAGESIZE)

    content = np.frombuffer(pages, np.uint8)
    advise(mmap.MADV_HUGEPAGE, 0, len(content))
    for constant in constants:
        start, end, found = constant.offset, constant.offset + constant.bytes + -constant.bytes % BLOCK, 0
        if end > len(content):
            raise damaged(path, "it was cut short")
        if seldom_read := constant not in packed and constant.bytes > _PIECE:
            advise(mmap.MADV_NOHUGEPAGE, start, end)
        for first in range(start, end, _PIECE):
            found = checksum(content[first : (last := min(first + _PIECE, end))], found)
            if seldom_read:
                advise(mmap.MADV_DONTNEED, first, last)
        if found != constant.checksum:
            raise damaged(path, f"the bytes from {start} to {end} have changed")
    return content


def checksum(blocks: np.ndarray[Any, Any], before: int = 0) -> int:
    """A CRC of each block's sum. The sums run at the speed of memory, where a CRC of all would decide the start-up
    time."""
    return zlib.crc32(blocks.view(np.uint64).reshape(-1, BLOCK // 8).sum(axis=1).data, before)


def damaged(path: Path, cause: str) -> InputError:
    return InputError(f"{path} is damaged ({cause[:200]}); copy or save the model again")


def _digest(model: Any) -> str:
    return cache.digest(json.dumps(model, sort_keys=True))
