"""Finds the packages, builds the native driver, and carries XGBoost's CPU build for environments that have no XGBoost.

See tuner/runtime/plan/build.py and tuner/vendored_xgboost.py.
"""

import importlib.metadata
import runpy
import shutil
import sysconfig
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
CARRIED = ROOT / "tuner" / "site-packages"
PACKAGE_FOLDERS = {
    "tilewright": "tuner",
    "tilewright.records": "records",
    "tilewright.schedules": "schedules",
    "tilewright.search_space": "search_space",
}


def packages() -> list[str]:
    """Return the four top packages and every package below them."""
    below = {f"{top}.{name}" for top, folder in PACKAGE_FOLDERS.items() for name in find_packages(ROOT / folder)}
    return sorted({*PACKAGE_FOLDERS, *below})


def carry_code(xgboost: importlib.metadata.Distribution) -> None:
    """Copy XGBoost and its libraries. A process may have the last copy mapped, so that is never written over."""
    note, release = CARRIED / "release.txt", f"xgboost-cpu {xgboost.version}\n{xgboost.read_text('WHEEL')}"
    if note.exists() and note.read_text() == release:  # the note is written last, so the copy is whole
        return
    shutil.rmtree(CARRIED, ignore_errors=True)
    for name in ("xgboost", "xgboost_cpu.libs"):
        shutil.copytree(xgboost.locate_file(name), CARRIED / name, ignore=shutil.ignore_patterns("__pycache__"))
    note.write_text(release)


def carry_licenses(xgboost: importlib.metadata.Distribution) -> None:
    """Put XGBoost's licence beside it, with its wheel's metadata and list of bundled libraries.

    That wheel names the Apache License 2.0 but does not hold its text, which is the same as ours.
    """
    folder = CARRIED / "licenses"
    metadata = xgboost.locate_file(f"xgboost_cpu-{xgboost.version}.dist-info")
    about_installing = shutil.ignore_patterns("INSTALLER", "RECORD", "REQUESTED", "WHEEL")
    shutil.copytree(metadata, folder, ignore=about_installing, dirs_exist_ok=True)
    for name in ("LICENSE", "NOTICE"):
        shutil.copyfile(ROOT / name, folder / name)


# The build's own environment has it, by pyproject.toml. Without build isolation there may be none.
if xgboost := next(iter(importlib.metadata.distributions(name="xgboost-cpu")), None):
    carry_code(xgboost)
    carry_licenses(xgboost)

# The driver needs no Python headers and runs under any Python, so it is a plain library among the package's data.
runpy.run_path(str(ROOT / "tuner" / "runtime" / "plan" / "build.py"), run_name="__main__")

# setuptools would ship all that an earlier build left there. Modules that have moved since would then hide the
# stand-ins through which old pickles load.
shutil.rmtree(ROOT / "build" / "lib", ignore_errors=True)

setup(
    packages=packages(),
    package_dir=PACKAGE_FOLDERS,
    options={"bdist_wheel": {"plat_name": sysconfig.get_platform()}},
)
