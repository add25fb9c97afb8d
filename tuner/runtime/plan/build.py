"""Builds the native driver beside its sources. setup.py runs this file, so it imports only the standard library.

A host that serves saved models has no compiler, so the driver is built with the package. After a change to its
sources in a checkout, run this file again: `python -I tuner/runtime/plan/build.py`.
"""

from __future__ import annotations

import os
import sys
import zlib
from pathlib import Path

FOLDER = Path(__file__).resolve().parent  # an editable install is a tree of links to the checkout
LIBRARY = FOLDER / "libdriver.so"
_SOURCES = [FOLDER / name for name in ("driver.c", "devices.c", "direct_call.c", "sizes.c", "snapshots.c")]
_HEADERS = [FOLDER / "driver.h", FOLDER.parent / "python.h", FOLDER.parent / "team.h"]
# Contracting a product and a sum would round differently from Python.
_OPTIONS = ["-shared", "-fPIC", "-O2", "-fno-plt", "-ffp-contract=off", "-fno-strict-aliasing", "-fvisibility=hidden"]


def source_digest() -> str:
    """Return the checksum of the sources. The library holds that of the sources which it was built from."""
    return f"crc32-{zlib.crc32(b''.join(path.read_bytes() for path in (*_SOURCES, *_HEADERS))):08x}"


def is_current() -> bool:
    """Return whether the library exists and was built from today's sources."""
    return LIBRARY.exists() and source_digest().encode() in LIBRARY.read_bytes()


def build() -> None:
    """Compile the library. A process may have the old one mapped, so that is replaced and never written over."""
    # Every process that runs a plan imports this module, and these two would add milliseconds to its start.
    import shlex
    import subprocess

    compiler = shlex.split(os.environ.get("CC", "")) or ["cc"]
    draft = LIBRARY.with_suffix(f".{os.getpid()}.tmp")
    command = [*compiler, *_OPTIONS, f'-DSOURCE_DIGEST="{source_digest()}"', *map(str, _SOURCES), "-lm"]
    try:
        subprocess.run([*command, "-o", str(draft)], check=True)
        draft.replace(LIBRARY)
    except FileNotFoundError:
        sys.exit(f"building Tilewright needs a C compiler, and {compiler[0]!r} was not found: install gcc or set CC")
    except subprocess.CalledProcessError as error:
        sys.exit(f"{shlex.join(compiler)} could not build Tilewright's driver: it exited with {error.returncode}")
    finally:
        draft.unlink(missing_ok=True)


if __name__ == "__main__" and not is_current():
    build()
