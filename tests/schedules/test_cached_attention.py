"""Attention of the last tokens over a cache."""

import dataclasses
import math
import random

import pytest
import torch
from torch.testing import assert_close

import tilewright as tw
from tilewright.ops import registry
from tilewright.ops.aten.caches import CACHED_ATTENTION
from tilewright.search_space.hardware import ISAS, detect
from tilewright.search_space.space import Workload


@pytest.mark.parametrize("seed", range(24))
def test_a_kernel_agrees_with_torch_at_any_length(build, seed):
    rng, single = random.Random(seed), seed % 3
    shared, group, depth = rng.choice([1, 3]), rng.choice([1, 2, 3, 4, 7]), rng.choice([8, 20, 64])
    dtype = rng.choice([torch.float16, torch.float32])

    def inputs(batch, queries, keys):
        k, v = (torch.randn(keys, batch, shared, depth).to(dtype).movedim(0, 2) for _ in range(2))
        padding = torch.arange(keys) < torch.randint(keys, (batch, 1, 1, 1))
        return torch.randn(batch, shared * group, queries, depth), k, v, torch.where(padding, -math.inf, 0.0)

    def attend(q, k, v, bias):
        return CACHED_ATTENTION(q, k, v, bias, 0.3)

    batch, queries, keys = tw.Dynamic(2), tw.Dynamic(40), tw.Dynamic(900)
    dynamic = {0: {0: batch} | ({} if single else {2: queries}), 1: {0: batch, 2: keys}, 2: {0: batch, 2: keys}}
    op = tw.ops.from_function(attend, inputs(2, 1 if single else 40, 900), dynamic=dynamic | {3: {0: batch, 3: keys}})
    isa = rng.choice([name for name, each in ISAS.items() if not each.gpu and each.flags <= detect().flags])
    hardware = dataclasses.replace(detect(), isa=isa, extensions=())
    space = registry.space_of(Workload(op, op.sizes[-1], hardware, rng.choice([1, 2, 5])))
    kernel = build(space, space.sample(rng))
    for rows, new, length in ((1, 1, 1), (2, 7, 7), (3, 37, 150), (1, 2, 517)):
        given = inputs(rows, 1 if single else new, length)
        assert_close(kernel(*given), attend(*given), atol=2e-5, rtol=1e-4)
