"""Writes an export or a report to a file, without harm to a database that is named by mistake."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from typing import IO

from tilewright import temporary
from tilewright.errors import Error, InputError
from tilewright.records.store.connection import is_sqlite, path_of


@contextlib.contextmanager
def replacing(output: str | os.PathLike[str]) -> Iterator[IO[str]]:
    """Open a text stream whose content replaces the file only once it is complete. Never replace a database."""
    path = path_of("output", output)
    if path.is_dir() or not path.parent.is_dir():
        raise InputError(f"cannot write {path}: " + ("it is a folder" if path.is_dir() else "its folder is missing"))
    try:
        if (path.exists() and not path.is_file()) or str(path).startswith(("/dev/std", "/dev/fd/")):
            with path.open("a", encoding="utf-8") as stream:  # a pipe, a device, or what the shell has opened
                yield stream
            return
        if path.exists() and is_sqlite(path):
            raise InputError(f"{path} is a database; it was left as it is")
        with temporary.replacing(path.resolve()) as draft:
            with draft.open("w", encoding="utf-8") as stream:
                yield stream
            if path.exists():
                shutil.copymode(path, draft)
    except OSError as error:
        raise Error(f"cannot write {path} ({error.strerror})") from None
