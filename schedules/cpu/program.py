"""A dense operator as one kernel: the steps of its plan in order, over the operands and the scratch buffers."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping

from tvm import tirx
from tvm.tirx.script import builder as T

from tilewright.schedules.cpu import codes
from tilewright.schedules.cpu.attention.along_depth import AlongDepth
from tilewright.schedules.cpu.attention.along_queries import AlongQueries
from tilewright.schedules.cpu.emit import Memory, TirExpr, extent_of, function_of, let, stride_of
from tilewright.schedules.cpu.gemm.dense import DenseMicrokernel
from tilewright.schedules.cpu.gemm.driver import emit_contraction
from tilewright.schedules.cpu.gemm.low_bit import LowBitMicrokernel
from tilewright.schedules.cpu.gemm.spills import CodesMicrokernel
from tilewright.schedules.cpu.loops.arithmetic import TO_BFLOAT16, wrapping_functions
from tilewright.schedules.cpu.loops.nest import emit_loops, emit_repair
from tilewright.schedules.cpu.loops.values import Scope
from tilewright.schedules.cpu.sliding import emit_sliding
from tilewright.search_space.contraction import Contraction
from tilewright.search_space.cpu.attention import AttentionSpace
from tilewright.search_space.cpu.gemm.dense import DenseSpace
from tilewright.search_space.cpu.gemm.low_bit import LowBitSpace
from tilewright.search_space.cpu.loops import LoopSpace
from tilewright.search_space.cpu.program import ProgramSpace
from tilewright.search_space.cpu.repair import RepairSpace
from tilewright.search_space.cpu.sliding import SlidingSpace
from tilewright.search_space.ir.codes import STORAGE
from tilewright.search_space.ir.expressions import CODES
from tilewright.search_space.ir.program import COMPLEX, ProgramSpec
from tilewright.search_space.layouts.panels import Panels
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.space import Knobs


def _emit_dense(scope: Scope, space: DenseSpace, knobs: Knobs) -> None:
    kind = DenseMicrokernel if space.contraction.coded_run is None else CodesMicrokernel
    emit_contraction(kind, scope, space, knobs)


def _emit_attention(scope: Scope, space: AttentionSpace, knobs: Knobs) -> None:
    kernel = AlongQueries if knobs["vector"] == "query" else AlongDepth
    kernel(scope, space, knobs).emit(scope)


_EMITTERS: dict[type, Callable[..., None]] = {
    LoopSpace: emit_loops,
    RepairSpace: emit_repair,
    DenseSpace: _emit_dense,
    LowBitSpace: functools.partial(emit_contraction, LowBitMicrokernel),
    AttentionSpace: _emit_attention,
    SlidingSpace: emit_sliding,
}


def schedule(space: ProgramSpace, knobs: Knobs) -> tirx.PrimFunc:
    """Return the candidate as a PrimFunc."""
    op = space.op
    dtypes = {spec.name: COMPLEX.get(spec.dtype, spec.dtype) for spec in (*op.constants, *op.variables, *op.outputs)}
    dtypes |= {name: layout.dtype for name, layout in space.layouts(knobs).items()}
    dtypes |= {"failure": "int32"} if op.can_fail else {}

    def body(size: TirExpr, tensors: Mapping[str, TirExpr]) -> None:
        """Emit the kernel: read the run-time sizes from the operands, allocate the scratch, and emit each step."""
        numbers = dict.fromkeys(op.symbols, size)
        for name, source in op.symbols.items():
            if source:
                read_entry = extent_of if source.field == "shape" else stride_of
                entry = read_entry(tensors[source.operand], source.axis)
                numbers[name] = let(tirx.truncdiv(entry - source.constant, source.factor))
        memories = {name: Memory.of(tensors[name], dtype) for name, dtype in dtypes.items()}
        memories |= _packed_tables(space, knobs, memories)
        native = "avx512_bf16" in space.flags(knobs)
        scope = Scope(space.workload.hardware.vector.lanes, memories, numbers, native_bfloat16=native)
        sizes = space.plans[space.algorithm(knobs)].scratch
        scratch = {name: _workspace(dtype, scope.index(size)) for name, (dtype, size) in sizes.items()}
        coded = _code_memories(scope, op, tensors)
        if op.can_fail:
            memories["failure"].store(0, tirx.const(0, "int32"))
        imported = wrapping_functions(scope.lanes)
        if native:
            imported += TO_BFLOAT16
        if coded:
            imported += codes.llvm_source(scope.lanes)
        with T.attr(0, "pragma_import_llvm", imported):
            T.evaluate(0)
            for step, step_knobs in space.steps(knobs):
                _EMITTERS[type(step)](scope.having(**scratch, **coded), step, step_knobs)

    return function_of(list(dtypes), body)


def _packed_tables(space: ProgramSpace, knobs: Knobs, operands: Mapping[str, Memory]) -> dict[str, Memory]:
    """Return the tables that lie behind the panels of the packed constants."""
    tables, layouts = {}, space.layouts(knobs)
    for step in space.plans[space.algorithm(knobs)].steps:
        if isinstance(step, Contraction) and step.source and step.tables:
            layout = layouts[step.source.buffer]
            assert isinstance(layout, Panels)
            for table, start in zip(step.tables, layout.ends[:-1], strict=True):
                tables[table.buffer] = operands[step.source.buffer].after(start)
    return tables


def _workspace(dtype: str, elements: TirExpr) -> Memory:
    return codes.CodeMemory.workspace_for(elements) if dtype == CODES else Memory.workspace(dtype, elements)


def _code_memories(scope: Scope, op: Operator, tensors: Mapping[str, TirExpr]) -> dict[str, Memory]:
    """Return the operands that are codes. The marks of those that the kernel writes are cleared."""
    memories: dict[str, Memory] = {}
    for spec in (spec for spec in (*op.variables, *op.outputs) if spec.dtype == STORAGE):
        assert isinstance(spec, ProgramSpec)
        shape = spec.operand.shape
        memory = codes.CodeMemory.within(Memory.of(tensors[spec.name], "uint8"), scope.index(math.prod(shape)))
        if spec in op.outputs:
            memory.clear_marks()
        memories[spec.name] = memory
    return memories
