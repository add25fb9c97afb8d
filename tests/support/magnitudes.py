"""Rows that are constant, offset, huge or tiny, for the CPU's kernels and the GPU's alike."""

import math

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright.ops import registry

ROUNDING_FORMATS = [
    tw.WeightFormat("uint4", 32),
    tw.WeightFormat("uint4", 32, zeros="rescale"),
    tw.WeightFormat("fp4_e2m1", 32),
    tw.WeightFormat("int8"),
]
NORMS = {
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:], eps=1e-12),
    "group_norm": lambda x: F.group_norm(x[:, None], 1)[:, 0],
    "instance_norm": lambda x: F.instance_norm(x[None])[0],
    "batch_norm": lambda x: F.batch_norm(x.T, None, None, training=True).T,
    "var": lambda x: x.var(1, keepdim=True),
    "std": lambda x: x.T.std(0, correction=0)[:, None],
}


def assert_rounds_any_magnitude(kernel_of, form):
    """With int8 activations, down to the least subnormal and up to the largest float."""
    generator = torch.Generator().manual_seed(0)
    sizes = torch.tensor([1, 1, 0, 1e-45, 1e-43, 1e-41, 1e-38, 1e-37, 1e-36, 1e-30, 1, 1e30, 1e37, 3.4e38])
    x = (torch.rand(len(sizes), 96, generator=generator).double() * sizes[:, None]).float()
    x[0, 5], x[1, 70] = math.nan, -math.inf
    op = tw.ops.quantized_linear(len(x), 20, 96, form, activations="int8")
    kernel = kernel_of(op)
    for size in (1e-3, 1e3):
        weight = tw.QuantizedWeight.from_float(torch.randn(20, 96, generator=generator) * size, form)
        y, exact = kernel(x, weight).double(), x.double() @ weight.dequantize(torch.float64).T
        assert y[:2].isnan().all() and not y[2].any()
        rows = exact.abs().amax(1) < 1e38
        assert rows.sum() >= len(x) - 4
        # Each block's share of a subnormal result is rounded.
        allowed = 0.02 * exact[rows].norm(dim=1) + 8 * 2.0**-149
        shares = (y - exact)[rows].norm(dim=1) / allowed
        assert (shares <= 1).all(), shares
        expected = registry.tensor_side(op).reference(x, weight)[0]
        shares = (y - expected)[rows].norm(dim=1) / allowed
        assert (shares <= 1).all(), shares


def awkward_rows(length, dtype):
    """Five constant rows, and then others."""
    limits, generator = torch.finfo(dtype), torch.Generator().manual_seed(length)
    noise = torch.randn(length, generator=generator, dtype=torch.float64)
    signs, first = (-1.0) ** torch.arange(length).double(), (torch.arange(length) == 0).double()
    # The squares of a float64 row must be finite, as in eager.
    huge, tiny = (1e150, 1e-150) if dtype == torch.float64 else (limits.max, limits.tiny * 4)
    rows = [torch.full_like(noise, n) for n in (12345.678, 0.7, 100.1, min(1e9 + 64, limits.max), limits.max)]
    rows += [noise, noise * 3 + 0.5 / limits.eps, noise + first * 1e4, first + 1 / limits.eps, noise * tiny]
    rows += [signs * size for size in (min(1e18, huge), min(2e19, huge), huge)] + [(1 - 2 * first) * huge]
    return torch.stack(rows).to(dtype)


def assert_normalises_any_row(kernel_of, name, length, dtype):
    """The reference is eager's in float64, after the first element is taken from its row, which changes no result."""
    x, function, limits = awkward_rows(length, dtype), NORMS[name], torch.finfo(dtype)
    y, exact = kernel_of(tw.ops.from_function(function, [x]))(x), function(x.double() - x[:, :1].double())
    assert not y[:5].any()
    fits = exact.to(dtype).isfinite()
    assert torch.equal(y.isfinite(), fits)
    sizes = exact.abs() + exact.square().mean(1, keepdim=True).sqrt().nan_to_num(0, 0) + limits.tiny
    roundings = 4 * length if dtype == torch.float64 else 2
    assert ((y.double() - exact).abs() <= roundings * limits.eps * sizes)[fits].all()
