"""Finds the tuned kernel that serves a step of a graph, or says why none does."""

from __future__ import annotations

import dataclasses
import functools
import math
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch.fx import Node

from tilewright.errors import Error, InputError, NotTuned, TuningError
from tilewright.graph.facts import tensor_of
from tilewright.graph.fake_tensors import Extent, expression, target_of
from tilewright.graph.groups import Group
from tilewright.graph.layers import Layer
from tilewright.graph.lowering import mismatches, signatures
from tilewright.graph.lowering.choices import NO_KERNEL, Cause, InTorch, KernelCall
from tilewright.graph.lowering.mismatches import OperatorFields
from tilewright.graph.sparse.layers import SparseLayer
from tilewright.graph.sparse.steps import SparseStep, sparse_operator_of
from tilewright.measure.pool import thread_count
from tilewright.migrations.group_keys import StoredGroup, stored_group
from tilewright.ops import registry
from tilewright.records import text
from tilewright.records.store.connection import path_of
from tilewright.records.store.store import Store
from tilewright.runtime import bundle as bundles
from tilewright.runtime import targets
from tilewright.runtime.code import Code
from tilewright.runtime.kernel import Kernel, kernel_for
from tilewright.search_space.arguments import flag
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.sparse import SparseOperator, Spmm
from tilewright.search_space.specs import Dynamic
from tilewright.serving import loading, selection

# A CPU kernel was timed with a call from Python, which a plan spares it and which a step in torch must pay.
_CALL_SECONDS = 6e-6
# A layer that runs in torch reads its released weight back into memory, so torch must win by this factor.
_RELEASED_MARGIN = 1.25
# Kernels gain on torch as sizes shrink, so far below the size that was timed torch must win by this factor.
_DISTANT_MARGIN = 1.25


@dataclass(frozen=True)
class Settings:
    """The options of `tilewright.compile`."""

    db: Path | None
    bundle: Path | None
    threads: int | None
    release_weights: bool

    @classmethod
    def checked(
        cls,
        db: str | os.PathLike[str] | None = None,
        bundle: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        release_weights: bool = False,
    ) -> Settings:
        """Make the settings from a user's arguments, or raise an error that names the bad one."""
        if db is not None and bundle is not None:
            raise InputError("give db= or bundle=, not both")
        db_path = bundle_path = None
        if bundle is None:
            db_path = path_of("db", "tuning.db" if db is None else db).absolute()
        else:
            bundle_path = path_of("bundle", bundle).absolute()
        count = None if threads is None else thread_count(threads)
        settings = cls(db_path, bundle_path, count, flag("release_weights", release_weights))
        settings.operators()  # A damaged file is then reported now, and not in the middle of a request.
        return settings

    def operators(self, target: str = "cpu", hardware: str | None = None) -> list[OperatorFields]:
        """List the operators that the bundle holds, or that the database holds for this machine or for `hardware`."""
        if self.bundle:
            return [entry.operator for entry in bundles.read(self.bundle)]
        if not (self.db and self.db.exists()):
            return []
        with Store(self.db) as database:
            return list(database.operators(hardware or selection.host_key(target)))


class TunedOption(NamedTuple):
    """A tuned operator that fits a step, and the operator's run-time sizes at that step."""

    op: Operator
    sizes: Sequence[Extent]


class Candidates:
    """The tuned operators that fit one step. The sizes of a call decide which of them serves it.

    Args:
        options: The operators. There is at least one.
        load: Loads an operator's kernel.
        margin: The factor by which torch must have been faster in tuning for the step to be left to it.
    """

    def __init__(
        self, options: Sequence[TunedOption], load: Callable[[Operator], Kernel | InTorch], margin: float
    ) -> None:
        self.options = options
        self._load = load
        self._margin = margin

    def at(self, sizes: Sequence[int]) -> KernelCall | InTorch:
        """Choose for a call in which the product of each option's run-time sizes is its entry of `sizes`."""
        sized_options = list(zip(self.options, sizes, strict=True))
        if len(sized_options) > 1:
            sized_options.sort(key=lambda pair: preference(pair[0].op, pair[0].sizes, pair[1]))
        refusal = NO_KERNEL
        for option, size in sized_options:
            kernel = self._load(option.op)
            if isinstance(kernel, InTorch):
                refusal = kernel
                continue
            return _if_torch_wins(kernel, size, self._margin) or KernelCall(with_one_layout(kernel, size), option.sizes)
        return refusal


