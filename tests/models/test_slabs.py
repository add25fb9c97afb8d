"""Small packed weights share huge pages."""

import torch
from torch.testing import assert_close

from tilewright.graph.weights.slabs import Slabs


def test_small_packed_weights_are_gathered_on_huge_pages():
    slabs, weights = Slabs(), [torch.randn(250_001) for _ in range(12)]
    moved = list(map(slabs.moved, weights))
    assert [new is old for new, old in zip(moved, weights, strict=True)] == [True] * 2 + [False] * 10
    assert moved[2].data_ptr() % (2 << 20) == 0
    assert all(tensor.data_ptr() % 64 == 0 for tensor in moved)
    assert_close(moved, weights, rtol=0, atol=0)
