"""The registry lists the operator families, and finds each one's search space, schedule, reference and kernel."""

from __future__ import annotations

import functools
import pkgutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

from tilewright.errors import InputError
from tilewright.migrations import programs
from tilewright.records.record import Key, Record, hardware_key
from tilewright.search_space.hardware import ISAS, Hardware
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.space import Knobs, Space, Workload

if TYPE_CHECKING:
    import torch

    from tilewright.ops.tensors.base import DenseSide, TensorSide


@dataclass(frozen=True, kw_only=True)
class Codegen:
    """A family's search space on one kind of hardware, and the function that makes a candidate's TIR."""

    space: str
    schedule: str | None  # None if the user supplies the schedule


@dataclass(frozen=True, kw_only=True)
class Family:
    """An operator family names the classes and functions that implement one kind of operator.

    The parts are named as "module:attribute" within the package, and imported on first use. So commands on records
    start at once, only a builder loads TVM, and a builder loads no torch.

    Attributes:
        operator: The family's `Operator` class.
        definition: The function that returns the operator in TE.
        cpu: The search space and the schedule for CPUs.
        cuda: The search space and the schedule for NVIDIA GPUs, if the family has them.
        tensors: The family's `TensorSide`, which has its test cases, their references, and torch's baseline.
        kernel: The class of a loaded kernel.
        problem: The class with which the runner checks and times a kernel.
    """

    operator: str
    definition: str
    cpu: Codegen
    cuda: Codegen | None = None
    tensors: str
    kernel: str
    problem: str = "measure.dense_problem:DenseProblem"


_CPU_PROGRAM = Codegen(space="search_space.cpu.program:ProgramSpace", schedule="schedules.cpu.program:schedule")
_CUDA_GEMM = Codegen(space="search_space.cuda.linear:GemmSpace", schedule="schedules.cuda.linear:schedule")
_SPARSE_ENTRIES = Codegen(space="search_space.cpu.sparse:EntrySpace", schedule="schedules.cpu.sparse.entries:schedule")
_named = functools.partial(
    Family, definition="schedules.te.operators:named", cpu=_CPU_PROGRAM, kernel="runtime.program_kernel:ProgramKernel"
)
_program = functools.partial(
    _named,
    definition="schedules.te.programs:define",
    cuda=Codegen(space="search_space.cuda.program:CudaProgramSpace", schedule="schedules.cuda.program:schedule"),
    tensors="ops.tensors.programs:ProgramTensors",
)
_sparse = functools.partial(
    Family, kernel="runtime.sparse_kernel:SparseKernel", problem="measure.sparse_problem:SparseProblem"
)
_spmm = functools.partial(
    Family,
    definition="schedules.te.sparse:spmm",
    cpu=Codegen(space="search_space.cpu.sparse_products:SpmmSpace", schedule="schedules.cpu.sparse.spmm:schedule"),
    tensors="ops.sparse.tensors:SpmmTensors",
    kernel="runtime.sparse_kernel:SpmmKernel",
    problem="measure.sparse_problem:SpmmProblem",
)

