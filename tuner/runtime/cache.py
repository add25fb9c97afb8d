"""Native libraries on disk, each under a hash of all that went into it."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tilewright import temporary
from tilewright.errors import Error


def directory() -> Path:
    import platformdirs  # a host that only serves bundles may not have it

    return Path(os.environ.get("TILEWRIGHT_CACHE") or platformdirs.user_cache_dir("tilewright")).absolute()


def digest(*parts: str | bytes) -> str:
    encoded = (part.encode() if isinstance(part, str) else part for part in parts)
    return hashlib.sha256(b"\0".join(encoded)).hexdigest()[:32]


def find(key: str) -> Path | None:
    """The library stored under `key`. Its name holds a hash of its bytes, so a damaged one is a miss."""
    for path in sorted(directory().glob(f"{key}-*.so")):
        if intact(path):
            return path
    return None


def intact(path: Path) -> bool:
    try:
        return path.stem.endswith(f"-{digest(path.read_bytes())}")
    except OSError:
        return False


def store(key: str, library: Path) -> Path:
    content = library.read_bytes()
    path = directory() / f"{key}-{digest(content)}.so"
    with _writing():
        write_atomically(path, content)
    return path


def write_atomically(path: Path, content: bytes) -> None:
    """Replace the file by one with this content, as `temporary.replacing` does."""
    with temporary.replacing(path) as draft:
        draft.write_bytes(content)


@contextmanager
def scratch() -> Iterator[Path]:
    """A folder for libraries that are not yet known to be good. It is in the cache, since the system's
    temporary folder is often mounted so that nothing in it can be executed."""
    with ExitStack() as stack:
        with _writing():
            folder = stack.enter_context(temporary.folder(directory()))
        yield folder


@contextmanager
def _writing() -> Iterator[None]:
    try:
        directory().mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise Error(f"cannot write to the kernel cache {directory()} (set TILEWRIGHT_CACHE): {error}") from None
