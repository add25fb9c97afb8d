import lzma
import warnings
from pathlib import Path

import pytest
import released_cases
import released_models
import torch


@pytest.fixture(autouse=True)
def quiet_inference():
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse .* (beta state|implicitly disabled)|.*(tuned for|default schedule)")
        yield


@pytest.fixture(scope="session")
def data():
    return Path(__file__).with_name("data")


@pytest.fixture(scope="session")
def unpacked(data):
    return lambda name: lzma.decompress((data / f"{name}.xz").read_bytes())


@pytest.fixture(scope="session")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    released_models.extract_stored(Path(__file__).with_name("46f6c2a") / "stored.tar.xz", folder)
    return folder


@pytest.fixture(scope="session")
def operators():
    return released_cases.operators()


@pytest.fixture(scope="session")
def assert_serves(operators):
    """Check a kernel against torch on the inputs of the case with this name."""

    def dense(value):
        return value.to_dense() if isinstance(value, torch.Tensor) else value

    def check(kernel, name):
        _, inputs, function = operators[name]
        expected = function(*map(dense, inputs))
        tolerance = 0.02 if expected.dtype == torch.bfloat16 else 1e-4
        torch.testing.assert_close(dense(kernel(*inputs)), expected, atol=tolerance, rtol=tolerance, msg=name)

    return check
