"""Programs on torch tensors: inputs within their domain, the reference and the baseline."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from tilewright import torch_compat
from tilewright.errors import InputError, TuningError
from tilewright.ops import codes
from tilewright.ops.aten.graphs import replayed
from tilewright.ops.reference.error_bounds import gap
from tilewright.ops.reference.interpreter import interpret
from tilewright.ops.tensors import code_samples
from tilewright.ops.tensors.base import Case, Constants, DenseSide, Tensors
from tilewright.search_space.ir.expressions import HALVES, INTEGERS, REALS
from tilewright.search_space.ir.program import COMPLEX, Operand, Program
from tilewright.search_space.ir.simplify import evaluate
from tilewright.search_space.operators.programs import ProgramOperator, Traced

Sizes = Mapping[str, int]

# Floats are drawn from these in turn, until the results are finite: a normal's scale, or a uniform's ends.
_FLOATS = ((1.0,), (0.1, 0.9), (0.05,), (1.1, 3.0))
_ENOUGH_FINITE = 0.99
_ODD_SIZES = (3, 19, 37, 5, 70)
# The values that each outlier case puts into its inputs. The huge one is alone, since a NaN beside it would hide it.
_OUTLIERS = ((1e8,), (math.nan, math.inf))


def empty(operand: Operand, sizes: Sizes, device: torch.device | str = "cpu") -> torch.Tensor:
    return torch.empty_strided(*operand.layout_at(sizes), dtype=getattr(torch, operand.dtype), device=device)


def sizes_of(program: Program, tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """The run-time sizes that the tensors' shapes give. It does not check that they agree."""
    return {
        name: max(tensors[operand.name].shape[axis] - constant, 0) // factor
        for name, (operand, axis, factor, constant) in program.sources.items()
    }


def as_output(operand: Operand, sizes: Sizes, real: torch.Tensor) -> torch.Tensor:
    result = empty(operand, sizes, real.device)
    if result.dtype == codes.STORAGE_DTYPE:
        return codes.encode(real, result)
    (torch.view_as_real(result) if operand.dtype in COMPLEX else result).copy_(real)
    return result


def _with_outliers(tensor: torch.Tensor, outliers: Sequence[float], generator: torch.Generator) -> torch.Tensor:
    """Return a copy with each outlier at a random place, if it is a tensor of floats."""
    if not tensor.is_floating_point() or tensor.numel() <= 1:
        return tensor
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
    for outlier in outliers:
        copy[tuple(int(torch.randint(extent, (), generator=generator)) for extent in copy.shape)] = torch.tensor(
            outlier
        )
    return copy


