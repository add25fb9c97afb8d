"""XGBoost: the environment's own, or else the copy that setup.py puts inside this package.

It cannot be a dependency. `xgboost` and `xgboost-cpu` install the same files, so asking for either overwrites the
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
    """Imports find the copy, after all else."""
    sys.path.append(FOLDER)
    try:
        yield
    except ImportError as error:
        raise TuningError(f"tuning needs XGBoost ({error}): install xgboost-cpu, or Tilewright again") from None
    finally:
        sys.path.remove(FOLDER)


def xgboost_version() -> str:
    """That of the one that would be imported."""
    found = PathFinder.find_spec("xgboost", [*sys.path, FOLDER])
    if found and found.origin and (file := Path(found.origin).with_name("VERSION")).exists():
        return file.read_text().strip()
    return "not installed"
