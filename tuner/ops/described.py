"""Operators from a user's TE or TIR, with or without a schedule of the user's own. It needs TVM, as the user does."""

from __future__ import annotations

import functools
import hashlib
import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tvm

from tilewright.errors import InputError, TuningError
from tilewright.migrations.programs import upgraded
from tilewright.schedules import reading
from tilewright.search_space.ir.program import Program
from tilewright.search_space.operators.programs import Described, Origin, Scheduled
from tilewright.search_space.specs import Dynamic


def from_te(tensors: Sequence[Any], *options: Any) -> Described:
    if not isinstance(tensors, list | tuple) or not all(isinstance(tensor, tvm.te.Tensor) for tensor in tensors):
        raise InputError("expected a list of TE tensors: the placeholders and the outputs")
    return _described(reading.blocks_of(tensors), functools.partial(reading.loops_of, list(tensors)), *options)


def from_tir(function: Any, *options: Any) -> Described:
    if isinstance(function, tvm.IRModule) and len(function.functions) == 1:
        (function,) = function.functions.values()
    return _described(function, lambda: function, *options)


def _described(
    function: Any,
    reference: Callable[[], Any],
    dynamic: Mapping[Any, Dynamic] | None,
    constants: Sequence[int],
    knobs: Any,
    schedule: Callable[..., Any] | None,
) -> Described:
    """`function` is read and scheduled. `reference` gives the PrimFunc that the reading is compared with."""
    read = reading.read(function, dynamic or {}, constants)
    names = tuple(function.params[place].name for place in read.order[: len(read.program.inputs)])
    run = functools.partial(_run_unscheduled, functools.cache(lambda: _built(reference())), read)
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

    def scheduled(values: Mapping[str, Any]) -> str:
        sch = tvm.s_tir.Schedule(tvm.ir.load_json(original))
        schedule(sch, **values)
        result = sch.mod["main"]
        params = [result.params[place] for place in read.order]
        return str(
            tvm.ir.save_json(tvm.tirx.PrimFunc(params, reading.kept_exact(result.body), result.ret_type, result.attrs))
        )

    choices = Scheduled.checked_knobs({} if knobs is None else knobs)
    digest = hashlib.sha256(repr((read.program.key, choices, _fingerprint(schedule))).encode()).hexdigest()[:16]
    origin = Origin(run, scheduled=scheduled, names=names)
    return upgraded(Scheduled(digest, read.text, read.program, origin=origin, knobs=choices))


def _fingerprint(item: Any) -> Any:
    """A function's code and plain values, without its local names. It does not follow calls."""
    if isinstance(item, types.FunctionType):
        cells = [cell.cell_contents for cell in item.__closure__ or ()]
        return _fingerprint(item.__code__), [
            c for c in (*cells, *(item.__defaults__ or ())) if isinstance(c, int | float | str)
        ]
    if isinstance(item, types.CodeType):
        return item.co_code, item.co_names, list(map(_fingerprint, item.co_consts))
    return sorted(map(repr, item)) if isinstance(item, frozenset) else item


def _built(function: Any) -> Any:
    """Compile a PrimFunc with no schedule."""
    try:
        return tvm.tirx.build(
            function.with_body(reading.kept_exact(function.body)).with_attr("global_symbol", "main"), "llvm"
        )
    except (RuntimeError, TypeError, ValueError) as error:
        raise TuningError(f"TVM cannot build the original: {str(error).strip().splitlines()[-1]}") from None


def _run_unscheduled(module: Callable[[], Any], read: reading.ReadFunction, *inputs: Any) -> list[Any]:
    from tilewright.ops.tensors import programs

    program: Program = read.program
    sizes = programs.sizes_of(
        program, {operand.name: tensor for operand, tensor in zip(program.inputs, inputs, strict=True)}
    )
    outputs = [programs.empty(output, sizes).zero_() for output in program.outputs]
    arguments = dict(zip(read.order, (*inputs, *outputs), strict=True))
    module()(*(arguments[place] for place in sorted(arguments)))
    return outputs
