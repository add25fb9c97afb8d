import copy
import gc
import mmap
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import tvm
import tvm_ffi
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import tilewright as tw
from tilewright.ops import registry
from tilewright.search_space.hardware import detect
from tilewright.search_space.space import Workload


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def offset(tensor):
    """The same values, one element into their buffer."""
    return torch.empty(tensor.numel() + 1)[1:].view(tensor.shape).copy_(tensor)


@pytest.fixture(scope="module")
def kernels(tuned_once, operators):
    return {name: tw.load(op, tuned_once, threads=2) for name, op in operators.items()}


@pytest.fixture
def tensors():
    return torch.randn(4, 24), torch.randn(40, 24), torch.randn(40)


def test_offset_views_as_input_weight_and_output(kernels, tensors):
    out = offset(torch.zeros(4, 40))
    assert kernels["layer"](*map(offset, tensors), out=out) is out
    assert_close(out, F.linear(*tensors).relu())


@pytest.mark.parametrize(
    "variant",
    [
        lambda x: x,
        offset,
        lambda x: x.T.contiguous().T,
        lambda x: x.repeat_interleave(2, dim=1)[:, ::2],
        lambda x: x[:1].expand(4, 24),
        lambda x: x.view(2, 2, 24),
        lambda x: x.as_strided((4, 1, 24), (24, 7, 1)),
        lambda x: x.clone().requires_grad_(),
        torch.nn.Parameter,
        torch._neg_view,
        lambda x: torch._efficientzerotensor(4, 24),
    ],
)
def test_any_strides_give_the_same_result_on_first_and_later_calls(kernels, tensors, variant):
    x, weight, bias = tensors
    layer = kernels["layer"].bind(weight=torch.nn.Parameter(weight), bias=bias)
    layer(x)
    expected = F.linear(variant(x).detach() + 0.0, weight, bias).relu()
    for _ in range(2):
        y = layer(variant(x))
        assert y.is_contiguous()
        assert_close(y, expected)


def test_numpy_and_tvm_tensors_come_back_as_their_own_kind(kernels, tensors):
    expected, arrays = F.linear(*tensors).relu(), [tensor.numpy() for tensor in tensors]
    frozen = arrays[0].copy()
    frozen.flags.writeable = False
    for x in (arrays[0], frozen, arrays[0][::-1].copy()[::-1], arrays[0].astype(">f4")):
        y = kernels["layer"](x, *arrays[1:])
        assert isinstance(y, np.ndarray)
        assert_close(torch.from_numpy(y), expected)
    y = kernels["layer"](*map(tvm.runtime.tensor, arrays))
    assert isinstance(y, tvm_ffi.Tensor)
    assert_close(torch.from_dlpack(y), expected)
    out = np.zeros((4, 40), np.float32)
    assert kernels["layer"](*arrays, out=out) is out
    assert_close(torch.from_numpy(out), expected)


def test_contiguous_tensors_are_not_copied(kernels, tensors):
    x, weight, bias = tensors
    layer, out = kernels["layer"].bind(weight, bias), torch.empty(4, 40)
    with torch.profiler.profile() as profile:
        layer(x, out=out)
        layer(x)
    assert not {"aten::copy_", "aten::clone", "aten::addmm"} & {event.name for event in profile.events()}


def test_out_may_overlap_an_input_or_be_strided(kernels, tensors):
    x, weight, bias = tensors
    buffer = torch.zeros(160)
    inside = buffer[10:106].view(4, 24).copy_(x)
    assert_close(kernels["layer"](inside, weight, bias, out=buffer.view(4, 40)), F.linear(*tensors).relu())
    assert_close(kernels["layer"](*tensors, out=torch.zeros(40, 4).T), F.linear(*tensors).relu())

    x, weight, total = torch.randn(9, 48), torch.randn(70, 48), torch.randn(9, 70)
    expected = x @ weight.T + total
    assert_close(kernels["dynamic"](x, weight, total, out=total), expected)


