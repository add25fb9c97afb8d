"""Runs a program in torch, a whole tensor at a time. It shares nothing with the schedules."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch

from tilewright.errors import InputError
from tilewright.ops import codes
from tilewright.ops.reference import error_bounds as bounds
from tilewright.ops.reference.error_bounds import Bounded
from tilewright.search_space.ir.access import stride
from tilewright.search_space.ir.expressions import (
    CODES,
    REALS,
    TENSORS,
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

FAILURES = {1: "an index is out of range", 2: "an integer is divided by zero"}
# A reduction's terms are made this many at a time.
_TERMS_AT_ONCE = 1 << 22
STAGE_ELEMENTS = 1 << 21  # how many a caller should ask `computed` for at once
_ATOMS: dict[str, Any] = {
    "quotient": operator.floordiv,
    "remainder": operator.mod,
    "least": torch.minimum,
    "most": torch.maximum,
    "clamp": lambda x, low, high: torch.maximum(torch.minimum(x, high), low),
}


def interpret(
    program: Program, inputs: Mapping[str, torch.Tensor], sizes: Mapping[str, int], bounded: bool
) -> list[Bounded]:
    """The outputs as real tensors. If `bounded`, floats are float64 and come with their errors' bounds."""
    known: dict[Expr, Bounded] = {}
    for operand in program.inputs:
        tensor = codes.plain(inputs[operand.name])
        tensor = torch.view_as_real(tensor) if operand.dtype in COMPLEX else tensor
        known[operand.tensor] = Bounded(tensor.double() if bounded and tensor.is_floating_point() else tensor)
    stages = [node for node in program.nodes if node.op in TENSORS[1:]]
    last_reader = {read: stage for stage in stages for read in nodes(stage.args) if read.op in TENSORS}
    for stage in stages:
        known[stage] = _Stage(stage, known, sizes, bounded).result()
        for done in [read for read in known if last_reader.get(read) is stage and read not in program.results]:
            del known[done]
    return [known[result] for result in program.results]


def computed(stage: Expr, inputs: Mapping[str, torch.Tensor], axis: int, span: range) -> torch.Tensor:
    """Return a span of one axis of a tensor that reads only flat inputs. The result may be a view of one."""
    known = {node: Bounded(inputs[node.name]) for node in nodes(stage.body) if node.op == "input"}
    part = _Stage(stage, known, {}, bounded=False)
    part.ranges[f"i{axis}"], part.shape = span, (*part.shape[:axis], len(span), *part.shape[axis + 1 :])
    return part.result().value


