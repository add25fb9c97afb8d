"""From a PrimFunc to machine code, through TVM's LLVM back end."""

from __future__ import annotations

from typing import Any

import tvm
from tvm import tirx

from tilewright.search_space.hardware import Isa

# Generic CPUs with the flags spelled out, so that a binary needs exactly what its manifest says.
_BASES = {"x86_64": ("x86_64-linux-gnu", "x86-64"), "aarch64": ("aarch64-linux-gnu", "generic")}
_LLVM_NAMES = {"asimd": "neon", "asimddp": "dotprod", "bmi1": "bmi"}


def compile_function(function: Any, isa: Isa, flags: frozenset[str]) -> Any:
    """A TVM module, which can write an object file or show its assembly.

    The kernels arrive flat and unrolled, so only the last few of TVM's passes have work to do.
    """
    triple, cpu = _BASES[isa.machine]
    attributes = [f"+{_LLVM_NAMES.get(flag, flag.replace('_', ''))}" for flag in sorted(flags)]
    target = tvm.target.Target({"kind": "llvm", "mtriple": triple, "mcpu": cpu, "mattr": attributes, "opt-level": 1})
    passes = tvm.transform.Sequential(
        [
            tirx.transform.BindTarget(target.with_host(target)),
            tirx.transform.VectorizeLoop(),
            tirx.transform.AnnotateEntryFunc(),
            tirx.transform.MakePackedAPI(),
            tirx.transform.LowerTVMBuiltin(),
            tirx.transform.LowerIntrin(),
        ]
    )
    return tvm.get_global_func("target.build.llvm")(passes(tvm.IRModule({"main": function})), target)
