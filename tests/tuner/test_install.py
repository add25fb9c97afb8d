"""What an installation holds, which XGBoost it uses, and that it claims none."""

import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import tilewright as tw
from tilewright import vendored_xgboost

ROOT = Path(__file__).parents[2]
LEARN = """
from tilewright.cost_model import boosting
from tilewright.measure import binaries
print(boosting.xgboost.__file__, binaries.versions()["xgboost"])
"""


def test_no_extra_installs_a_distribution_of_xgboost():
    assert not [each for each in importlib.metadata.requires("tilewright") if "xgboost" in each.lower()]


def test_the_carried_xgboost_serves_where_there_is_none(python):
    hidden = """
import sys
from importlib.machinery import PathFinder
from tilewright import vendored_xgboost
find = PathFinder.find_spec
PathFinder.find_spec = lambda name, path=None, *rest: find(
    name, [each for each in path or sys.path if each == vendored_xgboost.FOLDER] if name == "xgboost" else path, *rest
)
"""
    file, version = python(hidden + LEARN + "assert vendored_xgboost.FOLDER not in sys.path").split()
    assert (Path(file).parents[1], version) == (Path(vendored_xgboost.FOLDER), "3.2.0")


def test_the_users_xgboost_comes_first(python, tmp_path):
    (own := tmp_path / "xgboost").mkdir()
    (own / "__init__.py").touch()
    (own / "VERSION").write_text("2.9.9\n")
    assert python(LEARN, PYTHONPATH=str(tmp_path)).split() == [str(own / "__init__.py"), "2.9.9"]


def test_with_no_xgboost_the_error_says_what_to_install():
    with pytest.raises(tw.Error, match="install xgboost-cpu"), vendored_xgboost.importable():
        importlib.import_module("a_missing_xgboost")


def test_a_build_in_an_updated_checkout_leaves_out_the_modules_of_an_earlier_one(tmp_path):
    for name in ("LICENSE", "MANIFEST.in", "NOTICE", "README.md", "pyproject.toml", "setup.py"):
        shutil.copy(ROOT / name, tmp_path)
    for name in ("records", "schedules", "search_space", "tuner"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__", "site-packages"))
    built = tmp_path / "build" / "lib" / "tilewright"
    built.mkdir(parents=True)
    (built / "moved.py").touch()
    subprocess.run([sys.executable, "setup.py", "--quiet", "build_py"], cwd=tmp_path, check=True)
    assert (built / "runtime" / "plan" / "libdriver.so").exists() and not (built / "moved.py").exists()
