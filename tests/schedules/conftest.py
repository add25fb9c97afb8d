import itertools

import pytest

from tilewright.ops import registry
from tilewright.runtime import loader, toolchain
from tilewright.runtime.kernel import Kernel, Variant
from tilewright.schedules.cpu.codegen import compile_function


@pytest.fixture(scope="session")
def compiled():
    def compile_candidate(space, knobs):
        return compile_function(registry.schedule(space, knobs), space.workload.hardware.vector, space.flags(knobs))

    return compile_candidate


@pytest.fixture(scope="session")
def build(compiled, tmp_path_factory, private_cache):
    """A kernel for any candidate, built in this process and not yet checked."""
    folder, numbers = tmp_path_factory.mktemp("kernels"), itertools.count()

    def build_candidate(space, knobs):
        code, workload = folder / f"{next(numbers)}.o", space.workload
        compiled(space, knobs).write_to_file(str(code))
        toolchain.link(code, code.with_suffix(".so"))
        launcher = loader.open_launcher(toolchain.launcher())
        variant = Variant(workload.size, knobs, launcher.open_kernel(code.with_suffix(".so")))
        return Kernel(workload.op, launcher, [variant], space.layout(knobs), workload.threads)

    return build_candidate
