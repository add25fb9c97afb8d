"""This module makes operators from a user's TE or TIR, with or without the user's own schedule. It imports TVM."""

from __future__ import annotations

import functools
import hashlib
import types
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias

import tvm
from tvm import te, tirx

from tilewright.errors import InputError, TuningError
from tilewright.migrations.programs import upgraded
from tilewright.schedules import reading
from tilewright.search_space.ir.program import Program
from tilewright.search_space.operators.programs import Described, Origin, Scheduled
from tilewright.search_space.specs import Dynamic

if TYPE_CHECKING:
    import torch

_DynamicSizes: TypeAlias = "Mapping[tirx.Var | str, Dynamic]"
_Choices = Mapping[str, Sequence[int | str]]


def from_te(
    tensors: Sequence[te.Tensor],
    dynamic: _DynamicSizes | None,
    constants: Sequence[int],
    knobs: _Choices | None,
    schedule: object,
) -> Described:
    """Translate a TE definition to an operator. `tilewright.ops.from_te` describes the arguments."""
    if not isinstance(tensors, list | tuple) or not all(isinstance(tensor, te.Tensor) for tensor in tensors):
        raise InputError("expected a list of TE tensors: the placeholders and the outputs")
    reference = functools.partial(reading.loops_of, list(tensors))
    return _make_operator(reading.blocks_of(tensors), reference, dynamic, constants, knobs, schedule)


def from_tir(
    function: tirx.PrimFunc,
    dynamic: _DynamicSizes | None,
    constants: Sequence[int],
    knobs: _Choices | None,
    schedule: object,
) -> Described:
    """Translate a PrimFunc to an operator. `tilewright.ops.from_tir` describes the arguments.

    An IRModule with a single function stands for that function.
    """
    if isinstance(function, tvm.IRModule) and len(function.functions) == 1:
        (function,) = function.functions.values()
    return _make_operator(function, lambda: function, dynamic, constants, knobs, schedule)


def _make_operator(
    function: tirx.PrimFunc,
    reference: Callable[[], tirx.PrimFunc],
    dynamic: _DynamicSizes | None,
    constants: Sequence[int],
    knobs: _Choices | None,
    schedule: object,
) -> Described:
    """Read `function` into an operator. `reference` returns the PrimFunc against which that reading is checked."""
    read = reading.read(function, dynamic or {}, constants)
    names = tuple(function.params[position].name for position in read.order[: len(read.program.inputs)])
    run = functools.partial(_run_unscheduled, functools.cache(lambda: _compile_unscheduled(reference())), read)
    if knobs is None and schedule is None:
        return upgraded(Described(read.program.key[:16], read.text, read.program, origin=Origin(run, names=names)))
    if constants:
        raise InputError("a schedule of your own reads its buffers as they are, so it takes no constants")
    if not isinstance(schedule, types.FunctionType):
        raise InputError("schedule must be a Python function: schedule(sch, **knobs)")
    if read.program.can_fail:
        raise InputError("a schedule of your own cannot check indices or integer divisors that come from the data")

    # A schedule may change its function in place, so each starts from a copy.
    original = tvm.ir.save_json(function.with_attr("global_symbol", "main"))

    def scheduled(values: Mapping[str, int | str]) -> str:
        sch = tvm.s_tir.Schedule(tvm.ir.load_json(original))
        schedule(sch, **values)
        result = sch.mod["main"]
        params = [result.params[position] for position in read.order]
        return str(
            tvm.ir.save_json(tvm.tirx.PrimFunc(params, reading.kept_exact(result.body), result.ret_type, result.attrs))
        )

    choices = Scheduled.checked_knobs({} if knobs is None else knobs)
    digest = hashlib.sha256(repr((read.program.key, choices, _fingerprint(schedule))).encode()).hexdigest()[:16]
    origin = Origin(run, scheduled=scheduled, names=names)
    return upgraded(Scheduled(digest, read.text, read.program, origin=origin, knobs=choices))


def _fingerprint(item: object) -> object:
    """Return what identifies a function: its code and the plain values that it captures, but not its local names.

    The functions that it calls are not followed.
    """
    if isinstance(item, types.FunctionType):
        cells = [cell.cell_contents for cell in item.__closure__ or ()]
        captured = [value for value in (*cells, *(item.__defaults__ or ())) if isinstance(value, int | float | str)]
        return _fingerprint(item.__code__), captured
    if isinstance(item, types.CodeType):
        return item.co_code, item.co_names, list(map(_fingerprint, item.co_consts))
    return sorted(map(repr, item)) if isinstance(item, frozenset) else item


def _compile_unscheduled(function: tirx.PrimFunc) -> tvm.runtime.Module:
    """Compile a PrimFunc with no schedule."""
    try:
        return tvm.tirx.build(
            function.with_body(reading.kept_exact(function.body)).with_attr("global_symbol", "main"), "llvm"
        )
    except (RuntimeError, TypeError, ValueError) as error:
        raise TuningError(f"TVM cannot build the original: {str(error).strip().splitlines()[-1]}") from None


def _run_unscheduled(
    module: Callable[[], tvm.runtime.Module], read: reading.ReadFunction, *inputs: torch.Tensor
) -> list[torch.Tensor]:
    """Run the user's original function, as TVM compiles it, and return its outputs."""
    from tilewright.ops.tensors import programs  # it loads torch

    program: Program = read.program
    sizes = programs.sizes_of(
        program, {operand.name: tensor for operand, tensor in zip(program.inputs, inputs, strict=True)}
    )
    outputs = [programs.empty(output, sizes).zero_() for output in program.outputs]
    arguments = dict(zip(read.order, (*inputs, *outputs), strict=True))
    module()(*(arguments[position] for position in sorted(arguments)))
    return outputs
