"""Loaded kernels beside forks, other libraries and other builds of torch."""

import os
import shutil
import threading

import pytest
import torch
import torch.nn.functional as F
from forking import passes_in_a_child
from torch import randn

import tilewright as tw
from tilewright.ops import registry
from tilewright.runtime import loader, toolchain
from tilewright.search_space.hardware import detect
from tilewright.search_space.space import Workload


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


def sparse(*shape):
    return (randn(shape) * (torch.rand(shape) < 0.1)).to_sparse()


def low_bit():
    weight = tw.QuantizedWeight.from_float(randn(512, 256), "uint4", 64)
    return tw.ops.quantized_linear(64, 512, 256, weight.format), randn(64, 256), weight


def traced(function, *inputs):
    return tw.ops.from_function(function, inputs), *inputs


KINDS = {
    "linear": lambda: (tw.ops.linear(128, 512, 256), randn(128, 256), randn(512, 256)),
    "low-bit": low_bit,
    "function": lambda: traced(lambda x: x.softmax(-1), randn(512, 512)),
    "convolution": lambda: (tw.ops.conv2d(1, 32, 32, 32, 32, 3), randn(1, 32, 32, 32), randn(32, 32, 3, 3)),
    "attention": lambda: traced(F.scaled_dot_product_attention, *randn(3, 1, 4, 128, 32)),
    "sparse": lambda: (tw.ops.spmm(a := sparse(512, 512), 128), a, randn(512, 128)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_forked_child_and_its_parent_both_go_on_with_all_their_threads(build, two_threads, kind):
    op, *inputs = KINDS[kind]()
    space = registry.space_of(Workload(op, op.sizes[0], detect(), 2))
    kernel = build(space, space.analytic_best)
    expected = kernel(*inputs)

    def check():
        assert torch.equal(kernel(*inputs), expected)
        assert torch.get_num_threads() == 2 and len(os.listdir("/proc/self/task")) >= 2  # noqa: PTH208

    assert passes_in_a_child(check)
    check()
    torch.set_num_threads(1)  # as when the CPUs are shared
    assert torch.equal(kernel(*inputs), expected)


def test_a_child_can_load_while_a_thread_of_its_parent_was_loading(tmp_path):
    launcher, holding = shutil.copy(toolchain.launcher(), tmp_path / "other-1.so"), threading.Event()

    def load_slowly():
        with loader._lock:
            holding.set()
            threading.Event().wait(0.2)

    (thread := threading.Thread(target=load_slowly)).start()
    holding.wait()
    assert passes_in_a_child(lambda: loader._open(launcher))
    thread.join()


WORKS = """
import sys, torch, tilewright as tw

def works():
    kernel = tw.load(tw.ops.linear(tw.Dynamic(1, 32), 70, 48, epilogue="residual"), sys.argv[1])
    print(kernel(torch.ones(4000, 48), torch.ones(70, 48), torch.ones(4000, 70)).unique().item(), flush=True)
"""


def test_a_child_may_be_the_first_to_load_a_kernel(tuned, python):
    script = """
import os, signal
torch.ones(1 << 20).sum()
if not os.fork():
    signal.alarm(120)
    works()
    os._exit(0)
os.wait()
"""
    assert python(WORKS + script, tuned, OMP_NUM_THREADS="2").split() == ["49.0"]


def test_a_librarys_name_never_comes_to_mean_another_file(tuned, python):
    """TVM reads every library by its name when it is imported, and died of mapping an empty file."""
    script = """
import tempfile
works()
files = [tempfile.TemporaryFile() for _ in range(16)]
import tvm
works()
"""
    assert python(WORKS + script, tuned).split() == ["49.0", "49.0"]


def test_kernels_load_where_torch_keeps_its_openmp_to_itself(tuned, python):
    """It does on Arm."""
    before = """
import ctypes
flag, ctypes.RTLD_GLOBAL = ctypes.RTLD_GLOBAL, ctypes.RTLD_LOCAL
import torch
ctypes.RTLD_GLOBAL = flag
assert not hasattr(ctypes.CDLL(None), "GOMP_parallel")
"""
    assert python(before + WORKS + "works()", tuned).split() == ["49.0"]