class Catalog:
    """The operators that a database or a bundle held when the catalog was made.

    Args:
        settings: Where the operators are stored, and how their kernels are loaded.
        target: "cpu" or "cuda".
        hardware: The key of the machine that the operators were tuned on. The default is this machine.
    """

    def __init__(self, settings: Settings, target: str = "cpu", hardware: str | None = None) -> None:
        self._settings = settings
        self._target = target
        self._operators = settings.operators(target, hardware)
        self._groups: dict[str, list[StoredGroup]] = defaultdict(list)
        for fields in self._operators:
            if stored := stored_group(fields):
                self._groups[stored.digest].append(stored)
        self._load_once = functools.cache(self._load)
        self._layer_operators = functools.cache(self._find_layer_operators)

    def call_for(self, node: Node) -> Candidates | InTorch:
        """Return what can serve the step, or the reason why torch runs it."""
        if not isinstance(node.target, Layer | Group) and sparse_operator_of(node) is None:
            return NO_KERNEL
        options = self.options(node)
        if not options:
            return self._mismatch(node) or self._nothing_tuned()
        margin = 1.0
        if isinstance(node.target, Layer) and not node.target.has_float_weight:
            margin = math.inf
        elif isinstance(node.target, Layer) and self._settings.release_weights and self._target == "cpu":
            margin = _RELEASED_MARGIN
        return Candidates(options, self._load_once, margin)

    def options(self, node: Node) -> list[TunedOption]:
        """List the tuned operators that fit the step in every call."""
        target = node.target
        if isinstance(target, Group):
            return self._group_options(node, target)
        if sparse_op := sparse_operator_of(node):
            return [TunedOption(op, sparse_op.sizes) for op in self._sparse_operators(sparse_op)]
        if not isinstance(target, Layer):
            return []
        sizes = target.sizes(tensor_of(node.all_input_nodes[0]))
        if isinstance(target, SparseLayer):
            return [TunedOption(op, sizes) for op in self._sparse_operators(target.op)]
        options = []
        for op in self._layer_operators(target.op, target.size_fields):
            pairs = [(getattr(op, name), size) for name, size in zip(target.size_fields, sizes, strict=True)]
            if all(isinstance(tuned, Dynamic) or tuned == expression(size) for tuned, size in pairs):
                free_sizes = [size for tuned, size in pairs if isinstance(tuned, Dynamic)]
                options.append(TunedOption(op, free_sizes or op.sizes))
        return options

    def _sparse_operators(self, op: SparseOperator) -> list[SparseOperator]:
        """List the operators that were tuned on a similar matrix, at any sizes if `op` leaves its size to run time."""
        variants = [op]
        if isinstance(op, Spmm) and op.dynamic:
            stored_sizes = (fields.get("n") for fields in self._operators if fields["family"] == op.family)
            size_lists = {tuple(sizes) for sizes in stored_sizes if isinstance(sizes, list)}
            variants = [dataclasses.replace(op, n=Dynamic(*sizes)) for sizes in sorted(size_lists)]
        nearest = (variant.nearest(lambda: self._operators) for variant in variants)
        return [tuned for tuned in nearest if tuned.to_dict() in self._operators]

    def _sparse_mismatch(self, op: SparseOperator) -> InTorch | None:
        free = ["n"] if isinstance(op, Spmm) and op.dynamic else []
        return mismatches.of_operator(op.to_dict(), self._operators, free)

    def _find_layer_operators(self, op: Operator, size_fields: Sequence[str]) -> list[Operator]:
        """List the tuned operators that differ from `op` in no other field than `size_fields`."""
        blanks = dict.fromkeys(size_fields)
        wanted = op.to_dict() | blanks
        return [registry.operator_from(fields) for fields in self._operators if {**fields, **blanks} == wanted]

    def _group_options(self, node: Node, group: Group) -> list[TunedOption]:
        """Take only shapes and layouts from the records. The program is always traced from the model's own graph."""
        options = []
        for stored in self._groups.get(group.digest, ()):
            sizes = signatures.sizes_at(stored.signature, node)
            if sizes is None:
                continue
            try:
                options.append(TunedOption(signatures.group_operator(group, stored.signature, stored.points), sizes))
            except ValueError:  # The record was altered, and has sizes at which the group cannot be traced.
                continue
        return options

    def _mismatch(self, node: Node) -> InTorch | None:
        """Say how a layer or a group with no options differs from what was tuned, if anything similar was."""
        target = node.target
        if isinstance(target, SparseLayer | SparseStep) and target.op:
            return self._sparse_mismatch(target.op)
        if isinstance(target, Layer):
            # An operator that was tuned outside a model may be for fixed sizes.
            if tuned := self._layer_operators(target.op, target.size_fields):
                sizes = target.sizes(tensor_of(node.all_input_nodes[0]))
                return mismatches.of_sizes(tuned, dict(zip(target.size_fields, sizes, strict=True)))
            nearest = mismatches.of_operator(target.op.to_dict(), self._operators, target.size_fields)
        else:
            assert isinstance(target, Group)
            same_graph = [fields for fields in self._operators if fields.get("digest") == target.digest]
            nearest = mismatches.of_group(node, same_graph)
        return mismatches.of_dtype(node, self._operators) or nearest

    def _nothing_tuned(self) -> InTorch:
        source = self._settings.bundle or self._settings.db
        if not self._operators:
            return InTorch(f"{source} has nothing tuned for this machine")
        return InTorch(f"{source} has no kernel for it")

    def _load(self, op: Operator) -> Kernel | InTorch:
        settings = self._settings
        try:
            return loading.load(op, settings.db, bundle=settings.bundle, threads=settings.threads, target=self._target)
        except (NotTuned, TuningError) as error:
            return InTorch(str(error).removesuffix("; tune it, or pass fallback=True"))


