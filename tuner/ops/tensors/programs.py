"""This module has the tensor side of programs: inputs within their domain, the reference and the baseline."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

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

# Floats are drawn from each of these in turn, until the results are finite. One number is the standard deviation of a
# normal distribution, and two are the ends of a uniform one.
_FLOAT_DISTRIBUTIONS = ((1.0,), (0.1, 0.9), (0.05,), (1.1, 3.0))
# Inputs are accepted once this share of each output is finite.
_ENOUGH_FINITE = 0.99
_ODD_SIZES = (3, 19, 37, 5, 70)
# The values that each outlier case puts into its inputs. The huge one is alone, since a NaN beside it would hide it.
_OUTLIERS = ((1e8,), (math.nan, math.inf))


_IntegerKind = Literal["signed", "positive", "indices", "zeros"]


class Distribution(NamedTuple):
    """A distribution of random inputs: an entry of `_FLOAT_DISTRIBUTIONS`, and the kind of integers."""

    floats: tuple[float, ...]
    integers: _IntegerKind


class _Draw(NamedTuple):
    """Random inputs, the distribution that they came from, and their test case."""

    inputs: dict[str, torch.Tensor]
    distribution: Distribution
    case: Case


def empty(operand: Operand, sizes: Sizes, device: torch.device | str = "cpu") -> torch.Tensor:
    """Allocate a tensor with an operand's shape, strides and dtype at these sizes."""
    return torch.empty_strided(*operand.layout_at(sizes), dtype=getattr(torch, operand.dtype), device=device)


def sizes_of(program: Program, tensors: Mapping[str, torch.Tensor]) -> dict[str, int]:
    """Return the run-time sizes that the tensors' shapes give. This does not check that the shapes agree."""
    return {
        name: max(tensors[operand.name].shape[axis] - constant, 0) // factor
        for name, (operand, axis, factor, constant) in program.sources.items()
    }


def as_output(operand: Operand, sizes: Sizes, real: torch.Tensor) -> torch.Tensor:
    """Copy a result of the interpreter, which is always real, into the layout and dtype of an output."""
    result = empty(operand, sizes, real.device)
    if result.dtype == codes.STORAGE_DTYPE:
        return codes.encode(real, result)
    (torch.view_as_real(result) if operand.dtype in COMPLEX else result).copy_(real)
    return result


def _with_outliers(tensor: torch.Tensor, outliers: Sequence[float], generator: torch.Generator) -> torch.Tensor:
    """Return a copy with each outlier at a random position, if it is a tensor of floats."""
    if not tensor.is_floating_point() or tensor.numel() <= 1:
        return tensor
    copy = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor)
    for outlier in outliers:
        position = tuple(int(torch.randint(extent, (), generator=generator)) for extent in copy.shape)
        copy[position] = torch.tensor(outlier)
    return copy


def _finite_share(case: Case) -> float:
    """Return the share of elements with a finite value and tolerance, in the output where that share is lowest."""
    shares = [(expected.isfinite() & tolerance.isfinite()).double().mean() for expected, tolerance in case.results]
    return min(float(share.nan_to_num(1)) for share in shares)


