"""The schedules that use no tensor cores, printed by TVM as OpenCL and run on PoCL."""

import dataclasses
import random
import re
from pathlib import Path

import pytest
import random_graphs
import torch
from gpu_cases import assert_correct, random_product, space_of
from random_formats import random_operator

from tilewright.ops import registry
from tilewright.runtime import dlpack
from tilewright.runtime.code import Code, Variant
from tilewright.runtime.kernel import kernel_for
from tilewright.schedules.cuda.codegen import printed
from tilewright.search_space.ir.simplify import evaluate

cl = pytest.importorskip("pyopencl")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture(scope="module")
def queue(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("POCL_CACHE_DIR", str(tmp_path_factory.mktemp("pocl")))
        try:
            (platform,) = (each for each in cl.get_platforms() if "Portable" in each.name)
        except (cl.Error, ValueError):
            pytest.skip("no PoCL")
        yield cl.CommandQueue(cl.Context(platform.get_devices()))


class Launcher:
    """It does what a .cu file's entry point does."""

    def __init__(self, queue, candidate):
        self.queue, self.candidate = queue, candidate
        texts = [Path(__file__).with_name("primitives.cl").read_text()]
        for launch in candidate.launches:
            # OpenCL has no shared memory of a run-time size, so TVM prints it as a thread's own.
            text = re.sub(r"uchar( \*\)| )shared_ptr", r"__local \g<0>", printed(launch, {"kind": "opencl"}))
            texts.append(text[text.rindex("__kernel void") :].replace(") {", ") { __local uint mailboxes[1024];", 1))
        self.program = cl.Program(queue.context, "\n".join(texts)).build(["-w"], cache_dir=False)

    def make_layer(self, state):
        return state[0]

    def signature(self, _):
        return None

    def call(self, _, size, *tensors):
        candidate, named = self.candidate, dict(zip(self.candidate.operands, tensors, strict=True))
        values = {}
        for symbol, place in candidate.symbols.items():
            name, field, axis, factor, constant = place or (None,) * 5
            values[symbol] = (
                size
                if not place
                else ((named[name].size if field == "shape" else named[name].stride)(axis) - constant) // factor
            )
        arrays = [t.as_strided([dlpack.reach(t)], [1]).view(torch.uint8).numpy() for t in tensors]
        arrays += [
            torch.full([evaluate(n, values)], 255, dtype=torch.uint8).numpy() for n in candidate.scratch.values()
        ]
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        buffers = [cl.Buffer(self.queue.context, flags, hostbuf=a) if a.size else None for a in arrays]
        for launch in candidate.launches:
            if blocks := evaluate(launch.blocks, values):
                kernel, numbers = cl.Kernel(self.program, launch.name), map(cl.cltypes.long, values.values())
                kernel.set_args(*buffers, *numbers)
                cl.enqueue_nd_range_kernel(self.queue, kernel, [blocks * launch.threads], [launch.threads])
        for array, buffer in zip(arrays, buffers, strict=True):
            if buffer:
                cl.enqueue_copy(self.queue, array, buffer)
        return 0


@pytest.fixture
def on_pocl(queue):
    def build(space, knobs):
        launcher = Launcher(queue, registry.schedule(space, knobs))
        return kernel_for(
            Code(space.workload.op, launcher, [Variant(space.workload.size, knobs, 0, space.layouts(knobs))]), 1
        )

    return build


@pytest.mark.parametrize("seed", range(4))
def test_float32_products(on_pocl, seed):
    rng = random.Random(seed)
    space = space_of(random_product(rng, "float32"))
    assert_correct(on_pocl(space, space.sample(rng)))


@pytest.mark.parametrize("seed", range(4))
def test_low_bit_products_on_cuda_cores(on_pocl, seed):
    rng = random.Random(seed)
    space = space_of(dataclasses.replace(random_operator(rng), m=seed + 1))
    assert_correct(on_pocl(space, space.nearest({**space.sample(rng), "engine": "gemv", "tiles": 1, "ahead": 1})))


@pytest.mark.parametrize("seed", range(20, 30))
def test_random_programs(on_pocl, seed):
    random_graphs.compare(seed, lambda op, rng: on_pocl(space := space_of(op), space.sample(rng)))
