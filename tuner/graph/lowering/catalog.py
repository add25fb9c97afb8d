"""Which tuned kernel serves a step of a graph, or why none does."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.fx import Node

from tilewright.errors import Error, InputError, NotTuned, TuningError
from tilewright.graph.facts import value
from tilewright.graph.fake_tensors import NO_KERNEL, Extent, expression, target_of
from tilewright.graph.int8_layers import Int8Step
from tilewright.graph.layers import Layer
from tilewright.graph.low_bit_layers import QuantizedLayer
from tilewright.graph.lowering import mismatches
from tilewright.graph.lowering.assembly import KernelCall
from tilewright.graph.lowering.templates import Template
from tilewright.graph.passes.fuse import Group
from tilewright.graph.sparse_layers import SparseLayer
from tilewright.measure.pool import thread_count
from tilewright.ops import registry
from tilewright.records import text
from tilewright.records.store.connection import path_of
from tilewright.records.store.store import Store
from tilewright.runtime import bundle as bundles
from tilewright.runtime import targets
from tilewright.runtime.code import Code
from tilewright.runtime.kernel import Kernel, kernel_for
from tilewright.search_space.operators.base import Dynamic, Operator, flag
from tilewright.search_space.operators.sparse import SparseOperator, Spmm
from tilewright.serving import loading, selection

# What a step costs on top of its work when it leaves the tape for torch, and its measured call came with.
_CALL_SECONDS = 6e-6
# A layer that runs in torch reads its released weight back into memory, so torch must win by this factor.
_RELEASED_MARGIN = 1.25
# And so it must far below the size that was timed, since kernels gain on it as sizes shrink.
_DISTANT_MARGIN = 1.25


@dataclass(frozen=True)
class Settings:
    """The options of `tilewright.compile`."""

    db: Path | None
    bundle: Path | None
    threads: int | None
    release_weights: bool

    @classmethod
    def checked(cls, db: Any = None, bundle: Any = None, threads: Any = None, release_weights: Any = False) -> Settings:
        if db is not None and bundle is not None:
            raise InputError("give db= or bundle=, not both")
        if bundle is None:
            db = path_of("db", "tuning.db" if db is None else db).absolute()
        else:
            bundle = path_of("bundle", bundle).absolute()
        settings = cls(
            db, bundle, None if threads is None else thread_count(threads), flag("release_weights", release_weights)
        )
        settings.operators()  # so that a damaged file is named now, and not in a request
        return settings

    def operators(self, target: str = "cpu", hardware: str | None = None) -> list[Mapping[str, Any]]:
        if self.bundle:
            return [entry.operator for entry in bundles.read(self.bundle)]
        if not (self.db and self.db.exists()):
            return []
        with Store(self.db) as database:
            return list(database.operators(hardware or selection.host_key(target)))


class Candidates:
    """The tuned operators that can serve a step, each with its run-time sizes there. torch must win by `margin`."""

    def __init__(
        self, options: Sequence[tuple[Operator, list[Extent]]], load: Callable[[Operator], Kernel | str], margin: float
    ) -> None:
        self.options, self._load, self._margin = options, load, margin

    def at(self, sizes: Sequence[int]) -> KernelCall | str:
        """The kernel for a call in which the options have these sizes, or the reason why torch runs it."""
        reason, pairs = "", list(zip(self.options, sizes, strict=True))
        if len(pairs) > 1:
            pairs.sort(key=lambda pair: preference(pair[0][0], pair[0][1], pair[1]))
        for (op, extents), size in pairs:
            if not isinstance(kernel := self._load(op), str):
                return _slower(kernel, size, self._margin) or KernelCall(with_one_layout(kernel, size), extents)
            reason = kernel
        return reason


def with_one_layout(kernel: Kernel, size: int) -> Kernel:
    """A step packs its constants once, so a kernel whose sizes have layouts of their own keeps only this size's."""
    return kernel if kernel.op.shares_layout else _narrowed(kernel, kernel.code.variant(size).size)


@functools.lru_cache(maxsize=256)
def _narrowed(kernel: Kernel, size: int) -> Kernel:
    return kernel_for(Code(kernel.op, kernel.code.launcher, [kernel.code.variant(size)]), kernel.threads)


def preference(op: Operator, extents: Sequence[Extent], size: int) -> tuple[float, ...]:
    """The lowest serves a call. A kernel for fixed sizes, or for fewer free ones, was tuned for just this case."""
    return op.dynamic * len(extents), _distance(op, size), -len(op.sizes)


