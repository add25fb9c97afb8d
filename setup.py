"""Puts XGBoost's CPU build inside the package, for environments that have no XGBoost. See tuner/carried.py."""

import importlib.metadata
import shutil
import sysconfig
from pathlib import Path

from setuptools import setup

CARRIED = Path(__file__).with_name("tuner") / "site-packages"

# The build's own environment has it, by pyproject.toml. Without build isolation there may be none.
for xgboost in importlib.metadata.distributions(name="xgboost-cpu"):
    # A process may have the last copy mapped, so that is never written over. It is whole if it has its note.
    note, release = CARRIED / "release.txt", f"xgboost-cpu {xgboost.version}\n{xgboost.read_text('WHEEL')}"
    if not note.exists() or note.read_text() != release:
        shutil.rmtree(CARRIED, ignore_errors=True)
        for name in ("xgboost", "xgboost_cpu.libs"):
            shutil.copytree(xgboost.locate_file(name), CARRIED / name, ignore=shutil.ignore_patterns("__pycache__"))
        note.write_text(release)
    break

setup(options={"bdist_wheel": {"plat_name": sysconfig.get_platform()}})
