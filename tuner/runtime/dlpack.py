"""Takes callers' tensors in and hands results out. NumPy's and TVM's tensors become torch views through DLPack."""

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


def by_name(names: Sequence[str], ordered: Sequence[object], named: Mapping[str, object]) -> dict[str, object]:
    """Match arguments to operands. None counts as absent, so `bias=module.bias` always works."""
    pairs = [(names[i] if i < len(names) else f"input {i + 1}", value) for i, value in enumerate(ordered)]
    present = [(name, value) for name, value in (*pairs, *named.items()) if value is not None]
    if sorted(name for name, _ in present) != sorted(names):
        raise InputError(f"expected ({', '.join(names)}), but got ({', '.join(name for name, _ in present)})")
    return dict(present)


def view(value: object, spec: TensorSpec, targets: Sequence[str] = ("cpu",), *, writable: bool = False) -> torch.Tensor:
    """Return `value` as a torch tensor of the operand's dtype, with no copy where one can be avoided.

    It must be on one of the `targets`, of which the first is the kernel's.
    """
    if isinstance(value, torch.Tensor):
        tensor = value.detach() if value.requires_grad else value
    elif hasattr(value, "__dlpack__"):
        tensor = _imported(value, spec.name, writable)
    else:
        raise InputError(f"{spec.name} must be a torch, NumPy or TVM tensor, not a {type(value).__name__}")
    if not ((tensor.is_cpu and "cpu" in targets) or (gpu.holds(tensor) and "cuda" in targets)):
        hint = '; load it with target="cuda"' if gpu.holds(tensor) else ""
        where = "the CPU" if targets[0] == "cpu" else "a GPU"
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
    """Raise an error while torch traces, which would record the output's allocation and not the kernel."""
    if torch_compat.is_recording():
        raise Tracing(
            "this call cannot be traced or run on fake tensors: bind the kernel beforehand, give it dense tensors, "
            "and trace with torch.compile or torch.export"
        )


def constant(value: object, spec: TensorSpec, targets: Sequence[str] = ("cpu",)) -> Any:
    """Check a constant, and return it as a torch tensor, or as a `QuantizedWeight` if the operand is one."""
    if isinstance(spec, WeightSpec):
        return checked_weight(value, spec.format, spec.shape_at())
    tensor = view(value, spec, targets)
    if tensor.shape != spec.shape:
        raise InputError(f"{spec.name} must have shape {spec.shape}, not {tuple(tensor.shape)}")
    return tensor


def batch_of(tensor: torch.Tensor, spec: TensorSpec, op: Operator) -> tuple[int, ...]:
    """Return the extents of `tensor` that together make up the operator's size."""
    shape, before = tuple(tensor.shape), spec.shape.index(None)
    batch = shape[before : max(len(shape) - (len(spec.shape) - before - 1), 0)]
    if shape != spec.shape_at(*batch) or not (op.dynamic or math.prod(batch) == op.size):
        size = "any" if op.dynamic else op.size
        wanted = ", ".join(str(size if extent is None else extent) for extent in spec.shape)
        raise InputError(f"{spec.name} has shape {shape}, but the kernel for {op} takes ({wanted})")
    return batch


def aligned(tensor: torch.Tensor) -> bool:
    """Tell whether a kernel can take the tensor at its address. A GPU reads whole vectors."""
    return tensor.data_ptr() % VECTOR_BYTES == 0 or not gpu.holds(tensor)


def compact(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor as a kernel takes it: contiguous and aligned, and copied only if it has to be.

    DLPack cannot describe torch's lazy negation, conjugation and zeros, so those are copied too.
    """
    lazy = tensor.is_neg() or tensor.is_conj() or not tensor.data_ptr()
    return tensor.clone().contiguous() if lazy or not aligned(tensor) else tensor.contiguous()


def like(original: object, tensor: torch.Tensor) -> object:
    """Return `tensor` as the kind of tensor that `original` is."""
    if isinstance(original, tvm_ffi.Tensor):
        return tvm_ffi.from_dlpack(tensor)
    return tensor.numpy() if _is_numpy(original) and tensor.dtype != torch.bfloat16 else tensor


def target(value: object, spec: TensorSpec, shape: tuple[int, ...], kernel_target: str = "cpu") -> torch.Tensor:
    """Check a caller's `out`, and return it as a torch tensor."""
    tensor = view(value, spec, [kernel_target], writable=True)
    if tensor.shape != shape:
        raise InputError(f"{spec.name} must have shape {shape}, not {tuple(tensor.shape)}")
    if overlaps_itself(tensor):
        raise InputError("out is an expanded or overlapping view, so several results would share one place")
    return tensor


def deliver(result: torch.Tensor, out: torch.Tensor) -> None:
    """Put a result into a caller's `out`, unless the kernel has written it there."""
    if result is out:
        torch.autograd.graph.increment_version(out)
    else:
        with torch.inference_mode(out.is_inference()):
            out.copy_(result)


def reach(tensor: torch.Tensor) -> int:
    """Count the elements from the tensor's first to its last, gaps included."""
    return (
        1 + sum(stride * (extent - 1) for stride, extent in zip(tensor.stride(), tensor.shape, strict=True))
        if tensor.numel()
        else 0
    )


def overlap(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Tell whether two tensors may share memory."""
    return a.data_ptr() < b.data_ptr() + reach(b) * b.itemsize and b.data_ptr() < a.data_ptr() + reach(a) * a.itemsize


def overlaps_itself(tensor: torch.Tensor) -> bool:
    """Tell whether two elements may share an address, as in an expanded view."""
    span = 0
    for stride, extent in sorted(zip(tensor.stride(), tensor.shape, strict=True)) if tensor.numel() else ():
        if extent > 1 and stride <= span:
            return True
        span += stride * (extent - 1)
    return False


def _is_numpy(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def _imported(value: Any, name: str, writable: bool) -> torch.Tensor:
    """Return another library's tensor as a torch view.

    A NumPy array that torch cannot view is copied first, or refused if it has to be `writable`.
    """
    if _is_numpy(value):
        needs_copy = min(value.strides, default=0) < 0 or not value.flags.aligned or not value.dtype.isnative
        if writable and (needs_copy or not value.flags.writeable):
            raise InputError(f"{name} must be a writable, aligned array with no negative stride")
        if needs_copy:
            value = value.astype(value.dtype.newbyteorder("="), order="C")
    try:
        return torch.utils.dlpack.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError) as error:
        raise InputError(f"{name} cannot be passed through DLPack: {error}") from None
