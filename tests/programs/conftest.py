import dataclasses

import pytest

import tilewright as tw
from tilewright.ops import registry
from tilewright.search_space.hardware import ISAS, detect
from tilewright.search_space.space import Workload


@pytest.fixture(scope="session")
def space_of():
    """With `rng`, for a random instruction set, cache size and thread count."""

    def make(op, rng=None):
        hardware, threads = detect(), 2
        if rng:
            isa = rng.choice([name for name, isa in ISAS.items() if isa.flags <= hardware.flags])
            sizes = {"l1": rng.choice([4, 32]) << 10, "l2": rng.choice([32, 1024]) << 10}
            hardware, threads = dataclasses.replace(hardware, isa=isa, extensions=(), **sizes), rng.choice([1, 2, 3, 8])
        return registry.space_of(Workload(op, op.sizes[-1], hardware, threads))

    return make


@pytest.fixture(scope="session")
def kernel_of(space_of, build):
    """An operator's default kernel or, with `rng`, a random one."""

    def make(op, rng=None):
        space = space_of(op, rng)
        return build(space, space.sample(rng) if rng else space.analytic_best)

    return make


@pytest.fixture(scope="session")
def fused(kernel_of):
    return lambda function, *inputs, **options: kernel_of(tw.ops.from_function(function, inputs, **options))
