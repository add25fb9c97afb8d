import shutil

import pytest

import tilewright as tw


@pytest.fixture(scope="session")
def operators():
    return {
        "layer": tw.ops.linear(4, 40, 24, bias=True, epilogue="relu"),
        "decode": tw.ops.linear(1, 40, 24),
        "dynamic": tw.ops.linear(tw.Dynamic(1, 32), 70, 48, epilogue="residual"),
    }


@pytest.fixture(scope="session")
def tuned_once(tmp_path_factory, operators, private_cache):
    path = tmp_path_factory.mktemp("tuned") / "tuning.db"
    tw.tune(operators, path, trials=3, threads=2, progress=False)
    return path


@pytest.fixture
def tuned(tuned_once, tmp_path):
    """A private copy of a database in which `operators` are tuned for two threads."""
    return shutil.copy(tuned_once, tmp_path / "tuned.db")
