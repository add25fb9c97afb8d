"""Finds the operator that a step of a graph is tuned as."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Sequence
from dataclasses import dataclass

from torch.fx import Node

from tilewright.errors import InputError
from tilewright.graph.facts import tensor_of
from tilewright.graph.fake_tensors import Extent, hint, target_of
from tilewright.graph.groups import Group
from tilewright.graph.layers import Layer
from tilewright.graph.lowering import signatures
from tilewright.graph.lowering.choices import NO_KERNEL, InTorch
from tilewright.graph.lowering.signatures import SizePoint
from tilewright.graph.sparse.steps import sparse_operator_of, with_sizes
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.group_signature import GroupSignature
from tilewright.search_space.operators.programs import Grouped

# The kernels of these operators compare every element with every other.
_QUADRATIC_OPERATORS = ("sort", "topk", "scatter", "index_")
_MOST_QUADRATIC_FLOPS = 10**9
_MOST_QUADRATIC_FLOPS_PER_BYTE = 100


@dataclass(frozen=True)
class StepOperator:
    """The operator of a step, with its run-time sizes still open.

    Attributes:
        key: A value that is equal for all steps that one kernel can serve.
        sizes: The operator's run-time sizes at this step.
        at: Makes the operator that is tuned at the given values of those sizes.
    """

    key: Hashable
    sizes: Sequence[Extent]
    at: Callable[[Sequence[SizePoint]], Operator]

    @property
    def traced_point(self) -> SizePoint:
        """Return the sizes of the call that was traced."""
        return _traced_point(self.sizes)


def step_operator(node: Node, checked: Container[Hashable] = ()) -> StepOperator | InTorch:
    """Return the most general operator that can serve the step, or the reason why there is none.

    Args:
        checked: The keys of operators that are known to have kernels. Their groups are not traced again.
    """
    target = node.target
    if isinstance(target, Layer):
        sizes = target.sizes(tensor_of(node.all_input_nodes[0]))
        return StepOperator((target.op, target.size_fields), sizes, target.tuned_at)
    if op := sparse_operator_of(node):
        key = with_sizes(op, 1), ("n",)  # A product is the same operator as its layer would be.
        return StepOperator(key, op.sizes, lambda points: with_sizes(op, *sorted({size for (size,) in points})))
    if not isinstance(target, Group):
        return NO_KERNEL
    refusal = NO_KERNEL
    tried: list[GroupSignature] = []
    # Tracing may show that the group fixes the length or the batch, so less general signatures follow.
    for any_batch, any_length in ((True, True), (True, False), (False, False)):
        signature = signatures.signature_of(node, any_batch, any_length)
        if signature in tried:
            continue
        tried.append(signature)
        group_sizes = signatures.sizes_at(signature, node)
        if group_sizes is None:
            continue
        if (target, signature) in checked:
            return _group_step(target, signature, group_sizes)
        try:
            _check(signatures.group_operator(target, signature, (_traced_point(group_sizes),)), target_of(node))
        except InputError as error:
            refusal = InTorch(str(error))
        else:
            return _group_step(target, signature, group_sizes)
    return refusal


def _group_step(group: Group, signature: GroupSignature, sizes: Sequence[Extent]) -> StepOperator:
    def at(points: Sequence[SizePoint]) -> Grouped:
        return signatures.group_operator(group, signature, tuple(points))

    return StepOperator((group, signature), sizes, at)


def _traced_point(sizes: Sequence[Extent]) -> SizePoint:
    """Return the sizes' traced values, but at least 2, since torch would fix a size of 1."""
    return tuple(max(hint(size), 2) for size in sizes)


def _check(op: Grouped, target: str) -> None:
    """Raise an InputError if the group is better left to torch."""
    (size,) = op.sizes
    if any(name in op.text for name in _QUADRATIC_OPERATORS):
        limit = max(_MOST_QUADRATIC_FLOPS, _MOST_QUADRATIC_FLOPS_PER_BYTE * op.bytes(size))
        if op.flops(size) > limit:
            raise InputError("at this size its kernel, whose work is quadratic, would be far slower than torch")
    if op.can_fail and target != "cpu":
        raise InputError("it divides integers, which torch checks")
