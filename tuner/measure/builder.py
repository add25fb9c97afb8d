"""The builder process, which compiles a candidate's knobs into a shared library."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from tilewright.ops import registry
from tilewright.runtime import toolchain
from tilewright.search_space.space import Knobs, Space

if TYPE_CHECKING:
    import tvm


class Builder:
    """The requests that a builder process answers. A workload arrives in the form of `registry.workload_to`."""

    def __init__(self) -> None:
        from tilewright.schedules.cpu import codegen
        from tilewright.schedules.cuda.codegen import source_of

        self._codegen, self._cuda_source = codegen, source_of

    def build(self, workload: Mapping[str, object], knobs: Knobs, library: str, scheduled: str | None) -> str:
        """Compile a candidate into the shared library at `library`, and return nvcc's report if there is one.

        `scheduled` is the candidate as TVM's JSON, if the user's own schedule made it.
        """
        hardware = _space(json.dumps(workload)).workload.hardware
        code = Path(library).with_suffix(toolchain.code_suffix(hardware))
        self.emit(workload, knobs, str(code), scheduled)
        try:
            return toolchain.finish(code, Path(library), hardware)
        finally:
            code.unlink()

    def emit(self, workload: Mapping[str, object], knobs: Knobs, path: str, scheduled: str | None) -> None:
        """Do the part of a build that needs TVM: write an object file, or CUDA source, to `path`."""
        space = _space(json.dumps(workload))
        if space.workload.hardware.gpu:
            Path(path).write_text(self.source(workload, knobs, "asm"))
        else:
            self._module(space, knobs, scheduled).write_to_file(path)

    def source(self, workload: Mapping[str, object], knobs: Knobs, form: str) -> str:
        """Return a candidate's source in the form "definition", "tir" or "asm". On a GPU, "asm" is CUDA source."""
        space = _space(json.dumps(workload))
        if form == "definition":
            return self._codegen.script_of(registry.definition(space.workload.op))
        if form == "tir":
            return str(registry.schedule(space, knobs).script())
        if space.workload.hardware.gpu:
            return self._cuda_source(registry.schedule(space, knobs), space.workload.hardware.isa)
        return str(self._module(space, knobs).inspect_source("asm"))

    def _module(self, space: Space, knobs: Knobs, scheduled: str | None = None) -> tvm.runtime.Module:
        isa, flags = space.workload.hardware.vector, space.flags(knobs)
        if scheduled is not None:
            return self._codegen.compile_scheduled(scheduled, isa, flags, space.workload.threads)
        return self._codegen.compile_function(registry.schedule(space, knobs), isa, flags)


@functools.lru_cache(maxsize=4)
def _space(workload: str) -> Space:
    return registry.space_of(registry.workload_from(json.loads(workload)))