FAMILIES = {
    "linear": Family(
        operator="search_space.operators.linear:Linear",
        definition="schedules.te.operators:linear",
        cpu=_CPU_PROGRAM,
        cuda=_CUDA_GEMM,
        tensors="ops.tensors.linear:LinearTensors",
        kernel="runtime.kernel:Kernel",
    ),
    "quantized_linear": Family(
        operator="search_space.operators.quantized_linear:QuantizedLinear",
        definition="schedules.te.low_bit:define",
        cpu=_CPU_PROGRAM,
        cuda=Codegen(
            space="search_space.cuda.quantized_linear:CudaLowBitSpace",
            schedule="schedules.cuda.quantized_linear:schedule",
        ),
        tensors="ops.tensors.quantized_linear:QuantizedLinearTensors",
        kernel="runtime.kernel:Kernel",
    ),
    "quantized_embedding": Family(
        operator="search_space.operators.quantized_embedding:QuantizedEmbedding",
        definition="schedules.te.low_bit:embedding",
        cpu=Codegen(space="search_space.cpu.embedding:EmbeddingSpace", schedule="schedules.cpu.embedding:schedule"),
        tensors="ops.tensors.quantized_embedding:QuantizedEmbeddingTensors",
        kernel="runtime.kernel:Kernel",
    ),
    "batch_matmul": _named(
        operator="search_space.operators.named:BatchMatmul",
        cuda=_CUDA_GEMM,
        tensors="ops.tensors.named:BatchMatmulTensors",
    ),
    "conv2d": _named(operator="search_space.operators.named:Conv2d", tensors="ops.tensors.named:Conv2dTensors"),
    "int8_linear": _named(operator="search_space.operators.int8:Int8Linear", tensors="ops.tensors.int8:Int8Tensors"),
    "int8_conv2d": _named(operator="search_space.operators.int8:Int8Conv2d", tensors="ops.tensors.int8:Int8Tensors"),
    "attention": _named(
        operator="search_space.operators.named:Attention", tensors="ops.tensors.named:AttentionTensors"
    ),
    "function": _program(operator="search_space.operators.programs:Traced"),
    "group": _program(operator="search_space.operators.programs:Grouped"),
    "te": _program(operator="search_space.operators.programs:Described"),
    "scheduled": _program(
        operator="search_space.operators.programs:Scheduled",
        cpu=Codegen(space="search_space.cpu.scheduled:ScheduledSpace", schedule=None),
        cuda=None,
        kernel="runtime.program_kernel:ScheduledKernel",
    ),
    "spmm": _spmm(operator="search_space.operators.sparse:Spmm"),
    "spmv": _spmm(operator="search_space.operators.sparse:Spmv"),
    "sddmm": _sparse(
        operator="search_space.operators.sparse:Sddmm",
        definition="schedules.te.sparse:sddmm",
        cpu=Codegen(
            space="search_space.cpu.sparse_products:SddmmSpace", schedule="schedules.cpu.sparse.sddmm:schedule"
        ),
        tensors="ops.sparse.tensors:SddmmTensors",
    ),
    "spgemm": _sparse(
        operator="search_space.operators.sparse:Spgemm",
        definition="schedules.te.sparse:spgemm",
        cpu=Codegen(space="search_space.cpu.sparse:SpgemmSpace", schedule="schedules.cpu.sparse.spgemm:schedule"),
        tensors="ops.sparse.tensors:SpgemmTensors",
    ),
    "sparse_add": _sparse(
        operator="search_space.operators.sparse:SparseAdd",
        definition="schedules.te.sparse:add",
        cpu=_SPARSE_ENTRIES,
        tensors="ops.sparse.tensors:AddTensors",
    ),
    "sparse_multiply": _sparse(
        operator="search_space.operators.sparse:SparseMultiply",
        definition="schedules.te.sparse:multiply",
        cpu=_SPARSE_ENTRIES,
        tensors="ops.sparse.tensors:MultiplyTensors",
    ),
    "sparse_sum": _sparse(
        operator="search_space.operators.sparse:SparseSum",
        definition="schedules.te.sparse:summed",
        cpu=_SPARSE_ENTRIES,
        tensors="ops.sparse.tensors:SumTensors",
    ),
}


@functools.cache
def part(name: str) -> Any:
    """Import the class or function that a family names."""
    return pkgutil.resolve_name(f"tilewright.{name}")


def operator_from(data: Mapping[str, object]) -> Operator:
    """Rebuild an operator from the result of `Operator.to_dict`, and upgrade it if an earlier release wrote it."""
    fields = dict(data)
    family = fields.pop("family", None)
    if not isinstance(family, str) or family not in FAMILIES:
        raise InputError(f"unknown operator {family!r}; this release has {', '.join(FAMILIES)}")
    try:
        op = cast(Operator, part(FAMILIES[family].operator).from_fields(fields))
    except TypeError as error:
        raise InputError(f"not a {family} operator: {error}") from None
    return programs.upgraded(op)


