"""The interpreter runs a program in torch, a whole tensor at a time. It shares nothing with the schedules."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from tilewright.errors import InputError
from tilewright.ops import codes
from tilewright.ops.reference import error_bounds as bounds
from tilewright.ops.reference.error_bounds import Bounded
from tilewright.search_space.ir.access import stride
from tilewright.search_space.ir.expressions import (
    BAD_INDEX,
    CODES,
    REALS,
    TENSORS,
    ZERO_DIVISOR,
    Expr,
    Size,
    can_divide_by_zero,
    fixed,
    nodes,
    terms_of,
    variables_of,
)
from tilewright.search_space.ir.program import COMPLEX, Program
from tilewright.search_space.ir.simplify import evaluate
from tilewright.search_space.ir.tensors import AFTER_CACHE, REDUCTIONS, axes

# The message for each value of a kernel's failure flag.
FAILURES = {BAD_INDEX: "an index is out of range", ZERO_DIVISOR: "an integer is divided by zero"}
# A reduction's terms are made this many at a time.
_TERMS_AT_ONCE = 1 << 22
# A caller should ask `compute_span` for about this many elements at once.
STAGE_ELEMENTS = 1 << 21
_ATOMS: dict[str, Callable[..., torch.Tensor]] = {
    "quotient": operator.floordiv,
    "remainder": operator.mod,
    "least": torch.minimum,
    "most": torch.maximum,
    "clamp": lambda x, low, high: torch.maximum(torch.minimum(x, high), low),
}


def interpret(
    program: Program, inputs: Mapping[str, torch.Tensor], sizes: Mapping[str, int], bounded: bool
) -> list[Bounded]:
    """Run a program, and return its outputs as real tensors.

    If `bounded`, floats are held in float64 and come with bounds on their errors.
    """
    known: dict[Expr, Bounded] = {}
    for operand in program.inputs:
        tensor = codes.plain(inputs[operand.name])
        tensor = torch.view_as_real(tensor) if operand.dtype in COMPLEX else tensor
        known[operand.tensor] = Bounded(tensor.double() if bounded and tensor.is_floating_point() else tensor)
    stages = [node for node in program.nodes if node.op in TENSORS[1:]]
    last_reader = {read: stage for stage in stages for read in nodes(stage.args) if read.op in TENSORS}
    for stage in stages:
        known[stage] = _Stage(stage, known, sizes, bounded).result()
        # Free the tensors that no later stage reads.
        for done in [read for read in known if last_reader.get(read) is stage and read not in program.results]:
            del known[done]
    return [known[result] for result in program.results]


def compute_span(stage: Expr, inputs: Mapping[str, torch.Tensor], axis: int, span: range) -> torch.Tensor:
    """Return a span of one axis of a tensor that reads only flat inputs. The result may be a view of one."""
    known = {node: Bounded(inputs[node.name]) for node in nodes(stage.body) if node.op == "input"}
    part = _Stage(stage, known, {}, bounded=False)
    part.ranges[f"i{axis}"], part.shape = span, (*part.shape[:axis], len(span), *part.shape[axis + 1 :])
    return part.result().value


class _Stage:
    """A stage computes one tensor of a program from the `known` tensors that it reads."""

    def __init__(self, tensor: Expr, known: Mapping[Expr, Bounded], sizes: Mapping[str, int], bounded: bool) -> None:
        self.tensor, self.known, self.sizes, self.bounded = tensor, known, sizes, bounded
        self.shape: tuple[int, ...] = evaluate(tensor.shape, sizes)
        self.over: tuple[int, ...] = evaluate(tensor.over, sizes) if tensor.op == "reduce" else ()
        if min((*self.shape, *self.over), default=0) < 0:
            raise InputError(f"the inputs are too small: a tensor would have the shape {(*self.shape, *self.over)}")
        self.ranges = {name: range(fixed(n)) for name, n in (axes("i", self.shape) | axes("r", self.over)).items()}
        self.inner = tuple(range(len(self.shape), len(self.ranges)))

    def result(self) -> Bounded:
        if self.tensor.op == "attention":
            return self._attention()
        result = self._reduced() if self.tensor.op == "reduce" else self._values(self.tensor.body)[0]
        return Bounded(
            result.value.expand(self.shape), None if result.error is None else result.error.expand(self.shape)
        )

    def _values(self, *roots: Expr) -> list[Bounded]:
        """Evaluate expressions. A result has an axis for each variable, of extent 1 if it does not depend on it."""
        done: dict[Expr, Bounded] = {}
        for node in nodes(roots):
            if node.op not in TENSORS:
                done[node] = self._value(node, done)

        def with_axes(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if tensor.ndim else tensor.view([1] * len(self.ranges))

        results = [done[root] for root in roots]
        return [Bounded(with_axes(value), None if error is None else with_axes(error)) for value, error in results]

    def _index(self, size: Size, done: Mapping[Expr, Bounded]) -> torch.Tensor:
        terms = (math.prod((done[atom].value for atom in atoms), start=f) for atoms, f in terms_of(size).items())
        return torch.as_tensor(sum(terms))

    def _value(self, node: Expr, done: Mapping[Expr, Bounded]) -> Bounded:
        """Evaluate one node, whose arguments are in `done`."""
        if (node.op, node.dtype) == ("cast", CODES):
            return bounds.floored(done[node.value], torch.float64 if self.bounded else torch.float32)
        op, args, dtype = node.op, node.args, getattr(torch, "float32" if node.dtype == CODES else node.dtype)
        if op == "var":
            span = self.ranges[node.name]
            shape = [len(span) if name == node.name else 1 for name in self.ranges]
            return Bounded(torch.arange(span.start, span.stop).view(shape))
        if op == "sym":
            return Bounded(torch.tensor(self.sizes[node.name], dtype=dtype))
        if op == "const" and node.dtype in REALS:
            return Bounded(torch.tensor(float(node.number), dtype=torch.float64 if self.bounded else dtype))
        if op == "const":
            return Bounded(torch.tensor(node.number, dtype=dtype))
        if op in _ATOMS:
            indices = [self._index(arg, done) for arg in args]
            if op in ("quotient", "remainder"):
                indices[1] = indices[1].clamp(min=1)
            return Bounded(_ATOMS[op](*indices))
        if op in ("index", "negative"):
            return Bounded(self._index(node.value, done) if op == "index" else self._index(node.value, done) < 0)
        if op == "checked":
            if ((done[node.value].value < 0) | (done[node.value].value >= self._index(node.bound, done))).any():
                raise InputError(FAILURES[BAD_INDEX])
            return done[node.value]
        if op == "load":
            return self._load(node, done)
        operands = [done[arg] for arg in args]
        if can_divide_by_zero(node) and not operands[1].value.all():
            raise InputError(FAILURES[ZERO_DIVISOR])
        if op == "select":
            return bounds.selected(*operands)
        if not self.bounded:
            return Bounded(
                operands[0].value.to(dtype) if op == "cast" else bounds.FUNCTIONS[op](*(x.value for x in operands))
            )
        return (
            bounds.converted(operands[0], node.dtype) if op == "cast" else bounds.computed(op, args[0].dtype, *operands)
        )

    def _load(self, node: Expr, done: Mapping[Expr, Bounded]) -> Bounded:
        """Read a tensor's elements: as a strided view if the indices rise evenly, and otherwise by a gather."""
        source, indices = self.known[node.tensor], node.indices
        if source.value.numel() == 0:
            return Bounded(source.value.new_zeros(()))
        steps = [self._steps(index, extent) for index, extent in zip(indices, source.value.shape, strict=True)]
        even_steps = [axis_steps for axis_steps in steps if axis_steps is not None]

        def take(tensor: torch.Tensor) -> torch.Tensor:
            """Read the tensor at the indices: as a strided view if they step evenly, and else by a clamped gather."""
            if None in steps or not steps:
                pairs = zip(indices, tensor.shape, strict=True)
                return tensor[tuple(self._index(index, done).clamp(0, extent - 1) for index, extent in pairs)]
            start, *strides = (
                sum(map(operator.mul, column, tensor.stride())) for column in zip(*even_steps, strict=True)
            )
            used = variables_of(indices)
            shape = [len(span) if name in used else 1 for name, span in self.ranges.items()]
            return tensor.as_strided(shape, strides, tensor.storage_offset() + start)

        value, error = take(source.value), None if source.error is None else take(source.error)
        # An element that was read at an uncertain index may have any value.
        for unsure in (done[n].slack for n in nodes(indices) if n.op == "checked" and done[n].error is not None):
            error = torch.where(unsure > 0, math.inf, Bounded(value, error).slack)
        return Bounded(value, error)

    def _steps(self, index: Size, extent: int) -> list[int] | None:
        """Return an index's first value, followed by its step along each variable.

        Return None unless the index rises evenly and stays within `extent`.
        """
        strides = [stride(index, name) for name in self.ranges]
        steps = [step for step in strides if isinstance(step, int) and step >= 0]
        if any(node.op != "var" for node in nodes(index)) or len(steps) < len(strides):
            return None
        first = evaluate(index, {name: span.start for name, span in self.ranges.items()})
        last = evaluate(index, {name: max(span.start, span.stop - 1) for name, span in self.ranges.items()})
        return [first, *steps] if first >= 0 and last < extent else None

    def _reduced(self) -> Bounded:
        """Compute a reduction. A sum of products goes to einsum, and any other is reduced a chunk at a time."""
        _, body, kind, _ = self.tensor.args
        terms, real = math.prod(self.over), self.tensor.dtype in REALS
        if terms == 0 and kind in ("max", "min") and body.dtype != "bool":
            raise InputError(f"the {kind} of no elements has no value")
        if (kind, body.op) == ("sum", "mul") and real and terms:
            return self._bounded_contraction(*self._values(*body.args))
        if (kind, body.op) == ("sum", "mul") and 0 < terms < 2**22 and body.dtype != "bool":
            a, b = self._values(*body.args)
            if all(x.error is None and x.value.numel() and x.value.double().abs().max() < 2**15 for x in (a, b)):
                # float64 holds such a sum exactly.
                return Bounded(self._contract(a.value.double(), b.value.double()).long().to(a.value.dtype))
        parts = self._partial_reductions(body, kind, terms)
        if kind in ("max", "min") or not (real and self.bounded):
            combine = functools.partial(bounds.computed, REDUCTIONS[kind], body.dtype if self.bounded else "int64")
            return functools.reduce(combine, (part for part, _ in parts))
        first, magnitudes = next(parts)
        value, error = first.value, first.slack
        for part, part_magnitudes in parts:
            value = bounds.FUNCTIONS[REDUCTIONS[kind]](value, part.value)
            magnitudes = magnitudes + part_magnitudes
            error = error + part.slack
        if kind == "prod":  # relative errors add up
            return bounds.rounded(value, (value.abs() * error).nan_to_num(math.inf, math.inf), body.dtype, terms)
        return bounds.summed(value, magnitudes, error, terms, body.dtype)

    def _partial_reductions(self, body: Expr, kind: str, terms: int) -> Iterator[tuple[Bounded, torch.Tensor]]:
        """Yield the reduction of each chunk of the terms.

        They come one by one, since each is as large as the result.
        """
        whole = self.ranges["r0"]
        step = max(_TERMS_AT_ONCE * len(whole) // max(terms * math.prod(self.shape), 1), 1)
        for start in range(0, max(len(whole), 1), step):
            self.ranges["r0"] = whole[start : start + step]
            yield self._reduce_terms(self._values(body)[0], kind)

    def _reduce_terms(self, term: Bounded, kind: str) -> tuple[Bounded, torch.Tensor]:
        """Return the reduction of some terms, and the sum of their absolute values if an error bound needs it."""
        extents = [-1] * len(self.shape) + [len(self.ranges[name]) for name in axes("r", self.over)]

        def flat(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.expand(extents).flatten(len(self.shape))

        values, error = flat(term.value), term.error
        if values.dtype == torch.bool:
            value = values.any(-1) if kind == "max" else values.all(-1)
        else:
            value = getattr(values, {"max": "amax", "min": "amin"}.get(kind, kind))(-1).to(values.dtype)
        if error is not None:
            errors = flat(error / term.value.abs() if kind == "prod" else error).nan_to_num(0, math.inf)
            error = errors.amax(-1) if kind in ("max", "min") and errors.shape[-1] else errors.sum(-1)
        needs_magnitudes = self.bounded and values.is_floating_point()
        return Bounded(value, error), values.abs().sum(-1) if needs_magnitudes else torch.zeros(())

    def _contract(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """Return the sum of x · y over the reduced axes."""
        all_axes = list(range(len(self.ranges)))
        repeats = math.prod(
            n for axis, n in zip(self.inner, self.over, strict=True) if x.shape[axis] == y.shape[axis] == 1
        )
        result = torch.einsum(x, all_axes, y, all_axes, all_axes[: len(self.shape)])
        return result * repeats if repeats > 1 else result

    def _bounded_contraction(self, a: Bounded, b: Bounded) -> Bounded:
        """Contract a with b, and bound the error that comes from their errors and from rounding the sum."""
        value = self._contract(a.value, b.value)
        if not self.bounded:
            return Bounded(value)
        magnitudes = [x.value.abs().nan_to_num_(0, 0) for x in (a, b)]
        propagated = [
            self._contract(x.error.expand_as(x.value), magnitude)
            for x, magnitude in zip((a, b), magnitudes[::-1], strict=True)
            if x.error is not None
        ]
        error = functools.reduce(operator.add, propagated).nan_to_num(math.inf, math.inf) if propagated else None
        return bounds.summed(value, self._contract(*magnitudes), error, math.prod(self.over), self.tensor.dtype)

    def _attention(self) -> Bounded:
        """Compute attention a head at a time, so that only one head's scores are held."""
        operands, (causal, factor, *narrow) = self.tensor.args[1:5], self.tensor.args[5:]
        q, k, v, bias = (None if operand is None else self.known[operand] for operand in operands)
        assert q is not None and k is not None and v is not None
        scale, group = float(factor.number), q.value.shape[1] // max(k.value.shape[1], 1)
        value, error = (q.value.new_zeros(self.shape) for _ in range(2))
        epsilon, keys = torch.finfo(torch.float32).eps, k.value.shape[2]
        for b, h in ((b, h) for b in range(self.shape[0]) for h in range(self.shape[1] if keys else 0)):
            qs, q_error = _head(q, b, h)
            ks, k_error = _head(k, b, h // group)
            vs, v_error = _head(v, b, h // group)
            head_bias, bias_error = (0, 0) if bias is None else _head(bias, b, h)
            scores = qs @ ks.T * scale + head_bias
            if causal:
                cached = keys - len(qs) if causal == AFTER_CACHE else 0
                scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu_(1 + cached), -math.inf)
            weights = scores.softmax(-1).masked_fill_((scores == -math.inf).all(-1, keepdim=True), 0)
            value[b, h] = weights @ vs
            if self.bounded:
                # A score's error is a relative error of its weight, and of their sum.
                score_error = abs(scale) * ((qs.abs() * (4 * epsilon) + q_error) @ ks.abs().T + qs.abs() @ k_error.T)
                score_error += bias_error + epsilon * (2 * scores.abs().nan_to_num_(0, 0) + 12 + math.sqrt(keys))
                weight_error = weights * score_error.clamp_(max=30).expm1_()
                error[b, h] = (
                    weight_error + weights * weight_error.sum(-1, keepdim=True)
                ) @ vs.abs() + weights @ v_error
                if narrow:  # each weight may be rounded
                    error[b, h] += weights @ vs.abs() * (torch.finfo(torch.bfloat16).eps / 2)
        return bounds.rounded(value, error, "float32", 2) if self.bounded else Bounded(value)


def _head(operand: Bounded, batch: int, head: int) -> Sequence[torch.Tensor]:
    """Return the values and the error bounds of one head."""
    return operand.value[batch, head], operand.slack.expand_as(operand.value)[batch, head]
