"""Programs that an earlier release lowered: their records' knobs, and the copies that those records hold."""

import json
import lzma
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from magnitudes import awkward_rows
from torch.testing import assert_close
from tvm import te

import tilewright as tw
from tilewright.migrations import knobs as migrations
from tilewright.ops import registry
from tilewright.search_space.hardware import Hardware
from tilewright.search_space.space import Workload

FUNCTIONS = {
    "layer_norm": (lambda x: F.layer_norm(x, (768,), eps=1e-12), (14, 768)),
    "var": (lambda x: x.var(1), (14, 768)),
    "std": (lambda x: x.std(1, correction=0), (14, 768)),
    "log2": (torch.log2, (14, 768)),
    "columns": (lambda x: x.var(0), (4096, 256)),
    "whole": (lambda x: x.std(), (512, 512)),
    "product": (lambda x: F.silu(F.group_norm((x @ x.T)[None], 4)), (64, 64)),
    "resized": (lambda x: F.interpolate(x, scale_factor=(1.2, 1.5), mode="bilinear"), (1, 1, 4, 2)),
}
HARDWARE = Hardware("any", "avx2", cores=2)


def operator(name):
    function, shape = FUNCTIONS[name]
    return tw.ops.from_function(function, [torch.empty(shape)])


@pytest.fixture(scope="module")
def released():
    """What commit db2cb5b made of each function: the operator as its records hold it, and some candidates."""
    return json.loads(lzma.decompress(Path(__file__).with_name("released_programs.json.xz").read_bytes()))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_keys_stay_and_recorded_knobs_still_name_a_candidate(released, name):
    op, stored = operator(name), registry.operator_from(released[name]["operator"])
    assert op.key == stored.key
    for each in (op, stored):
        space = registry.space_of(Workload(each, 1, HARDWARE, 2))
        for knobs in released[name]["knobs"]:
            adopted = migrations.candidate(space, knobs, 1)
            assert adopted in space
            if name in ("layer_norm", "var", "std", "log2"):
                assert adopted == knobs
            elif name == "columns":  # now in two steps
                assert (adopted["0.vector"], adopted["0.unroll"]) == (knobs["vector"], knobs["unroll"])
        assert space.candidate({"rows": 4}) is None


@pytest.mark.parametrize("name", ["layer_norm", "var", "std", "log2"])
def test_a_records_own_copy_gives_the_corrected_kernel(released, kernel_of, name):
    x = awkward_rows(768, torch.float32)
    x[-1] = 2.0 ** (torch.arange(768) % 200 - 100) if name == "log2" else x[-1]
    stored = registry.operator_from(released[name]["operator"])
    assert_close(kernel_of(stored)(x), kernel_of(operator(name))(x), rtol=0, atol=0, equal_nan=True)


def test_a_logarithm_in_te_is_exact_at_powers(kernel_of):
    x = te.placeholder((81,))
    kernel = kernel_of(tw.ops.from_te([x, te.compute((81,), lambda i: te.log2(x[i]))]))
    assert kernel(torch.tensor([math.ldexp(1, n) for n in range(-40, 41)])).tolist() == list(range(-40, 41))
