"""Layout propagation within a program: the order and the dtype in which an intermediate tensor is stored."""

from __future__ import annotations

from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.access import stride
from tilewright.search_space.ir.expressions import Expr, Size, SizeEstimate, nodes, rewrite, variables_of
from tilewright.search_space.ir.nests import in_memory_order
from tilewright.search_space.ir.program import Program
from tilewright.search_space.ir.ranges import narrowed
from tilewright.search_space.passes.fusion import is_product
from tilewright.search_space.passes.inlining import Placement


def scratch_placement(
    buffer: str, tensor: Expr, body: Expr, program: Program, left_side: bool, estimate: SizeEstimate
) -> Placement:
    """Choose the order of axes and the dtype in which an intermediate tensor is stored. `body` is its inlined element.

    A product wants its channels last, since a window's row is then one run of memory, and in the narrowest dtype that
    holds them. Under any other window, a tensor keeps the order of what it is computed from.
    """
    for reader in (node for node in program.nodes if node.op == "reduce"):
        over = {name: estimate(extent) for name, extent in tensors.axes("r", reader.over).items()}
        for load in (node for node in nodes(reader.body) if node.op == "load" and node.tensor == tensor):
            spans = [max((over.get(name, 0) for name in variables_of(index)), default=0) for index in load.indices]
            sliding = [_overlaps(index, span) for index, span in zip(load.indices, spans, strict=True)]
            if left_side or (any(sliding) and is_product(reader)):
                channels = [axis for axis, span in enumerate(spans) if span and not sliding[axis]]
                last = sorted(channels, key=spans.__getitem__)[-1:]
                return Placement.dense(buffer, tensor, *last, dtype=narrowed(body).dtype)
            if any(sliding):
                unclamped = rewrite(body, lambda node: node.value if node.op == "clamp" else node)
                order = in_memory_order(tensors.axes("i", tensor.shape), [unclamped], estimate)
                return Placement.dense(buffer, tensor, *(int(name[1:]) for name in order))
    return Placement.dense(buffer, tensor)


def _overlaps(index: Size, span: int) -> bool:
    """Return whether neighbouring results read some of the same elements along an index whose window has this span."""
    steps = [stride(index, name) for name in variables_of(index) if name[0] == "i"]
    return any(isinstance(step, int) and abs(step) < span for step in steps)
