"""Writes a saved model's files beside their place, and then moves them in."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock

from tilewright import temporary
from tilewright.errors import InputError
from tilewright.plan.arena import HUGE_PAGE
from tilewright.runtime import cache, dlpack
from tilewright.saved import folder as folders
from tilewright.saved.folder import BLOCK, MANIFEST, Constant
from tilewright.search_space.operators.base import dtype_of

WEIGHTS = "weights.bin"  # until it is whole, and has a digest


class Draft:
    """The files so far, in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self._end = folder, BLOCK
        self._constants: dict[tuple[bytes, str], Constant] = {}
        (folder / WEIGHTS).write_bytes(bytes(BLOCK))  # an empty file cannot be mapped

    def constant(self, tensor: torch.Tensor) -> Constant:
        """Its memory from the first element to the last. Equal ones are stored once."""
        flat = tensor.detach().resolve_conj().resolve_neg().as_strided([dlpack.reach(tensor)], [1])
        content = flat.view(torch.uint8).numpy()
        if (key := (hashlib.sha256(content.data).digest(), dtype_of(tensor.dtype))) not in self._constants:
            blocks = np.pad(content, (0, -len(content) % BLOCK))
            with (self.folder / WEIGHTS).open("ab") as file:
                file.write(blocks.data)
            self._constants[key] = Constant(self._end, len(content), len(flat), key[1], folders.checksum(blocks))
            self._end += len(blocks)
        return self._constants[key]

    def library(self, path: Path, stem: str | None = None) -> str:
        """Add it, and return its name. One from outside the cache needs a `stem`."""
        name = f"{stem}-{cache.digest(path.read_bytes())}.so" if stem else path.name
        if not (self.folder / name).exists():
            shutil.copyfile(path, self.folder / name)
        return name

    def commit(self, model: dict[str, Any], target: Path) -> None:
        """A reader finds the old model or the new one, and one that has the old one mapped keeps it."""
        name = f"weights-{cache.digest(*(digest + dtype.encode() for digest, dtype in self._constants))}.bin"
        model = json.loads(json.dumps({**model, "weights": name}))
        # Written in aligned pieces of this size, it stays in the page cache as huge pages.
        with (self.folder / WEIGHTS).open("rb") as source, (self.folder / name).open("wb", buffering=0) as copy:
            shutil.copyfileobj(source, copy, HUGE_PAGE)
        (self.folder / MANIFEST).write_bytes(folders.encoded(model))
        target.mkdir(exist_ok=True)
        with FileLock(cache.directory() / f"model-{cache.digest(bytes(target.resolve()))}.lock"):
            old: set[str] = set()
            with contextlib.suppress(InputError):
                old = _files(folders.read(target))
            for each in (*_files(model), MANIFEST):
                with (self.folder / each).open("rb") as file:
                    os.fsync(file.fileno())
                (self.folder / each).replace(target / each)
            for each in old - _files(model):
                (target / Path(each).name).unlink(missing_ok=True)


@contextlib.contextmanager
def draft(target: Path) -> Iterator[Draft]:
    if target.exists() and not target.is_dir():
        raise InputError(f"{target} is a file, and a model is saved as a folder")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with temporary.folder(target if target.exists() else target.parent) as folder:
            yield Draft(folder)
    except OSError as error:
        raise InputError(f"cannot write the model {target}: {error}") from None


def _files(model: dict[str, Any]) -> set[str]:
    kernels = {name for machine in model["machines"] for variants in machine["kernels"] for _, name in variants}
    return {*kernels, model["weights"], model["launcher"], model["openmp"]}
