"""The kernels of a saved model's steps, for one kind of CPU. A step with no record gets its default schedule."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch.fx import Node

from tilewright.errors import NotTuned, TuningError
from tilewright.graph.fake_tensors import Extent, expression, hint
from tilewright.graph.layers import layer_of
from tilewright.graph.lowering.catalog import Catalog, Settings, preference, with_one_layout
from tilewright.graph.lowering.choices import InTorch, KernelCall
from tilewright.graph.lowering.operators import step_operator
from tilewright.records.record import hardware_key
from tilewright.runtime import cache
from tilewright.runtime.bundle import BundleEntry
from tilewright.runtime.kernel import Kernel, kernel_of_entry
from tilewright.search_space.hardware import Hardware
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.programs import Grouped
from tilewright.serving import selection
from tilewright.serving.building import entry_for


@dataclass(frozen=True)
class SavedKernel:
    """`libraries` names the one in the cache for each size."""

    call: KernelCall
    libraries: tuple[tuple[int, str], ...]
    flags: frozenset[str]
    default: bool


class Kernels:
    """For a model that `generates`, a linear layer's default serves a single row as well as many."""

    def __init__(self, db: Path, threads: int, hardware: Hardware, generates: bool = False) -> None:
        self._generates = generates
        self.hardware, self.key, self.threads, self._db = hardware, hardware_key(hardware.to_dict()), threads, db
        self.catalog = Catalog(Settings(db, None, threads, False), "cpu", self.key)
        self._tuned = functools.cache(self._load_tuned)
        self._defaults: dict[object, list[tuple[Kernel, BundleEntry]]] = {}

    def for_step(self, node: Node) -> SavedKernel | str:
        """The kernel, or the reason why there can be none."""
        options = self.catalog.options(node)
        options.sort(key=lambda option: preference(option[0], option[1], _size(option[1])))
        found = [(*loaded, sizes) for op, sizes in options if _runs_at(op, sizes) and (loaded := self._tuned(op))]
        if found:
            return _joined(found, default=False)
        step = step_operator(node)
        if isinstance(step, InTorch):
            return step.reason
        sizes = step.sizes
        try:
            # All graphs share a default where they can, or each might pack the weights in its own way.
            defaults = self._defaults.setdefault(step.key, [])
            default = next((each for each in defaults if _runs_at(each[0].op, sizes)), None)
            if default is None:
                rows = self._generates and layer_of(node) and len(sizes) == 1
                points = [(1,), (16,), (128,)] if rows else [step.traced_point]
                defaults.append(default := self._load_default(step.at(points)))
            return _joined([(*default, sizes)], default=True)
        except TuningError as error:
            return str(error)

    def _load_tuned(self, op: Operator) -> tuple[Kernel, BundleEntry] | None:
        try:
            return _opened(op, selection.select(op, self._db, self.threads, False, "cpu", self.hardware))
        except NotTuned:  # some of its sizes are missing
            return None

    def _load_default(self, op: Operator) -> tuple[Kernel, BundleEntry]:
        choices = {size: selection.default(op, size, self.hardware, self.threads, self._db) for size in op.sizes}
        return _opened(op, selection.Selection(choices, self.key, self.threads))


def _opened(op: Operator, chosen: selection.Selection) -> tuple[Kernel, BundleEntry]:
    entry = entry_for(chosen)
    return kernel_of_entry(op, cache.directory(), entry, "cpu"), entry


def _runs_at(op: Operator, sizes: Sequence[Extent]) -> bool:
    """A group's kernel may hold only for some sizes, as a pool's with `ceil_mode` does for even ones."""
    if not isinstance(op, Grouped):
        return True
    names = (name for name, _ in op.program.symbols)
    return op.program.allows({name: max(hint(size), 2) for name, size in zip(names, sizes, strict=True)})


def _size(sizes: Sequence[Extent]) -> int:
    return math.prod(map(hint, sizes))


def _joined(found: Sequence[tuple[Kernel, BundleEntry, Sequence[Extent]]], default: bool) -> SavedKernel:
    """The first, with the sizes that other tunings add to it, if they read the same packed constants."""
    first, _, sizes = found[0]
    kernel = with_one_layout(first, max(_size(sizes), 2))
    libraries: dict[int, str] = {}
    flags: set[str] = set()
    for other, entry, own in found if kernel is first and first.op.dynamic else found[:1]:
        same_sizes = list(map(expression, own)) == list(map(expression, sizes))
        if other is first or (other.op.dynamic and same_sizes and other.code.layouts == first.code.layouts):
            kept = other.knobs if kernel is first else kernel.knobs
            libraries = {binary.size: binary.library for binary in entry.binaries if binary.size in kept} | libraries
            flags.update(entry.flags)
    return SavedKernel(KernelCall(kernel, sizes), tuple(sorted(libraries.items())), frozenset(flags), default)
