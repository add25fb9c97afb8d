"""A whole program as one kernel: its steps in order, over the operands and the scratch buffers."""

from __future__ import annotations

from typing import Any

from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.tirx.script import builder as T

from tilewright.schedules.cpu.codegen import PLAIN
from tilewright.schedules.cpu.emit import Memory, extent_of, handles, let, stride_of
from tilewright.schedules.cpu.programs.arithmetic import wrapping_functions
from tilewright.schedules.cpu.programs.attention import emit_attention
from tilewright.schedules.cpu.programs.loops import emit_loops
from tilewright.schedules.cpu.programs.product import emit_product
from tilewright.schedules.cpu.programs.values import Scope
from tilewright.search_space.cpu.attention import AttentionSpace
from tilewright.search_space.cpu.loops import LoopSpace
from tilewright.search_space.cpu.product import ProductSpace
from tilewright.search_space.cpu.program import ProgramSpace
from tilewright.search_space.space import Knobs

_EMITTERS: dict[type, Any] = {LoopSpace: emit_loops, ProductSpace: emit_product, AttentionSpace: emit_attention}
# Buffers are declared this long. Only their addresses matter.
_ANY_LENGTH = 1 << 62


def schedule(space: ProgramSpace, knobs: Knobs) -> Any:
    """The candidate as a PrimFunc. It reads run-time sizes and strides from its tensors. If the program
    can fail, it takes a last int32 tensor, which it sets to the kind of failure or to 0."""
    program = space.program
    operands = [*sorted(program.inputs, key=lambda operand: not operand.constant), *program.outputs]
    dtypes = {operand.name: operand.tensor.dtype for operand in operands} | (
        {"failure": "int32"} if program.can_fail else {}
    )
    with IRBuilder() as builder, T.prim_func(), handles(T.int64(), list(dtypes)) as tensors:
        memories = {name: Memory.of(tensors[name], dtype, _ANY_LENGTH) for name, dtype in dtypes.items()}
        numbers = {
            name: let(tirx.truncdiv(extent_of(tensors[operand.name], axis) - constant, factor))
            for name, (operand, axis, factor, constant) in program.sources.items()
        }
        for operand in program.inputs:
            numbers |= {
                f"{operand.name}.stride{a}": let(stride_of(tensors[operand.name], a)) for a in operand.free_axes
            }
        scope = Scope(space.workload.hardware.vector.lanes, memories, numbers)
        scratch = {
            name: Memory.workspace(dtype, scope.index(size)) for name, (dtype, size) in space.plan.scratch.items()
        }
        if program.can_fail:
            memories["failure"].store(0, tirx.const(0, "int32"))
        with T.attr(0, "pragma_import_llvm", wrapping_functions(scope.lanes)):
            T.evaluate(0)
            for number, step in enumerate(space.steps):
                _EMITTERS[type(step)](scope.having(**scratch), step, space.own(number, knobs))
    return builder.get().with_attr(PLAIN, True)
