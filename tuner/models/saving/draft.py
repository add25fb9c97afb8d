"""Writes a saved model's files into a draft, and checks them there."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tilewright import temporary
from tilewright.artifacts import commit
from tilewright.errors import InputError
from tilewright.runtime import cache, dlpack
from tilewright.runtime.plan.arena import HUGE_PAGE
from tilewright.runtime.saved import folder as folders
from tilewright.runtime.saved import weights
from tilewright.runtime.saved.weights import BLOCK, Checksums, Constant, Piece
from tilewright.search_space.operators.base import dtype_of

_WEIGHTS = "weights.bin"  # until it is whole, and has a digest
# The manifest's entries for the files of a draft, which the checks against eager open while it still grows.
UNFINISHED: Mapping[str, Any] = {"weights": _WEIGHTS, "checksums": Checksums(kind="crc32", pieces=[]), "files": {}}


class Draft:
    """The files so far, in `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._constants: dict[tuple[bytes, str], Constant] = {}
        self._pieces = [Piece(0, 0, 0)]
        self._append(memoryview(bytes(BLOCK)))  # an empty file cannot be mapped

    def constant(self, tensor: torch.Tensor) -> Constant:
        """Add the tensor's memory, from its first element to its last. Equal ones are stored once."""
        flat = tensor.detach().resolve_conj().resolve_neg().as_strided([dlpack.reach(tensor)], [1])
        content = flat.view(torch.uint8).numpy()
        if (key := (hashlib.sha256(content.data).digest(), dtype_of(tensor.dtype))) not in self._constants:
            self._constants[key] = Constant(self._pieces[-1].end, len(content), len(flat), key[1])
            self._append(np.pad(content, (0, -len(content) % BLOCK)).data)
        return self._constants[key]

    def library(self, path: Path, stem: str | None = None) -> str:
        """Add a library, and return its name. One from outside the cache needs a `stem`."""
        name = f"{stem}-{cache.digest(path.read_bytes())}.so" if stem else path.name
        if not (self.folder / name).exists():
            shutil.copyfile(path, self.folder / name)
        return name

    def finish(self, model: Mapping[str, Any], files: Mapping[str, bytes]) -> dict[str, Any]:
        """Write the rest, flush all to the disk and read it back. Return the model as its manifest describes it."""
        name = f"weights-{cache.digest(*(digest + dtype.encode() for digest, dtype in self._constants))}.bin"
        # Written in aligned pieces of this size, it stays in the page cache as huge pages.
        with (self.folder / _WEIGHTS).open("rb") as source, (self.folder / name).open("wb") as copy:
            shutil.copyfileobj(source, copy, HUGE_PAGE)
        (self.folder / _WEIGHTS).unlink()
        digests = {file: cache.digest(content) for file, content in files.items()}
        for file, content in files.items():
            (path := self.folder / folders.parked(file, digests[file])).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        checksums = Checksums(kind="crc32", pieces=self._pieces)
        data = json.loads(json.dumps({**model, "weights": name, "checksums": checksums, "files": digests}))
        (self.folder / folders.MANIFEST).write_bytes(folders.encoded(data))
        for path in self.folder.rglob("*"):
            temporary.flush(path)
        return self._read_back()

    def _append(self, content: memoryview) -> None:
        """Write to the weights' file. The checksums come from memory, so they show whatever the disk loses."""
        with (self.folder / _WEIGHTS).open("ab") as file:
            file.write(content)
        while content:
            if self._pieces[-1].end - self._pieces[-1].start == HUGE_PAGE:
                self._pieces.append(Piece(self._pieces[-1].end, self._pieces[-1].end, 0))
            start, end, checksum = self._pieces[-1]
            room = start + HUGE_PAGE - end
            part, content = content[:room], content[room:]
            self._pieces[-1] = Piece(start, end + len(part), zlib.crc32(part, checksum))

    def _read_back(self) -> dict[str, Any]:
        try:
            model = folders.read(self.folder)
            folders.files(self.folder, model["files"])
            for name in commit.libraries(model):
                folders.library(self.folder, name)
            constants = self._constants.values()
            weights.mapped(self.folder / model["weights"], model["checksums"], constants, (), os.cpu_count() or 1)
        except folders.Damaged:
            raise OSError("the disk did not keep what was written to it") from None
        return model


@contextlib.contextmanager
def draft(target: Path) -> Iterator[Draft]:
    """Yield an empty draft on the file system of the folder `target`."""
    if target.exists() and not target.is_dir():
        raise InputError(f"{target} is a file, and a model is saved as a folder")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with temporary.folder(target if target.exists() else target.parent) as folder:
            yield Draft(folder)
    except OSError as error:
        raise InputError(f"cannot write the model {target}: {error}") from None
