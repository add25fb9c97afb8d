"""The kernel cache keeps native libraries on disk, each under a hash of all that went into it."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tilewright import digests, temporary
from tilewright.errors import Error

_listing: list[str] = []  # the names in the cache when it was last listed


def directory() -> Path:
    """Return the cache's folder, which need not exist yet."""
    import platformdirs  # a host that only serves bundles may not have it

    return Path(os.environ.get("TILEWRIGHT_CACHE") or platformdirs.user_cache_dir("tilewright")).absolute()


def find(key: str) -> Path | None:
    """Return the library stored under `key`. Its name holds a hash of its bytes, so a damaged one is a miss."""
    folder, prefix = directory(), f"{key}-"

    def among(names: list[str]) -> Path | None:
        paths = (folder / name for name in names if name.startswith(prefix) and name.endswith(".so"))
        return next(filter(digests.matches_name, paths), None)

    # A model looks up many kernels, and listing a large cache takes milliseconds, so the last listing is tried first.
    if path := among(_listing):
        return path
    try:
        _listing[:] = sorted(path.name for path in folder.iterdir())
    except OSError:
        return None
    return among(_listing)


def store(key: str, library: Path) -> Path:
    """Copy a library into the cache under `key`, and return the path of the copy."""
    content = library.read_bytes()
    path = directory() / f"{key}-{digests.of_bytes(content)}.so"
    with _writing():
        temporary.write_atomically(path, content)
    return path


@contextmanager
def scratch() -> Iterator[Path]:
    """Yield a temporary folder for libraries that are not yet known to be good.

    It is in the cache, since the system's temporary folder is often mounted so that nothing in it can be executed.
    """
    with ExitStack() as stack:
        with _writing():
            folder = stack.enter_context(temporary.folder(directory()))
        yield folder


@contextmanager
def _writing() -> Iterator[None]:
    """Make the cache's folder, and turn a failure to write there into an `Error` that says what to do."""
    try:
        directory().mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise Error(f"cannot write to the kernel cache {directory()} (set TILEWRIGHT_CACHE): {error}") from None