class ProgramTensors(DenseSide):
    """The tensor side of any operator that is a program. The interpreter gives the reference."""

    op: ProgramOperator

    def cases(self, size: int, generator: torch.Generator) -> tuple[Constants, list[Case]]:
        program = self.op.program
        inputs, distribution, first = self._draw_within_domain(size, generator)
        constants = {operand.name: inputs[operand.name] for operand in program.inputs if operand.constant}
        cases = [first]
        for sizes in self._other_sizes(program.points[size]):
            try:
                cases.append(self._case(self._draw_inputs(sizes, distribution, generator) | constants, sizes))
            except InputError:  # an index that the program computes has no room at these sizes
                continue
        return constants, cases

    def outlier_cases(self, size: int, constants: Constants, case: Case) -> list[Case]:
        """Return the case with each kind of outlier put in, or nothing if the program casts floats to integers."""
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
        """Return inputs to time a kernel on."""
        return code_samples.within_range(self.op.program, self._draw_within_domain(size, generator).inputs)

    def showcase(self, size: int, generator: torch.Generator) -> tuple[Constants, Tensors, torch.Tensor]:
        inputs, _, case = self._draw_within_domain(size, generator)
        return {spec.name: inputs[spec.name] for spec in self.op.constants}, case.variables, case.expected

    def confirm(self, size: int) -> None:
        """Check the program against the function or the TIR that it was made from.

        The program is the reference of its kernels, so nothing else would catch a wrong lowering. The original rounds
        in its own way, so this catches only a wrong meaning.
        """
        if self.op.origin is None:
            return
        program, run, generator = self.op.program, self.op.origin.run, torch.Generator().manual_seed(0)
        inputs, distribution, _ = self._draw_within_domain(size, generator)
        tuned = program.points[size]
        self._compare_with_original(run, inputs, tuned)
        # torch traces as if no run-time size were 1, and does not say where that mattered.
        for sizes in filter(program.runs_at, ({**tuned, name: 1} for name in tuned)):
            with contextlib.suppress(IndexError, RuntimeError, ValueError):  # the original refuses these sizes
                self._compare_with_original(run, self._draw_inputs(sizes, distribution, generator), sizes)

    def _compare_with_original(self, run: Callable[..., Sequence[torch.Tensor]], inputs: Tensors, sizes: Sizes) -> None:
        """Raise `TuningError` if the original, `run`, gives other results than the program."""
        program, case = self.op.program, self._case(inputs, sizes)
        has_halves = any(node.dtype in HALVES for node in program.nodes)
        relative_slack, share_allowed_wrong = (2**-5, 0.02) if has_halves else (1e-5, 0)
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
            slack = relative_slack * (magnitudes + magnitudes.mean()) if result.is_floating_point() else 0
            wrong = gap(result, expected) > 8 * tolerance + slack
            if wrong.sum() > wrong.numel() * share_allowed_wrong:
                at = tuple(wrong.nonzero()[0].tolist())
                raise TuningError(
                    f"{claim}: {int(wrong.sum())} of {wrong.numel()} elements of {operand.name} differ, "
                    f"and at {at} it gives {expected[at].item():.9g}, not {result[at].item():.9g}"
                )

    def eager_calls(self, copies: Sequence[Constants], variables: Tensors) -> list[functools.partial[Any]]:
        """Call the user's own function if this process has it, and otherwise the baseline."""
        calls = super().eager_calls(copies, variables)
        function = self.op.origin.function if self.op.origin else None
        if not function:
            return calls
        return [functools.partial(function, *(call.keywords[spec.name] for spec in self.op.inputs)) for call in calls]

    def baseline(self) -> Callable[..., Any]:
        """Return the ATen graph, run in eager. A program that has no graph is run in torch a stage at a time."""
        program = self.op.program
        names = [operand.name for operand in program.inputs]
        if isinstance(self.op, Traced) and (run := replayed(self.op.graph, self.gpu or torch.device("cpu"))):
            return lambda **inputs: run(*map(inputs.__getitem__, names))

        def run_stages(*tensors: torch.Tensor) -> list[torch.Tensor]:
            inputs = dict(zip(names, tensors, strict=True))
            sizes = sizes_of(program, inputs)
            with torch.device(self.gpu or "cpu"):
                results = interpret(program, inputs, sizes, bounded=False)
            return [
                as_output(output, sizes, result.value) for output, result in zip(program.outputs, results, strict=True)
            ]

        traces: dict[tuple[torch.Size, ...], Callable[..., object]] = {}

        def traced(**inputs: torch.Tensor) -> object:
            """Trace the stages once for each shape, so that torch is timed and not the interpreter."""
            tensors = [inputs[name] for name in names]
            if (shapes := tuple(tensor.shape for tensor in tensors)) not in traces:
                module = torch_compat.trace_on_values(run_stages)(*tensors)
                module.graph.eliminate_dead_code()
                module.recompile()
                traces[shapes] = module.forward
            return traces[shapes](*tensors)

        return traced

    def _other_sizes(self, tuned: Sizes) -> Iterator[Sizes]:
        """Return more sizes to check, since kernels have code for ragged ends and for more blocks than when tuned."""
        odd = dict(zip(tuned, itertools.cycle(_ODD_SIZES), strict=False))
        larger = [{**odd, name: 2 * size + 5} for name, size in tuned.items()]
        if "height" in self.op.to_dict() and len(tuned) > 2:  # a batch of such images would take seconds to interpret
            odd = dict(zip(tuned, (3, 2, 5), strict=True))
            larger = [{name: size + 1 + position // 2 for position, (name, size) in enumerate(tuned.items())}]
        options = (dict.fromkeys(tuned, 1), odd, *larger) if tuned else ()
        return filter(self.op.program.runs_at, options)

    def _draw_within_domain(self, size: int, generator: torch.Generator) -> _Draw:
        """Try distributions until nearly all results are finite, or else return the draw that came closest."""
        program, failure = self.op.program, None
        sizes = program.points[size]
        has_indices = any(node.op == "checked" for node in program.nodes)
        kinds: list[_IntegerKind] = ["indices", "zeros"] if has_indices else ["signed", "positive"]
        for integers in kinds:
            attempts = []
            for floats in _FLOAT_DISTRIBUTIONS:
                distribution = Distribution(floats, integers)
                inputs = self._draw_inputs(sizes, distribution, generator)
                try:
                    draw = _Draw(inputs, distribution, self._case(inputs, sizes))
                except InputError as error:
                    failure = error
                    continue
                share = _finite_share(draw.case)
                if share >= _ENOUGH_FINITE:
                    return draw
                attempts.append((share, draw))
            if attempts:
                return max(attempts, key=lambda attempt: attempt[0])[1]
        raise TuningError(f"no random inputs suit {self.op}: {failure}")

    def _draw_inputs(
        self, sizes: Sizes, distribution: Distribution, generator: torch.Generator
    ) -> dict[str, torch.Tensor]:
        """Draw each input by its dtype. Floats are normal if the distribution has one parameter, and else uniform."""
        floats, integers = distribution
        program, tensors = self.op.program, {}
        bounds = [evaluate(node.bound, sizes) for node in program.nodes if node.op == "checked"]
        for operand in program.inputs:
            tensor = tensors[operand.name] = empty(operand, sizes)
            real = torch.view_as_real(tensor) if tensor.is_complex() else tensor
            if real.is_floating_point() and len(floats) == 1:
                real.normal_(0, floats[0], generator=generator)
            elif real.is_floating_point():
                real.uniform_(*floats, generator=generator)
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
        """Interpret the program on these inputs, and allow a kernel twice the interpreter's error bound."""
        program = self.op.program
        results = [(r.value, (2 * r.slack).expand_as(r.value)) for r in interpret(program, inputs, sizes, bounded=True)]
        variables = {operand.name: inputs[operand.name] for operand in program.inputs if not operand.constant}
        layouts = tuple(empty(output, sizes).to("meta") for output in program.outputs)
        return Case(variables, *results[0], more=tuple(results[1:]), like=layouts)