class ProgramTensors(DenseSide):
    op: ProgramOperator

    def cases(self, size: int, generator: torch.Generator) -> tuple[Constants, list[Case]]:
        program = self.op.program
        inputs, fill, first = self._within_domain(size, generator)
        constants = {operand.name: inputs[operand.name] for operand in program.inputs if operand.constant}
        cases = [first]
        for sizes in self._other_sizes(program.points[size]):
            try:
                cases.append(self._case(self._drawn(sizes, fill, generator) | constants, sizes))
            except InputError:  # an index that the program computes has no room at these sizes
                continue
        return constants, cases

    def outlier_cases(self, size: int, constants: Constants, case: Case) -> list[Case]:
        program = self.op.program
        casts = (node for node in program.nodes if node.op == "cast" and node.dtype in INTEGERS)
        if any(node.value.dtype in REALS for node in casts):  # an outlier has no defined value as an integer
            return []
        cases, generator = [], torch.Generator().manual_seed(0)
        for outliers in _OUTLIERS:
            variables = {name: _with_outliers(tensor, outliers, generator) for name, tensor in case.variables.items()}
            with contextlib.suppress(InputError):  # an outlier became an index that is out of range
                cases.append(self._case({**constants, **variables}, program.points[size]))
        return cases

    def sample(self, size: int, generator: torch.Generator) -> dict[str, torch.Tensor]:
        """Inputs to time a kernel on."""
        return code_samples.within_range(self.op.program, self._within_domain(size, generator)[0])

    def showcase(self, size: int, generator: torch.Generator) -> tuple[Constants, Tensors, torch.Tensor]:
        inputs, _, case = self._within_domain(size, generator)
        return {spec.name: inputs[spec.name] for spec in self.op.constants}, case.variables, case.expected

    def confirm(self, size: int) -> None:
        """The program is the reference of its kernels, so it must agree with what it was made from. That
        rounds in its own way, so this only catches a wrong meaning."""
        if self.op.origin is None:
            return
        program, run, generator = self.op.program, self.op.origin.run, torch.Generator().manual_seed(0)
        inputs, fill, _ = self._within_domain(size, generator)
        tuned = program.points[size]
        self._agree(run, inputs, tuned)
        # torch traces as if no run-time size were 1, and does not say where that mattered.
        for sizes in filter(program.runs_at, ({**tuned, name: 1} for name in tuned)):
            with contextlib.suppress(IndexError, RuntimeError, ValueError):  # the original refuses these sizes
                self._agree(run, self._drawn(sizes, fill, generator), sizes)

    def _agree(self, run: Callable[..., Sequence[Any]], inputs: Tensors, sizes: Sizes) -> None:
        program, case = self.op.program, self._case(inputs, sizes)
        coarse = any(node.dtype in HALVES for node in program.nodes)
        with torch.no_grad():
            results = run(*(inputs[operand.name].clone() for operand in program.inputs))
        claim = f"{self.op} does not mean what it was made from" + (f" at the sizes {sizes}" if sizes else "")
        for operand, result, (expected, tolerance) in zip(program.outputs, results, case.results, strict=True):
            result = torch.view_as_real(result.resolve_conj()) if result.is_complex() else result
            if result.dtype != getattr(torch, COMPLEX.get(operand.dtype, operand.dtype)):
                raise TuningError(f"{claim}: {operand.name} is {operand.dtype}, not {result.dtype}")
            result = codes.plain(result)
            if result.shape != expected.shape:
                raise TuningError(
                    f"{claim}: {operand.name} has shape {tuple(expected.shape)}, not {tuple(result.shape)}"
                )
            magnitudes = expected.double().abs().nan_to_num(0, 0)
            slack = (2**-5 if coarse else 1e-5) * (magnitudes + magnitudes.mean()) * result.is_floating_point()
            wrong = gap(result, expected) > 8 * tolerance + slack
            if wrong.sum() > wrong.numel() * 0.02 * coarse:
                at = tuple(wrong.nonzero()[0].tolist())
                raise TuningError(
                    f"{claim}: {int(wrong.sum())} of {wrong.numel()} elements of {operand.name} differ, "
                    f"and at {at} it gives {expected[at].item():.9g}, not {result[at].item():.9g}"
                )

    def eager_calls(self, copies: Sequence[Constants], variables: Tensors) -> list[functools.partial[Any]]:
        """The user's own function, if it is at hand."""
        calls, own = super().eager_calls(copies, variables), self.op.origin and self.op.origin.function
        return [
            functools.partial(own, *(c.keywords[spec.name] for spec in self.op.inputs)) if own else c for c in calls
        ]

    def baseline(self) -> Callable[..., Any]:
        """The ATen graph in eager. A program that has none is run a stage at a time in torch."""
        program = self.op.program
        names = [operand.name for operand in program.inputs]
        if isinstance(self.op, Traced) and (run := replayed(self.op.graph, self.gpu or torch.device("cpu"))):
            return lambda **inputs: run(*map(inputs.__getitem__, names))

        def staged(*tensors: torch.Tensor) -> list[torch.Tensor]:
            inputs = dict(zip(names, tensors, strict=True))
            sizes = sizes_of(program, inputs)
            with torch.device(self.gpu or "cpu"):
                results = interpret(program, inputs, sizes, bounded=False)
            return [
                as_output(output, sizes, result.value) for output, result in zip(program.outputs, results, strict=True)
            ]

        traces: dict[Any, Callable[..., Any]] = {}

        def traced(**inputs: torch.Tensor) -> Any:
            """Traced once for each shape, so that torch is timed and not the interpreter."""
            tensors = [inputs[name] for name in names]
            if (shapes := tuple(tensor.shape for tensor in tensors)) not in traces:
                module = torch_compat.trace_on_values(staged)(*tensors)
                module.graph.eliminate_dead_code()
                module.recompile()
                traces[shapes] = module.forward
            return traces[shapes](*tensors)

        return traced

    def _other_sizes(self, tuned: Sizes) -> Iterator[Sizes]:
        """Kernels have code for ragged ends and for more blocks than their tuned size needs."""
        odd = dict(zip(tuned, itertools.cycle(_ODD_SIZES), strict=False))
        larger = [{**odd, name: 2 * size + 5} for name, size in tuned.items()]
        if "height" in self.op.to_dict() and len(tuned) > 2:  # a batch of such images would take seconds to interpret
            odd = dict(zip(tuned, (3, 2, 5), strict=True))
            larger = [{name: size + 1 + place // 2 for place, (name, size) in enumerate(tuned.items())}]
        options = (dict.fromkeys(tuned, 1), odd, *larger) if tuned else ()
        return filter(self.op.program.runs_at, options)

    def _within_domain(self, size: int, generator: torch.Generator) -> tuple[dict[str, torch.Tensor], Any, Case]:
        program, tried, failure = self.op.program, [], None
        sizes = program.points[size]
        indexed = any(node.op == "checked" for node in program.nodes)
        for integers in ["indices", "zeros"] if indexed else ["signed", "positive"]:
            for fill in ((floats, integers) for floats in _FLOATS):
                inputs = self._drawn(sizes, fill, generator)
                try:
                    case = self._case(inputs, sizes)
                except InputError as error:
                    failure = error
                    continue
                sure = [
                    (expected.isfinite() & tolerance.isfinite()).double().mean() for expected, tolerance in case.results
                ]
                tried.append((min(float(share.nan_to_num(1)) for share in sure), inputs, fill, case))
                if tried[-1][0] >= _ENOUGH_FINITE:
                    return tried[-1][1:]
            if tried:
                return max(tried, key=lambda attempt: attempt[0])[1:]
        raise TuningError(f"no random inputs suit {self.op}: {failure}")

    def _drawn(self, sizes: Sizes, fill: Any, generator: torch.Generator) -> dict[str, torch.Tensor]:
        floats, integers = fill
        program, tensors = self.op.program, {}
        bounds = [evaluate(node.bound, sizes) for node in program.nodes if node.op == "checked"]
        for operand in program.inputs:
            tensor = tensors[operand.name] = empty(operand, sizes)
            real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            if real.is_floating_point():
                real.normal_(0, *floats, generator=generator) if len(floats) == 1 else real.uniform_(
                    *floats, generator=generator
                )
            elif tensor.dtype == codes.STORAGE_DTYPE:
                code_samples.draw(tensor, generator)
            elif tensor.dtype == torch.bool:
                tensor.bernoulli_(0.7, generator=generator)
            else:
                ends = {
                    "signed": (-128, 256) if tensor.itemsize == 1 else (-100, 100),  # codes use all bits of a byte
                    "positive": (1, 100),
                    "indices": (0, min(bounds, default=1)),
                    "zeros": (0, 1),
                }
                limits, (low, high) = torch.iinfo(tensor.dtype), ends[integers]
                tensor.random_(max(low, limits.min), max(min(high, limits.max + 1), 1), generator=generator)
        return tensors

    def _case(self, inputs: Mapping[str, torch.Tensor], sizes: Sizes) -> Case:
        program = self.op.program
        results = [(r.value, (2 * r.slack).expand_as(r.value)) for r in interpret(program, inputs, sizes, bounded=True)]
        variables = {operand.name: inputs[operand.name] for operand in program.inputs if not operand.constant}
        layouts = tuple(empty(output, sizes).to("meta") for output in program.outputs)
        return Case(variables, *results[0], more=tuple(results[1:]), like=layouts)
