import warnings

import pytest
import torch

from tilewright.ops import registry
from tilewright.search_space.hardware import detect
from tilewright.search_space.space import Workload


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Sparse .* (beta state|implicitly disabled)")
        yield


@pytest.fixture(scope="session")
def thinned():
    """A dense tensor of which about `density` is not zero."""

    def make(*shape, density=0.3, dtype=torch.float32):
        values = torch.randn(shape, dtype=dtype) if dtype.is_floating_point or dtype.is_complex else None
        return (torch.randint(1, 9, shape).to(dtype) if values is None else values) * (torch.rand(shape) < density)

    return make


@pytest.fixture(scope="session")
def kernel(build):
    """The default kernel of an operator, or the one nearest to some knobs."""
    kernels = {}

    def make(op, **knobs):
        if (key := (op, *knobs.items())) not in kernels:
            space = registry.space_of(Workload(op, op.sizes[-1], detect(), 2))
            chosen = space.nearest({**space.analytic_best, **knobs})
            assert chosen.items() >= knobs.items()
            kernels[key] = build(space, chosen)
        return kernels[key]

    return make
