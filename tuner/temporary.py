"""This module makes temporary folders that are cleaned up even after a kill, and replaces files atomically.

Each folder is locked by its owner, and the system drops a lock when its holder dies. Making a folder first removes the
folders beside it that nobody holds.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

_PREFIX, _LOCK = ".tilewright-temporary-", "lock"


@contextlib.contextmanager
def folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield an empty, private folder within `parent`, or else within the system's temporary folder."""
    sweep(parent)
    lock = None
    while lock is None:  # another process may sweep the folder before it is locked
        root = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        lock = _try_lock(root)
    owner = os.getpid()
    try:
        (root / "files").mkdir()
        yield root / "files"
    finally:
        if os.getpid() == owner:  # a forked child leaves the folder to its parent
            _remove(root, lock)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to. That file replaces `path` once it is whole and on the disk.

    A reader finds the old content or the new, even after a loss of power. A process that has the old file open or
    mapped keeps it.
    """
    with folder(path.parent) as scratch:
        draft = scratch / path.name
        yield draft
        flush(draft)
        draft.replace(path)
        flush(path.parent)


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file by one with this content, as `replacing` does."""
    with replacing(path) as draft:
        draft.write_bytes(content)


def flush(path: Path) -> None:
    """Wait until a file's content, or a folder's list of names, is on the disk. A delayed write fails here."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        # Some file systems cannot flush a folder, and a folder may be writable but not readable.
        if error.errno not in (errno.EINVAL, errno.EACCES) or not path.is_dir():
            raise


@contextlib.contextmanager
def locked(path: Path) -> Iterator[None]:
    """Let one writer at a time into the folder `path`, whichever user or container it comes from."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would leave it locked by a child that was forked meanwhile
        os.close(descriptor)


def sweep(parent: Path | None = None) -> None:
    """Remove what this user's killed processes left in `parent`."""
    for root in (parent or Path(tempfile.gettempdir())).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            is_ours = not root.is_symlink() and root.lstat().st_uid == os.getuid()
            if is_ours and (lock := _try_lock(root)) is not None:
                _remove(root, lock)


def _try_lock(root: Path) -> int | None:
    """Lock a temporary folder and return the descriptor, or None if another process has it or the folder is gone."""
    with contextlib.ExitStack() as stack, contextlib.suppress(BlockingIOError, FileNotFoundError):
        lock = os.open(root / _LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        stack.callback(os.close, lock)
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.path.samestat(os.fstat(lock), (root / _LOCK).stat()):
            stack.pop_all()
            return lock
    return None


def _remove(root: Path, lock: int) -> None:
    shutil.rmtree(root, ignore_errors=True)
    os.close(lock)
    with contextlib.suppress(OSError):  # on NFS, an open file keeps its folder
        root.rmdir()
