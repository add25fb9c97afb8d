"""A loaded kernel: it checks its operands, packs the constants, and picks the code for the size."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import tvm_ffi

from tilewright.errors import Error, InputError
from tilewright.ops import registry
from tilewright.ops.family import Tensors
from tilewright.runtime import dlpack
from tilewright.runtime.loader import Function
from tilewright.search_space.operators.base import Operator, TensorSpec
from tilewright.search_space.space import Knobs

_MAX_SHORTCUTS = 4096


@dataclass(frozen=True)
class Variant:
    """The code tuned for one size."""

    size: int
    knobs: Knobs
    function: Function


class Kernel:
    """Made by `tilewright.load`. Calls may come from several threads at once.

    Attributes:
        op: The operator.
        threads: The thread count that it was tuned for. It is correct at any, and never uses more.
        knobs: The knobs of each tuned size.
        fallback: Why it is not this machine's tuned kernel, or None if it is.
    """

    def __init__(
        self,
        op: Operator,
        variants: Sequence[Variant],
        layout: Mapping[str, int],
        threads: int,
        fallback: str | None = None,
    ) -> None:
        self.op = op
        self.threads = threads
        self.knobs = {variant.size: variant.knobs for variant in variants}
        self.fallback = fallback
        self._variants = sorted(variants, key=lambda variant: variant.size)
        self._layout = layout
        self._variables, self._output = op.variables, op.output
        # For each shape of a lone input seen so far: its code, the output's shape, and both flattened.
        self._shortcuts: dict[tuple[int, ...], tuple[Any, ...]] = {}

    def __repr__(self) -> str:
        return f"<Kernel {self.op}, threads={self.threads}{', fallback' if self.fallback else ''}>"

    def __call__(self, *inputs: Any, out: Any = None, **named: Any) -> Any:
        """Run once on all inputs. This packs the weight on every call; `bind` does that once."""
        given = _by_name(self.op.inputs, inputs, named)
        layer = self.bind(**{spec.name: given.pop(spec.name) for spec in self.op.constants})
        return layer(**given, out=out)

    def bind(self, *constants: Any, **named: Any) -> Layer:
        """Pack copies of the constants. Later changes to the originals do not reach the layer."""
        given = _by_name(self.op.constants, constants, named)
        tensors = {spec.name: dlpack.constant(given[spec.name], spec) for spec in self.op.constants}
        return Layer(self, pack(self.op, tensors, self._layout))

    def _run(self, constants: Sequence[Any], given: Mapping[str, Any], out: Any) -> Any:
        tensors = [dlpack.view(given[spec.name], spec) for spec in self._variables]
        batch = dlpack.batch_of(tensors[0], self._variables[0], self.op)
        size, shape = math.prod(batch), self._output.shape_at(*batch)
        operands = [_flat(tensor, spec, batch) for tensor, spec in zip(tensors, self._variables, strict=True)]
        function = next((v for v in self._variants if v.size >= size), self._variants[-1]).function

        target = None if out is None else self._target(out, batch)
        direct = target is not None and target.is_contiguous() and not target.is_neg()
        if target is not None and direct and not any(dlpack.overlap(target, operand) for operand in operands):
            result = target
        else:
            result = torch.empty(shape, dtype=getattr(torch, self._output.dtype), device="cpu")
        if result.numel():
            try:
                function(*constants, *operands, _flat(result, self._output, batch))
            except Exception as error:
                raise Error(f"the kernel for {self.op} failed: {error}") from error
            self._remember(tensors, function, batch)

        if target is None:
            return dlpack.like(given[self._variables[0].name], result)
        if result is target:
            torch.autograd.graph.increment_version(target)
        else:
            with torch.inference_mode(target.is_inference()):
                target.copy_(result)
        return out

    def _target(self, out: Any, batch: tuple[int, ...]) -> torch.Tensor:
        target = dlpack.view(out, self._output, writable=True)
        _check_shape(target, self._output, batch)
        if target.numel() and any(step == 0 and n > 1 for n, step in zip(target.shape, target.stride(), strict=True)):
            raise InputError("out is an expanded view, so several results would share one place")
        return target

    def _remember(self, tensors: Sequence[torch.Tensor], function: Function, batch: tuple[int, ...]) -> None:
        spec, size = self._variables[0], math.prod(batch)
        alone = len(tensors) == 1 and spec.dtype == self._output.dtype and tensors[0].numel() > 0
        if alone and len(self._shortcuts) < _MAX_SHORTCUTS:
            flat = None if len(batch) == 1 else (spec.shape_at(size), self._output.shape_at(size))
            self._shortcuts[tensors[0].shape] = (function, self._output.shape_at(*batch), flat)


class Layer:
    """A kernel with its constants packed. Made by `Kernel.bind`."""

    __slots__ = ("_constants", "_shortcuts", "kernel")

    def __init__(self, kernel: Kernel, packed: Sequence[Any]) -> None:
        self.kernel = kernel
        self._constants = tuple(packed)
        self._shortcuts = kernel._shortcuts

    def __call__(self, x: Any = None, *inputs: Any, out: Any = None, **named: Any) -> Any:
        # A small layer takes less time than checking its input in Python. So for a shape that has
        # been seen, the kernel's own checks decide, and the long way only has to word the error.
        if type(x) is torch.Tensor and out is None and not inputs and not named:
            try:
                shortcut = self._shortcuts.get(x.shape)
                if shortcut and x.is_contiguous() and not x.is_neg():
                    function, shape, flat = shortcut
                    y = x.new_empty(*shape)
                    if flat:
                        function(*self._constants, x.view(*flat[0]), y.view(*flat[1]))
                    else:
                        function(*self._constants, x, y)
                    return y
            except (BufferError, RuntimeError, TypeError, ValueError):
                pass
        return self.kernel._run(self._constants, _by_name(self.kernel._variables, (x, *inputs), named), out)


def pack(op: Operator, constants: Tensors, layout: Mapping[str, int]) -> tuple[Any, ...]:
    """The constants as a kernel's first arguments. They cross DLPack here, once."""
    packed = registry.tensor_side(op).pack(constants, layout)
    tensors = (packed[spec.name] for spec in op.constants)
    return tuple(tvm_ffi.from_dlpack(dlpack.compact(tensor, tuple(tensor.shape))) for tensor in tensors)


def _by_name(specs: Sequence[TensorSpec], ordered: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
    """Match arguments to operands. None counts as absent, so `bias=module.bias` always works."""
    names = [spec.name for spec in specs]
    pairs = [(names[i] if i < len(names) else f"input {i + 1}", value) for i, value in enumerate(ordered)]
    given = [(name, value) for name, value in (*pairs, *named.items()) if value is not None]
    if sorted(name for name, _ in given) != sorted(names):
        raise InputError(f"expected ({', '.join(names)}), but got ({', '.join(name for name, _ in given)})")
    return dict(given)


def _check_shape(tensor: torch.Tensor, spec: TensorSpec, batch: tuple[int, ...]) -> None:
    if tensor.shape != spec.shape_at(*batch):
        raise InputError(f"{spec.name} must have shape {spec.shape_at(*batch)}, not {tuple(tensor.shape)}")


def _flat(tensor: torch.Tensor, spec: TensorSpec, batch: tuple[int, ...]) -> torch.Tensor:
    _check_shape(tensor, spec, batch)
    return dlpack.compact(tensor, spec.shape_at(math.prod(batch)))
