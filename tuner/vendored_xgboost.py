"""This module finds XGBoost: the environment's own, or else the copy that setup.py puts inside this package.

XGBoost cannot be a dependency. `xgboost` and `xgboost-cpu` install the same files, so asking for either overwrites the
other, and `xgboost` also brings CUDA libraries.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from importlib.machinery import PathFinder
from pathlib import Path

from tilewright.errors import TuningError

FOLDER = str(Path(__file__).with_name("site-packages"))


@contextlib.contextmanager
def importable() -> Iterator[None]:
    """Let imports in this context fall back on the package's copy. A failed import becomes a `TuningError`."""
    sys.path.append(FOLDER)
    try:
        yield
    except ImportError as error:
        raise TuningError(f"tuning needs XGBoost ({error}): install xgboost-cpu, or Tilewright again") from None
    finally:
        sys.path.remove(FOLDER)


def xgboost_version() -> str:
    """Return the version of the XGBoost that would be imported, without importing it."""
    spec = PathFinder.find_spec("xgboost", [*sys.path, FOLDER])
    if spec and spec.origin:
        version_file = Path(spec.origin).with_name("VERSION")
        if version_file.exists():
            return version_file.read_text().strip()
    return "not installed"