def test_a_dynamic_kernel_runs_at_any_size(kernels):
    weight = torch.randn(70, 48)
    layer = kernels["dynamic"].bind(weight=weight)
    for batch in [(), (0,), (1,), (2,), (31,), (33,), (1000,), (3, 5), (2, 0, 3)]:
        x, residual = torch.randn(*batch, 48), torch.randn(*batch, 70)
        assert_close(layer(x, residual=residual), x @ weight.T + residual)
        assert_close(layer(x, residual), x @ weight.T + residual)
        with pytest.raises(tw.Error, match="residual must have shape"):
            layer(x, residual[..., :69])
    assert list(kernels["dynamic"].knobs) == [1, 32]


def test_bind_takes_a_copy(kernels, tensors):
    x, weight, bias = tensors
    layer, expected = kernels["layer"].bind(weight, bias), F.linear(*tensors).relu()
    weight.zero_()
    bias.zero_()
    assert_close(layer(x), expected)
    assert_close(kernels["decode"].bind(weight=weight, bias=None)(x[:1]), torch.zeros(1, 40))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda layer: layer(torch.zeros(4, 24)), r"shape \(4, 24\).*takes \(1, 24\)"),
        (lambda layer: layer(torch.zeros(1, 25)), r"shape \(1, 25\)"),
        (lambda layer: layer(torch.zeros(())), r"shape \(\)"),
        (lambda layer: layer(torch.zeros(1, 24).double()), "must be float32, not float64"),
        (lambda layer: layer(torch.zeros(1, 24).int()), "must be float32, not int32"),
        (lambda layer: layer(torch.zeros(1, 24, device="meta")), "is on meta"),
        (lambda layer: layer(torch.zeros(1, 24).to_sparse()), "dense"),
        (lambda layer: layer([0.0] * 24), "not a list"),
        pytest.param(
            lambda layer: torch.jit.trace(lambda x: layer(x), torch.zeros(1, 24)),
            "cannot be traced",
            marks=pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no jit.trace"),
        ),
        (lambda layer: torch.vmap(layer)(torch.zeros(3, 1, 24)), "vmap"),
        (lambda layer: layer(), r"expected \(x\)"),
        (lambda layer: layer(torch.zeros(1, 24), torch.zeros(1, 24)), r"expected \(x\)"),
        (lambda layer: layer(torch.zeros(1, 24), out=torch.zeros(1, 41)), r"out must have shape \(1, 40\)"),
        (lambda layer: layer(torch.zeros(1, 24), out=torch.zeros(1, 1).expand(1, 40)), "expanded"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*torch.jit.trace.* is deprecated")
def test_wrong_tensors_name_the_cause(kernels, call, cause):
    layer = kernels["decode"].bind(torch.zeros(40, 24))
    layer(torch.zeros(1, 24))
    with pytest.raises(tw.Error, match=cause):
        call(layer)


def test_torchs_modes_give_the_right_result_or_an_error(kernels, tensors):
    x, weight, bias = tensors
    layer, expected = kernels["layer"].bind(weight, bias), F.linear(*tensors).relu()
    layer(x)
    with FakeTensorMode(allow_non_fake_inputs=True), pytest.raises(tw.Error, match="fake"):
        kernels["layer"](*tensors)
    with pytest.raises(tw.Error, match="overlapping"):
        layer(x, out=torch.empty(200).as_strided((4, 40), (1, 1)))
    with torch.device("meta"):
        results = [layer(x), copy.deepcopy(kernels["layer"])(*tensors)]
    results.append(make_fx(lambda x: layer(x))(torch.zeros_like(x))(x))
    results.append(torch.compile(lambda x: layer(x + 0) + 0, backend="eager")(x))
    results.append(torch.compile(lambda x: layer(x.view(2, 1, 2, 24)).view(4, 40), backend="eager")(x))
    for result in results:
        assert_close(result, expected)


def test_wrong_constants_name_the_cause(kernels):
    with pytest.raises(tw.Error, match=r"weight must have shape \(40, 24\), not \(24, 40\)"):
        kernels["decode"].bind(torch.zeros(24, 40))
    with pytest.raises(tw.Error, match=r"expected \(weight, bias\), but got \(weight\)"):
        kernels["layer"].bind(torch.zeros(40, 24))


def test_the_native_call_leaks_no_reference(kernels):
    layer, x = kernels["decode"].bind(torch.zeros(40, 24)), torch.zeros(1, 24)
    layer(x)
    gc.collect()
    before = sys.getrefcount(x), sys.getrefcount(torch.Tensor), sys.getallocatedblocks()
    for _ in range(5000):
        layer(x)
    assert (sys.getrefcount(x), sys.getrefcount(torch.Tensor)) == before[:2]
    assert sys.getallocatedblocks() < before[2] + 1000


def test_calls_from_several_threads(db):
    # Half precision needs scratch memory, and the long K is sliced among threads.
    op = tw.ops.linear(tw.Dynamic(8), 32, 8192, dtype="float16")
    with pytest.warns(UserWarning, match="default schedule"):
        kernel = tw.load(op, db, threads=2, fallback=True)
    assert kernel.knobs[8]["slices"] > 1
    layer = kernel.bind(torch.randn(32, 8192).half())
    inputs = [torch.randn(rows, 8192).half() for rows in range(1, 13)]
    expected = [layer(x) for x in inputs]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(torch.equal, pool.map(layer, inputs * 10), expected * 10))