class Catalog:
    """What the database or the bundle held when it was made, for this machine or for that with the key `hardware`."""

    def __init__(self, settings: Settings, target: str = "cpu", hardware: str | None = None) -> None:
        self._settings, self._target, self._operators = settings, target, settings.operators(target, hardware)
        self._load = functools.cache(self._loaded)
        self._templates = [(fields, Template.parse(fields)) for fields in self._operators if "layouts" in fields]
        self._layers = functools.cache(self._layer_operators)

    def call_for(self, node: Node) -> Candidates | str:
        """What can serve the node, or the reason why torch runs it."""
        if not isinstance(node.target, Layer | Group):
            return NO_KERNEL
        if not (options := self.options(node)):
            return self._mismatch(node) or self._why_none()
        # A low-bit layer has no float weight for torch to be faster on.
        released = self._settings.release_weights and isinstance(node.target, Layer) and self._target == "cpu"
        margin = math.inf if isinstance(node.target, QuantizedLayer | Int8Step) else _RELEASED_MARGIN if released else 1
        return Candidates(options, self._load, margin)

    def options(self, node: Node) -> list[tuple[Operator, list[Extent]]]:
        """The tuned operators that fit the node, each with its run-time sizes there."""
        if not isinstance(layer := node.target, Layer):
            return self._group_operators(node, layer) if isinstance(layer, Group) else []
        sizes = layer.sizes(value(node.all_input_nodes[0]))
        if isinstance(layer, SparseLayer):
            return [(op, sizes) for op in self._sparse_operators(layer.op)]
        found = []
        for op in self._layers(layer.op, layer.size_fields):
            pairs = [(getattr(op, name), size) for name, size in zip(layer.size_fields, sizes, strict=True)]
            if all(isinstance(own, Dynamic) or own == expression(size) for own, size in pairs):
                found.append((op, [size for own, size in pairs if isinstance(own, Dynamic)] or [op.size]))
        return found

    def sparse_kernel(self, op: SparseOperator) -> Kernel | str:
        if not (known := self._sparse_operators(op)):
            return self._sparse_mismatch(op) or self._why_none()
        kernel = self._loaded(min(known, key=lambda near: preference(near, (), op.sizes[0])))
        return kernel if isinstance(kernel, str) else _slower(kernel, op.sizes[0]) or kernel

    def _sparse_operators(self, op: SparseOperator) -> list[SparseOperator]:
        """Those that were tuned on a similar matrix, and at any sizes if it leaves its own to run time."""
        options = [op]
        if isinstance(op, Spmm) and op.dynamic:
            lists = {tuple(f["n"]) for f in self._operators if f["family"] == op.family and type(f.get("n")) is list}
            options = [dataclasses.replace(op, n=Dynamic(*sizes)) for sizes in sorted(lists)]
        nearest = (each.nearest(lambda: self._operators) for each in options)
        return [near for near in nearest if near.to_dict() in self._operators]

    def _sparse_mismatch(self, op: SparseOperator) -> str | None:
        return mismatches.of_operator(op.to_dict(), self._operators, ["n"] * (isinstance(op, Spmm) and op.dynamic))

    def _layer_operators(self, op: Operator, size_fields: Sequence[str]) -> list[Operator]:
        free = dict.fromkeys(size_fields)
        wanted = op.to_dict() | free
        return [registry.operator_from(fields) for fields in self._operators if {**fields, **free} == wanted]

    def _group_operators(self, node: Node, group: Group) -> list[tuple[Operator, list[Extent]]]:
        """A record gives only the shapes. The program is always traced from the model's own graph."""
        found: list[tuple[Operator, list[Extent]]] = []
        for fields, template in self._templates:
            if template and fields["digest"] == group.digest and (sizes := template.sizes_at(node)) is not None:
                try:
                    points = list(zip(*(fields[name] for name in template.names), strict=True))
                    found.append((template.operator(group, points), sizes))
                except (KeyError, TypeError, ValueError):  # a record that was altered
                    continue
        return found

    def _mismatch(self, node: Node) -> str | None:
        target: Any = node.target
        if isinstance(target, SparseLayer):
            return self._sparse_mismatch(target.op)
        if isinstance(target, Layer):
            # One that was tuned alone may be for fixed sizes.
            if tuned := self._layers(target.op, target.size_fields):
                sizes = dict(zip(target.size_fields, target.sizes(value(node.all_input_nodes[0])), strict=True))
                return mismatches.of_sizes(tuned, sizes)
            found = mismatches.of_operator(target.op.to_dict(), self._operators, target.size_fields)
        else:
            found = mismatches.of_group(node, [f for f, _ in self._templates if f["digest"] == target.digest])
        return mismatches.of_dtype(node, self._operators) or found

    def _why_none(self) -> str:
        source = self._settings.bundle or self._settings.db
        if not self._operators:
            return f"{source} has nothing tuned for this machine"
        return f"{source} has no kernel for it"

    def _loaded(self, op: Operator) -> Kernel | str:
        settings = self._settings
        try:
            return loading.load(op, settings.db, bundle=settings.bundle, threads=settings.threads, target=self._target)
        except (NotTuned, TuningError) as error:
            return str(error).removesuffix("; tune it, or pass fallback=True")


def chooser(settings: Settings) -> Callable[[Node], Candidates | str]:
    """For one graph, whose steps may be on the CPU or on a GPU."""

    @functools.cache
    def catalog(target: str) -> Catalog | str:
        try:
            targets.here(target)
        except Error as error:
            return str(error)
        return Catalog(settings, target)

    return lambda node: found if isinstance(found := catalog(target_of(node)), str) else found.call_for(node)


def _slower(kernel: Kernel, size: int, margin: float = 1) -> str | None:
    variant = kernel.code.variant(size)
    timing = variant.timing
    if 2 * size < variant.size:
        margin = max(margin, _DISTANT_MARGIN)
    if timing and timing[0] > margin * timing[1] + _CALL_SECONDS * (kernel.target == "cpu"):
        return f"{mismatches.TORCH_WAS_FASTER}: {text.duration(timing[1])} against {text.duration(timing[0])}"
    return None


def _distance(op: Operator, size: int) -> float:
    return min(abs(math.log(max(tuned, 1) / max(size, 1))) for tuned in op.sizes)