def space_type(record: Record) -> type[Space] | None:
    """Return the class of the space that a record's knobs are from, or None if its family is unknown."""
    if (family := FAMILIES.get(record.operator["family"])) is None:
        return None
    isa = ISAS.get(record.hardware["isa"])
    codegen = family.cuda if isa and isa.gpu and family.cuda else family.cpu
    return cast(type[Space], part(codegen.space))


def checked_operator(op: object) -> Operator:
    """Return a caller's argument if it is an operator, and raise `InputError` if not."""
    if not isinstance(op, Operator):
        raise InputError(f"expected an operator such as tilewright.ops.linear(...), not a {type(op).__name__}")
    return op


def named_operators(ops: object) -> list[tuple[str | None, Operator]]:
    """Turn an operator, a list of operators or a dictionary of them into (name, operator) pairs.

    Only a dictionary gives names. Otherwise the name is None.
    """
    if isinstance(ops, Mapping):
        return [(str(name), checked_operator(op)) for name, op in ops.items()]
    operators = ops if isinstance(ops, Iterable) and not isinstance(ops, str) else [ops]
    return [(None, checked_operator(op)) for op in operators]


def key_of(workload: Workload) -> Key:
    """Return the key under which a workload's records are stored."""
    return Key(workload.op.key, workload.size, hardware_key(workload.hardware.to_dict()), workload.threads)


def workload_to(workload: Workload) -> dict[str, object]:
    """Turn a workload into JSON data, to send to a worker process."""
    return {
        "operator": workload.op.for_workers(),
        "size": workload.size,
        "hardware": workload.hardware.to_dict(),
        "threads": workload.threads,
    }


def workload_from(data: Mapping[str, Any]) -> Workload:
    """Rebuild a workload from the result of `workload_to`."""
    return Workload(
        operator_from(data["operator"]), data["size"], Hardware.from_dict(data["hardware"]), data["threads"]
    )


def _codegen(workload: Workload) -> Codegen:
    family = FAMILIES[workload.op.family]
    if not (codegen := family.cuda if workload.hardware.gpu else family.cpu):
        raise InputError(f"{workload.op} has no CUDA schedule; it is for CPUs only")
    return codegen


def space_of(workload: Workload) -> Space:
    """Return the search space of a workload."""
    return cast(Space, part(_codegen(workload).space)(workload))


Spaces = Callable[[Workload], Space]


def space_of_record(record: Record, op: Operator | None = None, spaces: Spaces = space_of) -> Space:
    """Return the search space that a record was measured in.

    `op` replaces the record's own operator, whose program an older release may have lowered.
    """
    op = op or operator_from(record.operator)
    if record.size not in op.sizes:
        raise InputError(f"{op} has no size {record.size}")
    try:
        return spaces(Workload(op, record.size, Hardware.from_dict(record.hardware), record.threads))
    except (AttributeError, LookupError, TypeError) as error:  # a program that was altered
        raise InputError(f"the operator of record {record.id} makes no sense: {error!r}") from None


def schedule(space: Space, knobs: Knobs) -> Any:
    """Schedule a candidate. The result is a TIR function for a CPU, and the `Launches` of several for a GPU."""
    if (name := _codegen(space.workload).schedule) is None:
        raise InputError(
            f"{space.workload.op} has a user's own schedule, so only the program that made it can build it"
        )
    return part(name)(space, knobs)


def definition(op: Operator) -> list[Any]:
    """Return the operator in TE: its placeholders, and then its outputs."""
    return list(part(FAMILIES[op.family].definition)(op))


def tensor_side(op: Operator, gpu: torch.device | None = None) -> TensorSide:
    """Return the operator's test cases and baseline. `gpu` is the device that the kernel runs on, if not the CPU."""
    side: TensorSide = part(FAMILIES[op.family].tensors)(op)
    side.gpu = gpu
    return side


def dense_side(op: Operator, gpu: torch.device | None = None) -> DenseSide:
    """Return the `tensor_side` of an operator that has no sparse operand."""
    return cast("DenseSide", tensor_side(op, gpu))
