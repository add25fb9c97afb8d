"""This module compiles a PrimFunc to machine code, through TVM's LLVM back end."""

from __future__ import annotations

from collections.abc import Sequence

import tvm
import tvm_ffi
from tvm import tirx

from tilewright.search_space.hardware import Isa

# LLVM's triple and CPU for each architecture. The CPU is generic and every feature is a flag, so that a binary
# needs exactly the features that its manifest lists.
_TRIPLES_AND_CPUS = {"x86_64": ("x86_64-linux-gnu", "x86-64"), "aarch64": ("aarch64-linux-gnu", "generic")}
# LLVM's names for the flags of /proc/cpuinfo. Any other flag only loses its underscores.
_LLVM_NAMES = {"asimd": "neon", "asimddp": "dotprod", "bmi1": "bmi"}
_LLVM_NAMES |= {flag: flag.replace("_", "-") for flag in ("amx_tile", "amx_bf16", "amx_int8")}


def compile_function(function: tirx.PrimFunc, isa: Isa, flags: frozenset[str]) -> tvm.runtime.Module:
    """Compile a kernel to a TVM module, which can write an object file or show its assembly.

    Our kernels already have flat buffers and unrolled loops, so only the last few of TVM's passes have work to do. The
    pass that lowers intrinsics and floor divisions is skipped, because its analysis aborts the process on some
    conditions in users' programs. That is safe: the kernels call none of TVM's intrinsics, and apply // and % to no
    negative number, so truncating division can stand in for floor division.
    """
    target = _target(isa, flags, opt_level=1)
    passes = tvm.transform.Sequential(
        [
            tirx.transform.BindTarget(target.with_host(target)),
            tirx.transform.AnnotateEntryFunc(),
            tirx.transform.MakePackedAPI(),
            tirx.transform.LowerTVMBuiltin(),
        ]
    )
    to_truncating = (tirx.FloorDiv, lambda e: tirx.Div(e.a, e.b)), (tirx.FloorMod, lambda e: tirx.Mod(e.a, e.b))
    function = function.with_body(tvm_ffi.structural_map(function.body, list(to_truncating)))
    return tvm.get_global_func("target.build.llvm")(passes(tvm.IRModule({"main": function})), target)


def compile_scheduled(text: str, isa: Isa, flags: frozenset[str], threads: int) -> tvm.runtime.Module:
    """Compile a user's scheduled function, given as TVM's JSON, through all of TVM's passes.

    The function gains the size argument that every kernel has. It also gains a call of `tilewright_plan`, which tells
    the launcher (runtime/launcher.c) how many threads its parallel loops use.
    """
    function = tvm.ir.load_json(text)
    plan = tirx.call_extern("int32", "tilewright_plan", tirx.const(threads, "int64"), tirx.const(threads, "int32"))
    body, params = tirx.SeqStmt([tirx.Evaluate(plan), function.body]), [tirx.Var("size", "int64"), *function.params]
    return tirx.build(tirx.PrimFunc(params, body, function.ret_type, function.attrs), _target(isa, flags, opt_level=3))


def script_of(tensors: Sequence[tvm.te.Tensor]) -> str:
    """Return the text of a TE definition as unscheduled TIR."""
    return str(tvm.te.create_prim_func(tensors).script())


def _target(isa: Isa, flags: frozenset[str], opt_level: int) -> tvm.target.Target:
    triple, cpu = _TRIPLES_AND_CPUS[isa.machine]
    attributes = [f"+{_LLVM_NAMES.get(flag, flag.replace('_', ''))}" for flag in sorted(flags)]
    return tvm.target.Target(
        {"kind": "llvm", "mtriple": triple, "mcpu": cpu, "mattr": attributes, "opt-level": opt_level}
    )
