"""Random candidates of each space pass the check, which includes matrices unlike the one that was tuned on."""

import dataclasses
import random

import pytest
import torch

import tilewright as tw
from tilewright.measure.check import WrongResult
from tilewright.measure.conditions import Conditions
from tilewright.measure.sparse_problem import SparseProblem
from tilewright.ops import registry
from tilewright.search_space.hardware import ISAS, detect
from tilewright.search_space.operators.sparse import DTYPES
from tilewright.search_space.space import Workload

ops = tw.ops
CASES = {
    "left": lambda s: ops.spmm(s(150, 700), 77, bias=True, epilogue="residual+relu"),
    "left, any n": lambda s: ops.spmm(s(70, 300), tw.Dynamic(40), transpose=True),
    "right": lambda s: ops.spmm(s(83, 301), 37, side="right", transpose=True, bias=True, epilogue="gelu"),
    "right, any n": lambda s: ops.spmm(s(90, 45), tw.Dynamic(3), side="right"),
    "batch": lambda s: ops.spmm(s(2, 3, 21, 30, dtype=torch.float64), 9),
    "wide": lambda s: ops.spmm(s(9, 70000, density=0.01, dtype=torch.bfloat16), 20),
    "complex": lambda s: ops.spmm(s(33, 50, dtype=torch.complex64), 19, side="right"),
    "integers": lambda s: ops.spmm(s(33, 50, dtype=torch.int8), 21),
    "spmv": lambda s: ops.spmv(s(103, 400, density=0.4)),
    "complex spmv": lambda s: ops.spmv(s(20, 40, dtype=torch.complex128)),
    "sddmm": lambda s: ops.sddmm(s(70, 900), 45),
    "deep sddmm": lambda s: ops.sddmm(s(2, 9, 40, dtype=torch.complex64), 203),
    "half sddmm": lambda s: ops.sddmm(s(20, 30, dtype=torch.float16), 3),
    "spgemm": lambda s: ops.spgemm(s(2, 150, 60), s(2, 60, 9000, density=0.01)),
    "add": lambda s: ops.sparse_add(s(200, 300, dtype=torch.complex64), s(200, 300, dtype=torch.complex64)),
    "multiply": lambda s: ops.sparse_multiply(s(200, 300, dtype=torch.int64), s(200, 300, dtype=torch.int64)),
    "add dense": lambda s: ops.sparse_add(s(5, 40, 301), torch.ones(5, 1, 301)),
    "multiply dense": lambda s: ops.sparse_multiply(s(200, 300), torch.ones(200, 1)),
    "sum": lambda s: ops.sparse_sum(s(9000, 3, 2, dtype=torch.int16), (0, 2)),
    "total": lambda s: ops.sparse_sum(s(300, 300, dtype=torch.float16)),
}


def checked(build, workload, knobs):
    kernel = build(registry.space_of(workload), knobs)
    return registry.part(registry.FAMILIES[workload.op.family].problem)(workload, Conditions()).check(kernel)


@pytest.mark.parametrize("case", CASES)
def test_candidates_are_right(build, thinned, case, count=3):
    op, rng = CASES[case](lambda *shape, **options: thinned(*shape, **options).to_sparse()), random.Random(case)
    assert registry.operator_from(op.to_dict()) == op
    runnable = [name for name, isa in ISAS.items() if isa.flags <= detect().flags]
    for number in range(count):
        hardware = dataclasses.replace(
            detect(), isa=runnable[number % len(runnable)], extensions=(), l1=8192, l2=1 << 17
        )
        workload = Workload(op, op.sizes[0], hardware, 2)
        knobs = registry.space_of(workload).sample(rng)
        assert checked(build, workload, knobs) < 2, knobs


@pytest.mark.parametrize("knobs", [{"format": "dense"}, {"format": "rows", "height": 4}])
@pytest.mark.parametrize(("n", "side"), [(1, "left"), (21, "left"), (21, "right")])
def test_padding_does_not_turn_an_infinity_into_nan(kernel, thinned, knobs, n, side):
    a = thinned(30, 30, density=0.4)
    a[5], a[:, 5] = 0, 0
    x = torch.randn((30, n) if side == "left" else (n, 30))
    run, expected = kernel(ops.spmm(a.to_sparse(), n, side=side), **knobs), a @ x if side == "left" else x @ a
    torch.testing.assert_close(run(a.to_sparse(), x), expected)
    (x if side == "left" else x.T)[5, -1] = torch.inf
    torch.testing.assert_close(run(a.to_sparse(), x), expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_torch_can_be_timed_beside_every_operator(thinned, dtype):
    a = (dense := thinned(2, 6, 6, dtype=getattr(torch, dtype))).to_sparse()
    pointwise = (make(a, b) for make in (ops.sparse_add, ops.sparse_multiply) for b in (a, dense[0, 0]))
    for op in (ops.spmm(a, 3), ops.spmv(a), ops.sddmm(a, 3), ops.spgemm(a, a), ops.sparse_sum(a, 0), *pointwise):
        side = registry.tensor_side(op)
        assert side.baseline()(**side.for_baseline(side.sample(op.sizes[0], torch.Generator()))).numel(), op


def test_the_check_finds_a_wrong_kernel(kernel, thinned):
    a = thinned(20, 20).to_sparse()
    wrong = kernel(ops.sparse_multiply(a, a))
    with pytest.raises(WrongResult, match="elements are wrong"):
        SparseProblem(Workload(ops.sparse_add(a, a), 1, detect(), 2), Conditions()).check(wrong)
