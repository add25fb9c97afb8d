"""Gives the tensors that only kernels see their slots in a plan's arena, and reuses the slots that fall free."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch.fx import Node

from tilewright.graph.facts import tensor_of
from tilewright.graph.fake_tensors import expression, hint, is_size, is_view, root
from tilewright.graph.lowering.choices import KernelCall
from tilewright.graph.lowering.sizes import SizeTable, Term
from tilewright.graph.model_graph import results_of
from tilewright.search_space.cuda.device import VECTOR_BYTES

_FLAG_BYTES = 4


@dataclass(frozen=True)
class ArenaLayout:
    """Says where tensors and flags lie in the arena. Each value is an index among the plan's numbers.

    Attributes:
        starts: The offset in bytes of each result that only kernels read.
        flags: The offset of the failure flag of each step that can fail.
        size: The size of the arena.
    """

    starts: Mapping[Node, int]
    flags: Mapping[Node, int]
    size: int


@dataclass(eq=False)
class _Slot:
    """A slot is a range of the arena that several results use in turn."""

    traced_bytes: int = 0  # the size of the largest result, in the call that was traced
    sizes: list[Term] = field(default_factory=list)  # each result's size


def lay_out_arena(calls: Mapping[Node, KernelCall], table: SizeTable) -> ArenaLayout:
    """Assign the slots for the kernels' `calls`, which are in order. A slot is free after its last reader."""
    last_reader = {root(source): node for node in calls for source in node.all_input_nodes}
    slots: list[_Slot] = []
    free: list[_Slot] = []
    slot_of: dict[Node, _Slot] = {}
    for node in calls:
        for result in results_of(node):
            if not _only_kernels_read(result, calls):
                continue
            tensor = tensor_of(result)
            traced_bytes = math.prod(map(hint, tensor.shape)) * tensor.itemsize
            if free:
                # Take the closest fit. Among equals take the one that was freed last, which is still in the cache.
                slot = min(reversed(free), key=lambda option: abs(option.traced_bytes - traced_bytes))
                free.remove(slot)
            else:
                slot = _Slot()
                slots.append(slot)
            slot.sizes.append(table.apply("mul", 1, tensor.itemsize, *tensor.shape))
            slot.traced_bytes = max(slot.traced_bytes, traced_bytes)
            slot_of[result] = slot
        for owner in dict.fromkeys(map(root, node.all_input_nodes)):
            if owner in slot_of and last_reader[owner] is node:
                free.append(slot_of[owner])

    fallible = [node for node, call in calls.items() if call.kernel.op.can_fail]
    *starts, size = table.stack([*(slot.sizes for slot in slots), *([table.term(_FLAG_BYTES)] for _ in fallible)])
    slot_starts = dict(zip(slots, starts[: len(slots)], strict=True))
    flags = dict(zip(fallible, starts[len(slots) :], strict=True))
    return ArenaLayout({result: slot_starts[slot] for result, slot in slot_of.items()}, flags, size)


def has_aligned_offset(node: Node) -> bool:
    """Tell whether, in every call, the tensor starts on a whole vector of its storage, as a GPU's kernel needs."""
    tensor = tensor_of(node)
    return bool(expression(tensor.storage_offset()) * tensor.itemsize % VECTOR_BYTES == 0)


def _only_kernels_read(node: Node, calls: Mapping[Node, KernelCall]) -> bool:
    """Tell whether only kernels read the tensor's elements, directly or through views, and can do so in place."""

    def reads_in_place(user: Node) -> bool:
        if user in calls:
            return calls[user].kernel.target == "cpu" or has_aligned_offset(node)
        return is_size(user) or (is_view(user) and _only_kernels_read(user, calls))

    return all(map(reads_in_place, node.users))
