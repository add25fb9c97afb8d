"""Which tuned kernel serves a step of a graph, or why none does."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch.fx import Node

from tilewright.errors import Error, InputError, NotTuned, TuningError
from tilewright.frontend.execution import mismatches
from tilewright.frontend.execution.assembly import KernelCall
from tilewright.frontend.execution.templates import Template
from tilewright.frontend.passes.fake_tensors import NO_KERNEL, Extent, expression, hint, static, target_of, value
from tilewright.frontend.passes.fuse import Group
from tilewright.frontend.passes.layers import Layer, QuantizedLayer
from tilewright.measure.pool import thread_count
from tilewright.ops import registry
from tilewright.records import text
from tilewright.records.connection import path_of
from tilewright.records.store import Store
from tilewright.runtime import bundle as bundles
from tilewright.runtime import targets
from tilewright.runtime.kernel import Kernel
from tilewright.search_space.operators.base import Dynamic, Operator, flag
from tilewright.search_space.operators.sparse import SparseOperator, Spmm
from tilewright.serving import loading, selection

# What a step costs on top of its work when it leaves the tape for torch, and its measured call came with.
_CALL_SECONDS = 6e-6
# A layer that runs in torch reads its released weight back into memory, so torch must win by this factor.
_RELEASED_MARGIN = 1.25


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

    def operators(self, target: str = "cpu") -> list[Mapping[str, Any]]:
        if self.bundle:
            return [entry.operator for entry in bundles.read(self.bundle)]
        if not (self.db and self.db.exists()):
            return []
        with Store(self.db) as database:
            return list(database.operators(selection.host_key(target)))


class Catalog:
    """What the database or the bundle held when it was made."""

    def __init__(self, settings: Settings, target: str = "cpu") -> None:
        self._settings, self._target, self._operators = settings, target, settings.operators(target)
        self._load = functools.cache(self._loaded)
        self._templates = [(fields, Template.parse(fields)) for fields in self._operators if "layouts" in fields]
        self._layers = functools.cache(self._layer_operators)

    def call_for(self, node: Node) -> KernelCall | str:
        """The kernel, or the reason why torch runs the node."""
        if isinstance(node.target, Layer):
            size = node.target.size(value(node.all_input_nodes[0]))
            found = self._layers(node.target.op, node.target.size_field)
            options = [(op, [size]) for op in found if op.dynamic or op.size == expression(size)]
        elif isinstance(node.target, Group):
            options = self._group_operators(node, node.target)
        else:
            return NO_KERNEL
        reason = "" if options else self._mismatch(node) or self._why_none()
        # A kernel for fixed sizes, or for fewer free ones, was tuned for just this case.
        for op, sizes in sorted(options, key=lambda o: (o[0].dynamic * len(o[1]), _distance(*o), -len(o[0].sizes))):
            if isinstance(kernel := self._load(op), str):
                reason = kernel
                continue
            # A low-bit layer has no float weight for torch to be faster on.
            released = self._settings.release_weights and isinstance(node.target, Layer) and self._target == "cpu"
            margin = math.inf if isinstance(node.target, QuantizedLayer) else _RELEASED_MARGIN if released else 1
            slower = _slower(kernel, math.prod(map(hint, sizes)), margin)
            return slower or KernelCall(kernel, sizes)
        return reason

    def sparse_kernel(self, op: SparseOperator) -> Kernel | str:
        """One that was tuned on a similar matrix, and at any sizes if it leaves its own to run time."""
        options = [op]
        if isinstance(op, Spmm) and op.dynamic:
            lists = {tuple(f["n"]) for f in self._operators if f["family"] == op.family and type(f.get("n")) is list}
            options = [dataclasses.replace(op, n=Dynamic(*sizes)) for sizes in sorted(lists)]
        known = [
            near for each in options if (near := each.nearest(lambda: self._operators)).to_dict() in self._operators
        ]
        if not known:
            free = ["n"] * (isinstance(op, Spmm) and op.dynamic)
            return mismatches.of_operator(op.to_dict(), self._operators, free) or self._why_none()
        kernel = self._loaded(min(known, key=lambda near: (_distance(near, [op.sizes[0]]), -len(near.sizes))))
        return kernel if isinstance(kernel, str) else _slower(kernel, op.sizes[0]) or kernel

    def _layer_operators(self, op: Operator, size_field: str) -> list[Operator]:
        wanted = {**op.to_dict(), size_field: None}
        return [registry.operator_from(fields) for fields in self._operators if {**fields, size_field: None} == wanted]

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
        if isinstance(target, Layer):
            # One that was tuned alone may be for a fixed size.
            fixed = (f"{target.size_field}={op.size}" for op in self._layers(target.op, target.size_field))
            if tuned := list(fixed):
                size = target.size(value(node.all_input_nodes[0]))
                free = "" if static([size]) else ", left to run time"
                return mismatches.Mismatch.between(tuned, f"{target.size_field}={hint(size)}{free}")
            found = mismatches.of_operator(target.op.to_dict(), self._operators, [target.size_field])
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


def chooser(settings: Settings) -> Callable[[Node], KernelCall | str]:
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
    timing = kernel.code.variant(size).timing
    if timing and timing[0] > margin * timing[1] + _CALL_SECONDS * (kernel.target == "cpu"):
        return f"{mismatches.TORCH_WAS_FASTER}: {text.duration(timing[1])} against {text.duration(timing[0])}"
    return None


def _distance(op: Operator, sizes: list[Extent]) -> float:
    size = max(math.prod(map(hint, sizes)), 1)
    return min(abs(math.log(max(tuned, 1) / size)) for tuned in op.sizes)
