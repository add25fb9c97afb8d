"""The one list of operator families."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from tilewright.errors import InputError
from tilewright.records.record import Key, Record, hardware_key
from tilewright.search_space.hardware import ISAS, Hardware
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.space import Knobs, Space, Workload

if TYPE_CHECKING:
    import torch

    from tilewright.ops.tensors.base import DenseSide, TensorSide


@dataclass(frozen=True)
class Family:
    """Its parts are named, not imported: commands on records start at once, only a builder loads TVM,
    and it loads no torch. Each name starts within its own package."""

    operator_name: str
    space_name: str
    schedule_name: str | None  # None: the user brings it
    tensors_name: str
    on_gpu: tuple[str, str] | None = None  # its space and its schedule there

    @functools.cached_property
    def operator(self) -> type[Operator]:
        return cast(type[Operator], pkgutil.resolve_name(f"tilewright.search_space.operators.{self.operator_name}"))

    def space(self, gpu: bool) -> type[Space]:
        name = f"cuda.{self.on_gpu[0]}" if gpu and self.on_gpu else f"cpu.{self.space_name}"
        return cast(type[Space], pkgutil.resolve_name(f"tilewright.search_space.{name}"))


_PROGRAM = "program:ProgramSpace", "programs.program:schedule"
_GEMM, _LOOPS = ("linear:GemmSpace", "linear:schedule"), ("program:ProgramSpace", "program:schedule")
_SPARSE = "sparse.tensors:SparseTensors"
_SPMM = "sparse_products:SpmmSpace", "sparse.spmm:schedule", _SPARSE
_ENTRIES = "sparse:EntrySpace", "sparse.entries:schedule", _SPARSE
FAMILIES = {
    "linear": Family("linear:Linear", "linear:LinearSpace", "linear:schedule", "tensors.linear:LinearTensors", _GEMM),
    "quantized_linear": Family(
        "quantized_linear:QuantizedLinear",
        "quantized_linear:QuantizedLinearSpace",
        "quantized_linear:schedule",
        "tensors.quantized_linear:QuantizedLinearTensors",
        ("quantized_linear:QuantizedLinearSpace", "quantized_linear:schedule"),
    ),
    "batch_matmul": Family("named:BatchMatmul", *_PROGRAM, "tensors.programs:BatchMatmulTensors", _GEMM),
    "conv2d": Family("named:Conv2d", *_PROGRAM, "tensors.programs:Conv2dTensors"),
    "attention": Family("named:Attention", *_PROGRAM, "tensors.programs:AttentionTensors"),
    "function": Family("programs:Traced", *_PROGRAM, "tensors.programs:ProgramTensors", _LOOPS),
    "group": Family("programs:Grouped", *_PROGRAM, "tensors.programs:ProgramTensors", _LOOPS),
    "te": Family("programs:Described", *_PROGRAM, "tensors.programs:ProgramTensors", _LOOPS),
    "scheduled": Family("programs:Scheduled", "scheduled:ScheduledSpace", None, "tensors.programs:ProgramTensors"),
    "spmm": Family("sparse:Spmm", *_SPMM),
    "spmv": Family("sparse:Spmv", *_SPMM),
    "sddmm": Family("sparse:Sddmm", "sparse_products:SddmmSpace", "sparse.sddmm:schedule", _SPARSE),
    "spgemm": Family("sparse:Spgemm", "sparse:SpgemmSpace", "sparse.spgemm:schedule", _SPARSE),
    "sparse_add": Family("sparse:SparseAdd", *_ENTRIES),
    "sparse_multiply": Family("sparse:SparseMultiply", *_ENTRIES),
    "sparse_sum": Family("sparse:SparseSum", *_ENTRIES),
}


def operator_from(data: Mapping[str, Any]) -> Operator:
    """The inverse of `Operator.to_dict`."""
    fields = dict(data)
    family = fields.pop("family", None)
    if not isinstance(family, str) or family not in FAMILIES:
        raise InputError(f"unknown operator {family!r}; this release has {', '.join(FAMILIES)}")
    try:
        return FAMILIES[family].operator.from_fields(fields)
    except TypeError as error:
        raise InputError(f"not a {family} operator: {error}") from None


def versions_behind(record: Record) -> int:
    """Positive for a stale record, and negative for one from a later release."""
    family, isa = FAMILIES.get(record.operator["family"]), ISAS.get(record.hardware["isa"])
    return family.space(bool(isa and isa.gpu)).version - record.knobs_version if family else -1


def checked_operator(op: object) -> Operator:
    if not isinstance(op, Operator):
        raise InputError(f"expected an operator such as tilewright.ops.linear(...), not a {type(op).__name__}")
    return op


def named_operators(ops: object) -> list[tuple[str | None, Operator]]:
    """One operator, a list of them or a dictionary of them by name, as pairs."""
    if isinstance(ops, Mapping):
        return [(str(name), checked_operator(op)) for name, op in ops.items()]
    several = isinstance(ops, Iterable) and not isinstance(ops, str)
    return [(None, checked_operator(op)) for op in (ops if several else [ops])]  # type: ignore[attr-defined]


def key_of(workload: Workload) -> Key:
    return Key(workload.op.key, workload.size, hardware_key(workload.hardware.to_dict()), workload.threads)


def workload_to(workload: Workload) -> dict[str, Any]:
    return {
        "operator": workload.op.for_workers(),
        "size": workload.size,
        "hardware": workload.hardware.to_dict(),
        "threads": workload.threads,
    }


def workload_from(data: Mapping[str, Any]) -> Workload:
    return Workload(
        operator_from(data["operator"]), data["size"], Hardware.from_dict(data["hardware"]), data["threads"]
    )


def space_of(workload: Workload) -> Space:
    family, gpu = FAMILIES[workload.op.family], workload.hardware.gpu
    if gpu and not family.on_gpu:
        raise InputError(f"{workload.op} has no CUDA schedule; it is for CPUs only")
    return family.space(gpu)(workload)


Spaces = Callable[[Workload], Space]


def space_of_record(record: Record, op: Operator | None = None, spaces: Spaces = space_of) -> Space:
    """`op` replaces the record's own operator, whose program an older release may have lowered."""
    op = op or operator_from(record.operator)
    if record.size not in op.sizes:
        raise InputError(f"{op} has no size {record.size}")
    try:
        return spaces(Workload(op, record.size, Hardware.from_dict(record.hardware), record.threads))
    except (AttributeError, LookupError, TypeError) as error:  # a program that was altered
        raise InputError(f"the operator of record {record.id} makes no sense: {error!r}") from None