def chooser(settings: Settings) -> Callable[[Node], Candidates | InTorch]:
    """Return the function that looks up the steps of one graph, each in the catalog of its CPU or its GPU."""

    @functools.cache
    def catalog_for(target: str) -> Catalog | InTorch:
        try:
            targets.here(target)
        except Error as error:
            return InTorch(str(error))
        return Catalog(settings, target)

    def choose(node: Node) -> Candidates | InTorch:
        catalog = catalog_for(target_of(node))
        return catalog if isinstance(catalog, InTorch) else catalog.call_for(node)

    return choose


def preference(op: Operator, free_sizes: Sequence[Extent], size: int) -> tuple[float, ...]:
    """Rank a tuned operator for a call of this size. The lowest rank serves the call.

    An operator with fixed sizes, or with fewer free ones, was tuned for just this case, so it comes first. Next comes
    the one that was tuned nearest to the size, and then the one that was tuned at more sizes.
    """
    distance = min(abs(math.log(max(tuned, 1) / max(size, 1))) for tuned in op.sizes)
    return len(free_sizes) if op.dynamic else 0, distance, -len(op.sizes)


def with_one_layout(kernel: Kernel, size: int) -> Kernel:
    """Keep only this size's variant of a kernel whose variants pack differently, since a step packs its weight once."""
    return kernel if kernel.op.shares_layout else _with_one_variant(kernel, kernel.code.variant(size).size)


@functools.lru_cache(maxsize=256)
def _with_one_variant(kernel: Kernel, size: int) -> Kernel:
    return kernel_for(Code(kernel.op, kernel.code.launcher, [kernel.code.variant(size)]), kernel.threads)


def _if_torch_wins(kernel: Kernel, size: int, margin: float = 1) -> InTorch | None:
    """Leave the step to torch if torch beat the kernel by more than `margin` in tuning."""
    variant = kernel.code.variant(size)
    if not variant.timing:
        return None
    kernel_seconds, torch_seconds = variant.timing
    if 2 * size < variant.size:
        margin = max(margin, _DISTANT_MARGIN)
    call_seconds = _CALL_SECONDS if kernel.target == "cpu" else 0
    if kernel_seconds > margin * torch_seconds + call_seconds:
        times = f"{text.duration(torch_seconds)} against {text.duration(kernel_seconds)}"
        return InTorch(f"torch was faster in tuning: {times}", Cause.TORCH_WAS_FASTER)
    return None
