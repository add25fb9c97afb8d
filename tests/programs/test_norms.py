import random

import pytest
import torch
import torch.nn.functional as F
from magnitudes import NORMS, assert_normalises_any_row
from torch.testing import assert_close


@pytest.mark.parametrize(
    ("length", "dtype"),
    [(768, torch.float32), (19, torch.float32), (70_000, torch.float32), (100, torch.bfloat16), (100, torch.float64)],
    ids=str,
)
@pytest.mark.parametrize("name", NORMS)
def test_constant_offset_huge_and_tiny_rows(kernel_of, name, length, dtype):
    rng = random.Random(f"{name} {length} {dtype}")
    assert_normalises_any_row(lambda op: kernel_of(op, rng), name, length, dtype)


def test_a_variance_is_finite_although_its_squares_are_not(fused):
    alternating, pair = torch.tensor([1e18, -1e18]).repeat(500), torch.tensor([2e19, -2e19])
    assert fused(torch.var, alternating)(alternating).item() == pytest.approx(1.001001e36)
    assert fused(torch.std, pair)(pair).item() == pytest.approx(2.828427e19)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.rms_norm(x, x.shape[1:]),
        lambda x: F.normalize(x),
        lambda x: torch.linalg.vector_norm(x, dim=1),
        lambda x: x.logsumexp(1),
        lambda x: x.softmax(1),
        lambda x: x.log_softmax(1),
    ],
)
def test_other_norms_are_eagers_on_such_rows(fused, function):
    noise = torch.randn(100, generator=torch.Generator().manual_seed(0))
    x = torch.stack([noise * 0 + 12345.678, noise + 1e6, noise * 1e17, noise * 1e30, noise * 1e-18, noise * 0])
    assert_close(fused(function, x)(x), function(x), rtol=1e-5, atol=1e-30)