def schedule(space: Space, knobs: Knobs) -> Any:
    """The candidate as a TIR function, or for a GPU as `Launches` of several."""
    family = FAMILIES[space.workload.op.family]
    if space.workload.hardware.gpu and family.on_gpu:
        return pkgutil.resolve_name(f"tilewright.schedules.cuda.{family.on_gpu[1]}")(space, knobs)
    if (name := family.schedule_name) is None:
        raise InputError(
            f"{space.workload.op} has a user's own schedule, so only the program that made it can build it"
        )
    return pkgutil.resolve_name(f"tilewright.schedules.cpu.{name}")(space, knobs)


def definition(op: Operator) -> list[Any]:
    """The operator in TE: its placeholders, then its outputs."""
    if program := getattr(op, "program", None):
        return list(pkgutil.resolve_name("tilewright.schedules.definitions.program:define")(program))
    module = "sparse" if FAMILIES[op.family].tensors_name == _SPARSE else op.family
    contraction = pkgutil.resolve_name(f"tilewright.schedules.definitions.{module}:define")(op)
    return [*contraction.inputs.values(), contraction.output]


def tensor_side(op: Operator, gpu: torch.device | None = None) -> TensorSide:
    side: TensorSide = pkgutil.resolve_name(f"tilewright.ops.{FAMILIES[op.family].tensors_name}")(op)
    side.gpu = gpu
    return side


def dense_side(op: Operator, gpu: torch.device | None = None) -> DenseSide:
    """Of an operator that has no sparse operand."""
    return cast("DenseSide", tensor_side(op, gpu))