class _Stage:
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
        """Each has an axis for every variable, of extent 1 where it does not depend on it."""
        done: dict[Expr, Bounded] = {}
        for node in nodes(roots):
            if node.op not in TENSORS:
                done[node] = self._value(node, done)

        def ranked(tensor: Any) -> Any:
            return tensor if tensor is None or tensor.ndim else tensor.view([1] * len(self.ranges))

        return [Bounded(ranked(done[root].value), ranked(done[root].error)) for root in roots]

    def _index(self, size: Size, done: Mapping[Expr, Bounded]) -> torch.Tensor:
        terms = (math.prod((done[atom].value for atom in atoms), start=f) for atoms, f in terms_of(size).items())
        return torch.as_tensor(sum(terms))

    def _value(self, node: Expr, done: Mapping[Expr, Bounded]) -> Bounded:
        if (node.op, node.dtype) == ("cast", CODES):
            return bounds.floored(done[node.value], torch.float64 if self.bounded else torch.float32)
        op, args, dtype = node.op, node.args, getattr(torch, "float32" if node.dtype == CODES else node.dtype)
        if op == "var":
            own = self.ranges[node.name]
            return Bounded(
                torch.arange(own.start, own.stop).view([len(own) if n == node.name else 1 for n in self.ranges])
            )
        if op in ("sym", "const"):
            number = (
                self.sizes[node.name] if op == "sym" else float(node.number) if node.dtype in REALS else node.number
            )
            return Bounded(torch.tensor(number, dtype=torch.float64 if self.bounded and node.dtype in REALS else dtype))
        if op in _ATOMS:
            indices = [self._index(arg, done) for arg in args]
            return Bounded(
                _ATOMS[op](indices[0], indices[1].clamp(min=1))
                if op in ("quotient", "remainder")
                else _ATOMS[op](*indices)
            )
        if op in ("index", "negative"):
            return Bounded(self._index(node.value, done) if op == "index" else self._index(node.value, done) < 0)
        if op == "checked":
            if ((done[node.value].value < 0) | (done[node.value].value >= self._index(node.bound, done))).any():
                raise InputError(FAILURES[1])
            return done[node.value]
        if op == "load":
            return self._load(node, done)
        operands = [done[arg] for arg in args]
        if can_divide_by_zero(node) and not operands[1].value.all():
            raise InputError(FAILURES[2])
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
        source, indices = self.known[node.tensor], node.indices
        if source.value.numel() == 0:
            return Bounded(source.value.new_zeros(()))
        steps = [self._steps(index, extent) for index, extent in zip(indices, source.value.shape, strict=True)]

        def take(tensor: torch.Tensor) -> torch.Tensor:
            if None in steps or not steps:
                return tensor[
                    tuple(self._index(i, done).clamp(0, n - 1) for i, n in zip(indices, tensor.shape, strict=True))
                ]
            table: Any = steps
            start, *strides = (sum(map(operator.mul, own, tensor.stride())) for own in zip(*table, strict=True))
            used = variables_of(indices)
            shape = [len(each) if name in used else 1 for name, each in self.ranges.items()]
            return tensor.as_strided(shape, strides, tensor.storage_offset() + start)

        value, error = take(source.value), None if source.error is None else take(source.error)
        for unsure in (done[n].slack for n in nodes(indices) if n.op == "checked" and done[n].error is not None):
            error = torch.where(unsure > 0, math.inf, Bounded(value, error).slack)
        return Bounded(value, error)

    def _steps(self, index: Size, extent: int) -> list[int] | None:
        """Its first value and its step along each variable, if it rises evenly and stays within `extent`."""
        steps: list[Any] = [stride(index, name) for name in self.ranges]
        if any(node.op != "var" for node in nodes(index)) or not all(isinstance(n, int) and n >= 0 for n in steps):
            return None
        first, last = (
            evaluate(index, {n: max(r.start, r.stop - 1) if end else r.start for n, r in self.ranges.items()})
            for end in (0, 1)
        )
        return [first, *steps] if first >= 0 and last < extent else None

    def _reduced(self) -> Bounded:
        _, body, kind, _ = self.tensor.args
        terms, real = math.prod(self.over), self.tensor.dtype in REALS
        if terms == 0 and kind in ("max", "min") and body.dtype != "bool":
            raise InputError(f"the {kind} of no elements has no value")
        if (kind, body.op) == ("sum", "mul") and real and terms:
            return self._contracted(*self._values(*body.args))
        if (kind, body.op) == ("sum", "mul") and 0 < terms < 2**22 and body.dtype != "bool":
            a, b = self._values(*body.args)
            if all(x.error is None and x.value.numel() and x.value.double().abs().max() < 2**15 for x in (a, b)):
                # float64 holds such a sum exactly.
                return Bounded(self._contract(a.value.double(), b.value.double()).long().to(a.value.dtype))
        parts = self._parts(body, kind, terms)
        if kind in ("max", "min") or not (real and self.bounded):
            combine = functools.partial(bounds.computed, REDUCTIONS[kind], body.dtype if self.bounded else "int64")
            return functools.reduce(combine, (part for part, _ in parts))
        first, sizes = next(parts)
        value, error = first.value, first.slack
        for part, more in parts:
            value = bounds.FUNCTIONS[REDUCTIONS[kind]](value, part.value)
            sizes = sizes + more
            error = error + part.slack
        if kind == "prod":  # relative errors add up
            return bounds.rounded(value, (value.abs() * error).nan_to_num(math.inf, math.inf), body.dtype, terms)
        return bounds.summed(value, sizes, error, terms, body.dtype)

    def _parts(self, body: Expr, kind: str, terms: int) -> Iterator[tuple[Bounded, Any]]:
        """One at a time, since each is as large as the result."""
        whole = self.ranges["r0"]
        step = max(_TERMS_AT_ONCE * len(whole) // max(terms * math.prod(self.shape), 1), 1)
        for start in range(0, max(len(whole), 1), step):
            self.ranges["r0"] = whole[start : start + step]
            yield self._folded(self._values(body)[0], kind)

    def _folded(self, term: Bounded, kind: str) -> tuple[Bounded, Any]:
        """The reduction of some terms, and the sum of their sizes."""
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
        return Bounded(value, error), values.abs().sum(-1) if self.bounded and values.is_floating_point() else 0

    def _contract(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        every = list(range(len(self.ranges)))
        repeats = math.prod(
            n for axis, n in zip(self.inner, self.over, strict=True) if x.shape[axis] == y.shape[axis] == 1
        )
        result = torch.einsum(x, every, y, every, every[: len(self.shape)])
        return result * repeats if repeats > 1 else result

    def _contracted(self, a: Bounded, b: Bounded) -> Bounded:
        value = self._contract(a.value, b.value)
        if not self.bounded:
            return Bounded(value)
        sizes = [x.value.abs().nan_to_num_(0, 0) for x in (a, b)]
        carried = [
            self._contract(x.error.expand_as(x.value), size)
            for x, size in zip((a, b), sizes[::-1], strict=True)
            if x.error is not None
        ]
        error = functools.reduce(operator.add, carried).nan_to_num(math.inf, math.inf) if carried else None
        return bounds.summed(value, self._contract(*sizes), error, math.prod(self.over), self.tensor.dtype)

    def _attention(self) -> Bounded:
        """A head at a time, so that only one head's scores are held."""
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
            added, added_error = (0, 0) if bias is None else _head(bias, b, h)
            scores = qs @ ks.T * scale + added
            if causal:
                cached = keys - len(qs) if causal == AFTER_CACHE else 0
                scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu_(1 + cached), -math.inf)
            weights = scores.softmax(-1).masked_fill_((scores == -math.inf).all(-1, keepdim=True), 0)
            value[b, h] = weights @ vs
            if self.bounded:
                # A score's error is a relative error of its weight, and of their sum.
                moved = abs(scale) * ((qs.abs() * (4 * epsilon) + q_error) @ ks.abs().T + qs.abs() @ k_error.T)
                moved += added_error + epsilon * (2 * scores.abs().nan_to_num_(0, 0) + 12 + math.sqrt(keys))
                shifts = weights * moved.clamp_(max=30).expm1_()
                error[b, h] = (shifts + weights * shifts.sum(-1, keepdim=True)) @ vs.abs() + weights @ v_error
                if narrow:  # each weight may be rounded
                    error[b, h] += weights @ vs.abs() * (torch.finfo(torch.bfloat16).eps / 2)
        return bounds.rounded(value, error, "float32", 2) if self.bounded else Bounded(value)


def _head(operand: Bounded, batch: int, head: int) -> Sequence[torch.Tensor]:
    return operand.value[batch, head], operand.slack.expand_as(operand.value)[batch, head]
