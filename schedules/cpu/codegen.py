"""This module compiles a PrimFunc to machine code, through TVM's LLVM back end."""

from __future__ import annotations

from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import tirx

from tilewright.search_space.hardware import Isa

# Generic CPUs with the flags spelled out, so that a binary needs exactly what its manifest says.
_BASES = {"x86_64": ("x86_64-linux-gnu", "x86-64"), "aarch64": ("aarch64-linux-gnu", "generic")}
_LLVM_NAMES = {"asimd": "neon", "asimddp": "dotprod", "bmi1": "bmi"}
_LLVM_NAMES |= {flag: flag.replace("_", "-") for flag in ("amx_tile", "amx_bf16", "amx_int8")}


def compile_function(function: tirx.PrimFunc, isa: Isa, flags: frozenset[str]) -> tvm.runtime.Module:
    """Compile a kernel to a TVM module, which can write an object file or show its assembly.

    The kernels arrive flat and unrolled, so only the last few of TVM's passes have work to do. They call no intrinsic
    of TVM's and divide no negative number by //. So they skip the pass that lowers those, whose analysis aborts the
    process on some of the conditions that users' programs have.
    """
    target = _target(isa, flags, level=1)
    passes = tvm.transform.Sequential(
        [
            tirx.transform.BindTarget(target.with_host(target)),
            tirx.transform.AnnotateEntryFunc(),
            tirx.transform.MakePackedAPI(),
            tirx.transform.LowerTVMBuiltin(),
        ]
    )
    divisions = (tirx.FloorDiv, lambda e: tirx.Div(e.a, e.b)), (tirx.FloorMod, lambda e: tirx.Mod(e.a, e.b))
    function = function.with_body(tvm_ffi.structural_map(function.body, list(divisions)))
    return tvm.get_global_func("target.build.llvm")(passes(tvm.IRModule({"main": function})), target)


def compile_scheduled(text: str, isa: Isa, flags: frozenset[str], threads: int) -> tvm.runtime.Module:
    """Compile a user's scheduled function, given as TVM's JSON, through all of TVM's passes.

    The function gains the size argument that every kernel has, and announces its parallel loops to the launcher.
    """
    function = tvm.ir.load_json(text)
    plan = tirx.call_extern("int32", "tilewright_plan", tirx.const(threads, "int64"), tirx.const(threads, "int32"))
    body, params = tirx.SeqStmt([tirx.Evaluate(plan), function.body]), [tirx.Var("size", "int64"), *function.params]
    return tirx.build(tirx.PrimFunc(params, body, function.ret_type, function.attrs), _target(isa, flags, level=3))


def script_of(tensors: Sequence[tvm.te.Tensor]) -> str:
    """Return the text of a TE definition as unscheduled TIR."""
    return str(tvm.te.create_prim_func(tensors).script())


def _target(isa: Isa, flags: frozenset[str], level: int) -> tvm.target.Target:
    triple, cpu = _BASES[isa.machine]
    attributes = [f"+{_LLVM_NAMES.get(flag, flag.replace('_', ''))}" for flag in sorted(flags)]
    return tvm.target.Target({"kind": "llvm", "mtriple": triple, "mcpu": cpu, "mattr": attributes, "opt-level": level})