AT_ANY_THREAD_COUNT = """
import sys, torch, tilewright as tw
from tilewright.runtime import sharing

sharing.keep_thread_counts()  # or no team would be larger than the machine
for m, n, k in ((127, 200, 300), (1, 32, 65536)):
    kernel = tw.load(tw.ops.linear(m, n, k), sys.argv[1], threads=4)
    assert kernel.knobs[m]["threads"] > 1
    x, weight = torch.randint(-3, 4, (m, k)).float(), torch.randint(-3, 4, (n, k)).float()
    expected = (x[:, None] * weight).sum(2)
    for threads in (1, 2, 3, 7):
        torch.set_num_threads(threads)
        print(torch.equal(kernel(x, weight, out=torch.full((m, n), torch.nan)), expected))
"""


def test_tuned_at_four_threads_and_run_at_any(db, python):
    tw.tune([tw.ops.linear(127, 200, 300), tw.ops.linear(1, 32, 65536)], db, trials=1, threads=4, progress=False)
    assert python(AT_ANY_THREAD_COUNT, db).split() == ["True"] * 8
    assert python(AT_ANY_THREAD_COUNT, db, OMP_THREAD_LIMIT="1").split() == ["True"] * 8


def test_an_operand_of_more_than_two_to_the_31_elements(db):
    k = 4096
    m = 2**31 // k + 3
    with pytest.raises(tw.Error, match="GiB"):
        tw.tune(tw.ops.linear(2**31 - 1, 2**20, 2**20), db)
    with pytest.warns(UserWarning):
        kernel = tw.load(tw.ops.linear(tw.Dynamic(64), 1, k, dtype="bfloat16"), db, fallback=True)
    # Pages that are only read all map to one page of zeros, so this takes almost no memory.
    pages = mmap.mmap(-1, 2 * m * k, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    x = torch.frombuffer(pages, dtype=torch.bfloat16).view(m, k)
    x[-1] = 1
    y = kernel(x, torch.ones(1, k, dtype=torch.bfloat16))
    assert y[-1] == k
    assert not y[:-1].any()


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="it needs huge pages")
def test_a_result_on_fresh_pages_asks_for_huge_ones(build):
    space = registry.space_of(Workload(tw.ops.linear(2050, 4096, 1), 2050, detect(), 2))
    layer = build(space, space.analytic_best).bind(torch.ones(4096, 1))
    for _ in range(2):  # the second call takes the shortcut
        middle = (y := layer(torch.ones(2050, 1)))[1025].data_ptr()
        areas = re.findall(r"^(\w+)-(\w+) .*?^VmFlags:(.*?)$", Path("/proc/self/smaps").read_text(), re.M | re.S)
        assert "hg" in next(flags for start, end, flags in areas if int(start, 16) <= middle < int(end, 16))
        assert y.eq(1).all() and y.untyped_storage().resizable()
