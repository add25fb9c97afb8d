"""The one list of operator families."""

from __future__ import annotations

import pkgutil
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tilewright.errors import InputError
from tilewright.records.record import Key, hardware_key
from tilewright.search_space.cpu.linear import LinearSpace
from tilewright.search_space.cpu.quantized_linear import QuantizedLinearSpace
from tilewright.search_space.hardware import Hardware
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.linear import Linear
from tilewright.search_space.operators.quantized_linear import QuantizedLinear
from tilewright.search_space.space import Knobs, Space, Workload

if TYPE_CHECKING:
    from tilewright.ops.family import TensorSide


@dataclass(frozen=True)
class Family:
    """The last two parts are named, not imported: only a builder loads TVM, and it loads no torch."""

    operator: type[Operator]
    space: type[Space]
    schedule: str
    tensors: str


FAMILIES = {
    Linear.family: Family(
        Linear, LinearSpace, "tilewright.schedules.cpu.linear:schedule", "tilewright.ops.dense:LinearTensors"
    ),
    QuantizedLinear.family: Family(
        QuantizedLinear,
        QuantizedLinearSpace,
        "tilewright.schedules.cpu.quantized_linear:schedule",
        "tilewright.ops.quantized:QuantizedLinearTensors",
    ),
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


def versions_behind(family: str, knobs_version: int) -> int:
    """Positive for a stale record, and negative for one from a later release."""
    return FAMILIES[family].space.version - knobs_version if family in FAMILIES else -1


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
        "operator": workload.op.to_dict(),
        "size": workload.size,
        "hardware": workload.hardware.to_dict(),
        "threads": workload.threads,
    }


def workload_from(data: Mapping[str, Any]) -> Workload:
    return Workload(
        operator_from(data["operator"]), data["size"], Hardware.from_dict(data["hardware"]), data["threads"]
    )


def space_of(workload: Workload) -> Space:
    return FAMILIES[workload.op.family].space(workload)


def schedule(space: Space, knobs: Knobs) -> Any:
    """The candidate as a TIR function."""
    return pkgutil.resolve_name(FAMILIES[space.workload.op.family].schedule)(space, knobs)


def tensor_side(op: Operator) -> TensorSide:
    side: TensorSide = pkgutil.resolve_name(FAMILIES[op.family].tensors)(op)
    return side
