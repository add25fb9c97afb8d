"""Random operators for a GPU, and the check of a kernel."""

import torch

import tilewright as tw
from tilewright.measure.check import check
from tilewright.ops import registry
from tilewright.search_space.hardware import typical
from tilewright.search_space.space import Workload


def space_of(op, isa="sm_90"):
    return registry.space_of(Workload(op, op.sizes[-1], typical(isa), 1))


def sample_of(space, engine, rng):
    return next(knobs for knobs in (space.sample(rng) for _ in range(100)) if knobs["engine"] == engine)


def assert_correct(kernel, device=torch.device("cpu")):  # noqa: B008
    op = kernel.op
    constants, cases = registry.tensor_side(op, device).cases(op.sizes[-1], torch.Generator().manual_seed(1))
    # A Dynamic operator has a case for every small m, which is for the CPU's tiles.
    check(kernel.bind(**constants), [*cases[:-2:6], *cases[-2:]], getattr(torch, op.output.dtype), device)


def extent(rng, most):
    return rng.choice(
        [rng.randint(1, 20), rng.randint(21, most), 8 * rng.randint(1, most // 8), 64 * rng.randint(1, most // 64)]
    )


def random_product(rng, dtype):
    m, n, k = extent(rng, 150), extent(rng, 200), extent(rng, 500)
    epilogue = rng.choice(
        [None, "relu", "residual+relu", *(() if dtype == "int8" else ("gelu", "silu+residual", "gelu_tanh"))]
    )
    if dtype == "int8" or rng.random() < 0.5:
        extents = (tw.Dynamic(size) if rng.random() < 0.2 else size for size in (rng.randint(1, 3), m, n, k))
        turned = {name: rng.random() < 0.5 for name in ("transpose_a", "transpose_b")}
        return tw.ops.batch_matmul(*extents, dtype=dtype, epilogue=epilogue, **turned)
    bias = rng.random() < 0.6
    return tw.ops.linear(
        *(tw.Dynamic(m) if rng.random() < 0.3 else m, n, k),
        dtype=dtype,
        bias=bias,
        epilogue=epilogue,
        alpha=rng.choice([1, 1, -0.3]),
        beta=rng.choice([1, 0, 1.7]) if bias else 1,
        weight_layout=rng.choice(["nk", "kn"]),
        transpose_output=rng.random() < 0.25,
    )
