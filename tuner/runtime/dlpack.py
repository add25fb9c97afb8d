"""Callers' tensors in and out: torch, NumPy and TVM tensors become torch views through DLPack."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import tvm_ffi

from tilewright import torch_compat
from tilewright.errors import Error, InputError
from tilewright.ops.quantized_weight import checked_weight
from tilewright.runtime import gpu
from tilewright.search_space.cuda.device import VECTOR_BYTES
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.quantized_linear import WeightSpec
from tilewright.search_space.specs import TensorSpec


class Tracing(Error):
    """A kernel's code was reached while torch traces."""


def by_name(names: Sequence[str], ordered: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """Match arguments to operands. None counts as absent, so `bias=module.bias` always works."""
    pairs = [(names[i] if i < len(names) else f"input {i + 1}", value) for i, value in enumerate(ordered)]
    given = [(name, value) for name, value in (*pairs, *named.items()) if value is not None]
    if sorted(name for name, _ in given) != sorted(names):
        raise InputError(f"expected ({', '.join(names)}), but got ({', '.join(name for name, _ in given)})")
    return dict(given)


def view(value: Any, spec: TensorSpec, places: Sequence[str] = ("cpu",), *, writable: bool = False) -> torch.Tensor:
    """`value` as a torch tensor of the operand's dtype, with no copy where one can be avoided. It must be in one of
    `places`, of which the first is the kernel's."""
    if isinstance(value, torch.Tensor):
        tensor = value.detach() if value.requires_grad else value
    elif hasattr(value, "__dlpack__"):
        tensor = _imported(value, spec.name, writable)
    else:
        raise InputError(f"{spec.name} must be a torch, NumPy or TVM tensor, not a {type(value).__name__}")
    if not ((tensor.is_cpu and "cpu" in places) or (gpu.holds(tensor) and "cuda" in places)):
        hint = '; load it with target="cuda"' if gpu.holds(tensor) else ""
        where = "the CPU" if places[0] == "cpu" else "a GPU"
        raise InputError(f"{spec.name} is on {tensor.device}, but the kernel runs on {where}{hint}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise InputError(f"{spec.name} must be a dense tensor")
    if tensor.dtype != getattr(torch, spec.dtype):
        raise InputError(f"{spec.name} must be {spec.dtype}, not {str(tensor.dtype).removeprefix('torch.')}")
    try:
        tensor.data_ptr()
    except RuntimeError:
        raise InputError(f"{spec.name} has no data of its own, as under vmap") from None
    return tensor


def refuse_tracing() -> None:
    """A trace would record the output's allocation and not the kernel, and replay garbage."""
    if torch_compat.is_recording():
        raise Tracing(
            "this call cannot be traced or run on fake tensors: bind the kernel beforehand, give it dense tensors, "
            "and trace with torch.compile or torch.export"
        )


def constant(value: Any, spec: TensorSpec, places: Sequence[str] = ("cpu",)) -> Any:
    if isinstance(spec, WeightSpec):
        return checked_weight(value, spec.format, spec.shape_at())
    tensor = view(value, spec, places)
    if tensor.shape != spec.shape:
        raise InputError(f"{spec.name} must have shape {spec.shape}, not {tuple(tensor.shape)}")
    return tensor


def batch_of(tensor: torch.Tensor, spec: TensorSpec, op: Operator) -> tuple[int, ...]:
    """The axes of `tensor` that together make up the operator's size."""
    shape, before = tuple(tensor.shape), spec.shape.index(None)
    batch = shape[before : max(len(shape) - (len(spec.shape) - before - 1), 0)]
    if shape != spec.shape_at(*batch) or not (op.dynamic or math.prod(batch) == op.size):
        size = "any" if op.dynamic else op.size
        wanted = ", ".join(str(size if extent is None else extent) for extent in spec.shape)
        raise InputError(f"{spec.name} has shape {shape}, but the kernel for {op} takes ({wanted})")
    return batch


def aligned(tensor: torch.Tensor) -> bool:
    """A GPU reads whole vectors."""
    return tensor.data_ptr() % VECTOR_BYTES == 0 or not gpu.holds(tensor)


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """`tensor` as a kernel takes it, copied only if it has to be. DLPack has no word for torch's lazy
    negation, conjugation and zeros."""
    lazy = tensor.is_neg() or tensor.is_conj() or not tensor.data_ptr()
    return tensor.clone().contiguous() if lazy or not aligned(tensor) else tensor.contiguous()


def like(original: Any, tensor: torch.Tensor) -> Any:
    """`tensor` as the kind of tensor that `original` is."""
    if isinstance(original, tvm_ffi.Tensor):
        return tvm_ffi.from_dlpack(tensor)
    return tensor.numpy() if _is_numpy(original) and tensor.dtype != torch.bfloat16 else tensor


def target(value: Any, spec: TensorSpec, shape: tuple[int, ...], place: str = "cpu") -> torch.Tensor:
    """A caller's `out`."""
    tensor = view(value, spec, [place], writable=True)
    if tensor.shape != shape:
        raise InputError(f"{spec.name} must have shape {shape}, not {tuple(tensor.shape)}")
    if overlaps_itself(tensor):
        raise InputError("out is an expanded or overlapping view, so several results would share one place")
    return tensor


def deliver(result: torch.Tensor, out: torch.Tensor) -> None:
    if result is out:
        torch.autograd.graph.increment_version(out)
    else:
        with torch.inference_mode(out.is_inference()):
            out.copy_(result)


def reach(tensor: torch.Tensor) -> int:
    """The elements from its first to its last, gaps included."""
    return 1 + sum(s * (n - 1) for s, n in zip(tensor.stride(), tensor.shape, strict=True)) if tensor.numel() else 0


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Whether two tensors may share memory."""
    return a.data_ptr() < b.data_ptr() + reach(b) * b.itemsize and b.data_ptr() < a.data_ptr() + reach(a) * a.itemsize


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Whether two elements may share a place, as in an expanded view."""
    span = 0
    for stride, extent in sorted(zip(tensor.stride(), tensor.shape, strict=True)) if tensor.numel() else ():
        if extent > 1 and stride <= span:
            return True
        span += stride * (extent - 1)
    return False


def _is_numpy(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def _imported(value: Any, name: str, writable: bool) -> torch.Tensor:
    if _is_numpy(value):
        foreign = min(value.strides, default=0) < 0 or not value.flags.aligned or not value.dtype.isnative
        if writable and (foreign or not value.flags.writeable):
            raise InputError(f"{name} must be a writable, aligned array with no negative stride")
        if foreign:
            value = value.astype(value.dtype.newbyteorder("="), order="C")
    try:
        return torch.utils.dlpack.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError) as error:
        raise InputError(f"{name} cannot be passed through DLPack: {error}") from None
