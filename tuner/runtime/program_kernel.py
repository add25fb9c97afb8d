"""Serves programs, whose operands may have several run-time sizes and any strides, and which may have many outputs."""

from __future__ import annotations

import functools
import math
import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tilewright.errors import InputError
from tilewright.ops.reference.interpreter import FAILURES, interpret
from tilewright.ops.tensors import programs
from tilewright.runtime import dlpack
from tilewright.runtime.bound import BoundKernel
from tilewright.runtime.code import Code, Layer, Maker, for_results, maker
from tilewright.runtime.kernel import Kernel
from tilewright.runtime.shapes import natural_strides
from tilewright.search_space.hardware import CACHE_LINE
from tilewright.search_space.ir.program import COMPLEX, Operand
from tilewright.search_space.ir.simplify import evaluate
from tilewright.search_space.operators.programs import ProgramOperator
from tilewright.search_space.specs import TensorSpec


class ProgramKernel(Kernel):
    """The kernel of a torch function, a TE definition or a fused group."""

    op: ProgramOperator

    def __init__(self, code: Code, threads: int, fallback: str | None = None, target: str = "cpu") -> None:
        super().__init__(code, threads, fallback, target)
        origin, names = self.op.origin, [spec.name for spec in self.op.inputs]
        users_names = origin.names if origin else ()
        aliases = {alias: name for alias, name in zip(users_names, names, strict=False) if alias not in names}
        self.__setstate__({"aliases": aliases, "returned": origin.returned if origin else None})

    def __setstate__(self, state: dict[str, object]) -> None:
        vars(self).update(state)
        self._unbound = None if self.op.constants else BoundKernel(self, ())

    def __call__(self, *inputs: object, **named: object) -> Any:
        return super().__call__(*inputs, **named) if self._unbound is None else self._unbound(*inputs, **named)

    def layer_of(self, state: Sequence[torch.Tensor], plain: bool = False) -> Layer:
        return self.bind_packed(state, plain)

    def bind_packed(self, constants: Sequence[torch.Tensor], plain: bool = False) -> Layer:
        """Return the native call, wrapped in Python if the program takes numbers, can fail, or packages its results."""
        layer, program = super().bind_packed(constants), self.op.program
        returned = None if plain else self.returned
        scalars = {i: getattr(torch, spec.dtype) for i, spec in enumerate(self._variables) if spec.shape == ()}
        if not (scalars or returned or program.can_fail):
            return layer

        def call(*inputs: object, **named: object) -> Any:
            """Run the kernel, raise if it set its failure flag, and return the results in the user's form."""
            arguments = (_scalar(x, scalars[i]) if i in scalars else x for i, x in enumerate(inputs))
            results = layer(*arguments, **named)
            results = results if isinstance(results, tuple) else (results,)
            if program.can_fail:
                results, failure = results[:-1], results[-1].item()
                if failure:
                    raise InputError(f"{FAILURES[failure]} in {self.op}")
            if returned and named.get("out") is None:
                return returned(results)
            return results if len(results) > 1 else results[0]

        return call

    def _run(self, constants: Sequence[torch.Tensor], arguments: Mapping[str, object], out: object) -> object:
        """Check and lay out the arguments, run the kernel, and return its results.

        The kernel writes straight into a tensor of `out` if that has the right layout and overlaps no operand.
        Otherwise the result is copied there. A program that can fail also returns its flag of failure.
        """
        dlpack.refuse_tracing()
        program = self.op.program
        variables = [operand for operand in program.inputs if not operand.constant]
        tensors = {spec.name: self._viewed(arguments[spec.name], spec) for spec in self._variables}
        sizes = self._sizes(variables, tensors)
        device = self._gpu_of([*constants, *tensors.values(), *_listed(out)]) or torch.device("cpu")
        operands = [self._laid_out(tensors[operand.name], operand, sizes, device) for operand in variables]
        layouts = [output.layout_at(sizes) for output in program.outputs]
        if any(extent < 0 for shape, _ in layouts for extent in shape):
            raise InputError(f"the inputs are too small for {self.op}")
        makers = [_maker(output, *layout, device) for output, layout in zip(program.outputs, layouts, strict=True)]

        targets = self._targets(out, [shape for shape, _ in layouts])
        results: list[torch.Tensor] = []
        for number, (make, output) in enumerate(zip(makers, program.outputs, strict=True)):
            target = targets[number] if targets else None
            free = target is not None and not any(dlpack.overlap(target, other) for other in (*operands, *results))
            results.append(target if target is not None and free and self._fits(target, output, sizes) else make())
        flag = [torch.zeros(1, dtype=torch.int32, device=device)] if program.can_fail else []

        if program.runs_at(sizes):
            size = math.prod(sizes.values())
            scratch = self.code.call(size, (*constants, *operands, *results, *flag))
            if all(map(operator.is_, operands, tensors.values())):
                self._remember(operands, size, [*makers, *(maker(word, [1]) for word in flag)], scratch)
        elif any(result.numel() for result in results):
            self._without_elements(tensors, sizes, results)

        for target, result in zip(targets, results, strict=False):
            dlpack.deliver(result, target)
        first = next((value for value in arguments.values() if hasattr(value, "__dlpack__")), None)
        outputs = [dlpack.like(first, result) for result in results] if out is None else _listed(out)
        return (*outputs, *flag) if len(outputs) + len(flag) > 1 else outputs[0]

    def _viewed(self, value: object, spec: TensorSpec) -> torch.Tensor:
        """Return an argument as a torch tensor. As in torch, a number may stay on the CPU."""
        allowed_targets = [self.target] if spec.shape else [self.target, "cpu"]
        return dlpack.view(_scalar(value, getattr(torch, spec.dtype)), spec, allowed_targets)

    def _sizes(self, variables: Sequence[Operand], tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
        """Return the program's run-time sizes, and check the tensors' shapes against them."""
        ranks_agree = all(tensors[operand.name].ndim == len(operand.shape) for operand in variables)
        sizes = programs.sizes_of(self.op.program, tensors) if ranks_agree else {}
        for operand in variables:
            actual, wanted = tuple(tensors[operand.name].shape), evaluate(operand.shape, sizes)
            if actual != wanted and (ranks_agree or len(actual) != len(wanted)):
                raise InputError(f"{operand.name} has shape {actual}, but the kernel for {self.op} takes {wanted}")
        if not self.op.program.allows(sizes):
            raise InputError(
                f"{self.op} was traced on a path that it does not take at {sizes}: a branch or a slice differs"
            )
        return sizes

    def _fits(self, tensor: torch.Tensor, operand: Operand, sizes: Mapping[str, int]) -> bool:
        """Tell whether the code can take the tensor as it is."""
        shape, strides = operand.layout_at(sizes)
        same = (
            n == 1 or axis in operand.free_axes or tensor.stride(axis) == strides[axis] for axis, n in enumerate(shape)
        )
        lazy = tensor.is_neg() or (operand.dtype in COMPLEX and tensor.is_conj()) or not tensor.data_ptr()
        return tensor.numel() == 0 or (all(same) and self._aligned(tensor) and not lazy)

    def _aligned(self, tensor: torch.Tensor) -> bool:
        return dlpack.aligned(tensor)

    def _laid_out(
        self, tensor: torch.Tensor, operand: Operand, sizes: Mapping[str, int], device: torch.device
    ) -> torch.Tensor:
        if tensor.device != device:  # a number; unlike a copy, this can be captured in a CUDA graph
            return torch.full((), tensor.item(), dtype=tensor.dtype, device=device)
        return tensor if self._fits(tensor, operand, sizes) else programs.empty(operand, sizes, device).copy_(tensor)

    def _targets(self, out: object, shapes: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
        if out is None:
            return []
        if len(_listed(out)) != len(shapes):
            raise InputError(f"out must hold {len(shapes)} tensors, not {len(_listed(out))}")
        outputs = zip(_listed(out), self.op.outputs, shapes, strict=True)
        return [dlpack.target(value, spec, shape, self.target) for value, spec, shape in outputs]

    def _without_elements(
        self, tensors: Mapping[str, torch.Tensor], sizes: Mapping[str, int], results: list[torch.Tensor]
    ) -> None:
        """Compute the results in torch. Kernels assume that no run-time extent is 0."""
        program = self.op.program
        if self.op.constants:
            raise InputError(
                f"{self.op} has bound constants, so it cannot take an empty input unless its outputs are empty"
            )
        with torch.device("cpu"):
            values = interpret(
                program, {name: t.cpu().resolve_conj() for name, t in tensors.items()}, sizes, bounded=False
            )
        for output, result, value in zip(program.outputs, results, values, strict=True):
            result.copy_(programs.as_output(output, sizes, value.value))


class ScheduledKernel(ProgramKernel):
    """The kernel of a program that came with the user's own schedule."""

    def _aligned(self, tensor: torch.Tensor) -> bool:
        """Tell whether the tensor starts on a cache line, as TVM's own code generation assumes."""
        return tensor.data_ptr() % CACHE_LINE == 0


def _listed(out: object) -> list[object]:
    return list(out) if isinstance(out, tuple | list) else [out]


def _scalar(value: object, dtype: torch.dtype) -> object:
    """Convert a number to a tensor, unless that would drop its fraction or its imaginary part."""
    if not isinstance(value, numbers.Number):
        return value
    wanted = numbers.Complex if dtype.is_complex else numbers.Real if dtype.is_floating_point else numbers.Integral
    if not isinstance(value, wanted) or (dtype == torch.bool and not isinstance(value, bool)):
        raise InputError(f"{value!r} is given where the example was {str(dtype).removeprefix('torch.')}")
    try:
        return torch.tensor(value, dtype=dtype, device="cpu")
    except (OverflowError, RuntimeError, ValueError):
        raise InputError(f"{value!r} does not fit {str(dtype).removeprefix('torch.')}") from None


def _maker(output: Operand, shape: tuple[int, ...], strides: tuple[int, ...], device: torch.device) -> Maker:
    one = torch.empty((), dtype=getattr(torch, output.dtype), device=device)
    if torch.empty_strided(shape, strides, device="meta").is_contiguous():
        return maker(one, shape)
    natural = natural_strides(shape, strides, [not stride for stride in strides])
    return for_results(functools.partial(one.new_empty_strided, shape, natural), one, shape)
