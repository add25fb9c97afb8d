"""Chooses the kernels of a saved model's steps, for one kind of CPU. A step with no record gets a default schedule."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from torch.fx import Node

from tilewright.errors import InputError, NotTuned, TuningError
from tilewright.graph.fake_tensors import Extent, expression, hint
from tilewright.graph.layers import layer_of
from tilewright.graph.lowering.catalog import Catalog, Settings, TunedOption, preference, with_one_layout
from tilewright.graph.lowering.choices import InTorch, KernelCall
from tilewright.graph.lowering.operators import StepOperator, step_operator
from tilewright.records.filters import EVERYTHING
from tilewright.records.record import hardware_key
from tilewright.records.store.store import Store
from tilewright.runtime import cache
from tilewright.runtime.bundle import BundleEntry
from tilewright.runtime.kernel import Kernel, kernel_of_entry
from tilewright.search_space.hardware import Hardware, detect
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.programs import Grouped
from tilewright.serving import selection
from tilewright.serving.building import entry_for

# The rows that a linear layer's default schedules are made for, in a model that generates.
_GENERATION_ROWS = ((1,), (16,), (128,))


@dataclass(frozen=True)
class SavedKernel:
    """The kernel of one step.

    Attributes:
        libraries: Each size that the kernel has a variant for, with the name of that variant's library in the cache.
        flags: The instruction set extensions that those libraries need.
        default: The kernel has default schedules, for lack of a record.
    """

    call: KernelCall
    libraries: tuple[tuple[int, str], ...]
    flags: frozenset[str]
    default: bool


class _Built(NamedTuple):
    """A kernel that is open, with the entry that lists its libraries."""

    kernel: Kernel
    entry: BundleEntry


class Kernels:
    """The kernels that a database offers for one kind of CPU.

    Args:
        generates: The model generates, so a linear layer's default must serve a single row as well as many.
    """

    def __init__(self, db: Path, threads: int, hardware: Hardware, generates: bool = False) -> None:
        self.hardware, self.key, self.threads = hardware, hardware_key(hardware.to_dict()), threads
        self.catalog = Catalog(Settings(db, None, threads, False), "cpu", self.key)
        self._db, self._generates = db, generates
        self._tuned = functools.cache(self._build_tuned)
        self._defaults: dict[Hashable, list[_Built]] = {}

    def for_step(self, node: Node) -> SavedKernel | InTorch:
        """Return the step's kernel, or the reason why there can be none."""
        options = usable_options(self.catalog, node)
        options.sort(key=lambda option: preference(option.op, option.sizes, _size(option.sizes)))
        built = [(self._tuned(option.op), option.sizes) for option in options]
        tuned = [(kernel, sizes) for kernel, sizes in built if kernel is not None]
        if tuned:
            return _joined(tuned, default=False)
        try:
            return self._default(node)
        except TuningError as error:
            return InTorch(str(error))

    def _default(self, node: Node) -> SavedKernel | InTorch:
        """Return a kernel with a default schedule for a step that has no record, or the reason why it runs in torch."""
        # All graphs share a default where they can, or each might pack the weights in its own way.
        step = step_operator(node, checked=self._defaults)
        if isinstance(step, StepOperator) and self._shared_default(step) is None:
            step = step_operator(node)  # at these sizes, the group may need a less general operator
        if isinstance(step, InTorch):
            return step
        built = self._shared_default(step)
        if built is None:
            has_rows = self._generates and layer_of(node) and len(step.sizes) == 1
            op = step.at(_GENERATION_ROWS if has_rows else [step.traced_point])
            choices = {size: selection.default(op, size, self.hardware, self.threads, self._db) for size in op.sizes}
            built = _built(op, selection.Selection(choices, self.key, self.threads))
            self._defaults.setdefault(step.key, []).append(built)
        return _joined([(built, step.sizes)], default=True)

    def _shared_default(self, step: StepOperator) -> _Built | None:
        """Return an earlier step's default kernel that can serve this one too."""
        defaults = self._defaults.get(step.key, ())
        return next((built for built in defaults if _runs_at(built.kernel.op, step.sizes)), None)

    def _build_tuned(self, op: Operator) -> _Built | None:
        try:
            return _built(op, selection.select(op, self._db, self.threads, False, "cpu", self.hardware))
        except NotTuned:  # some of its sizes are missing
            return None


def kernels_for_each_cpu(steps: Sequence[Node], db: Path, threads: int, generates: bool) -> list[Kernels]:
    """Return the kernels of each CPU that has a record of one of these steps, this CPU first, or else of it alone."""
    here = detect()
    cpus = {hardware_key(here.to_dict()): here}
    if db.exists():
        with Store(db) as database:
            for _, run in database.runs(EVERYTHING):
                cpus.setdefault(hardware_key(run.hardware), _hardware(run.hardware) or here)
    usable = []
    for key, hardware in cpus.items():
        kernels = Kernels(db, threads, hardware, generates)
        if kernels.key != key or hardware.gpu or not any(map(kernels.catalog.options, steps)):
            continue
        if lacking := hardware.flags - here.flags:
            message = f"the kernels for {key} are left out: checking them needs {', '.join(sorted(lacking))}"
            warnings.warn(message, stacklevel=4)
        else:
            usable.append(kernels)
    return usable or [Kernels(db, threads, here, generates)]


def usable_options(catalog: Catalog, node: Node) -> list[TunedOption]:
    """Return the catalog's operators that can serve the step in a saved model."""
    return [option for option in catalog.options(node) if _runs_at(option.op, option.sizes)]


def _hardware(fields: Mapping[str, object]) -> Hardware | None:
    try:
        return Hardware.from_dict(fields)
    except InputError:  # a newer release has described it
        return None


def _built(op: Operator, chosen: selection.Selection) -> _Built:
    entry = entry_for(chosen)
    return _Built(kernel_of_entry(op, cache.directory(), entry, "cpu"), entry)


def _runs_at(op: Operator, sizes: Sequence[Extent]) -> bool:
    """Tell whether the operator holds at the traced sizes. A pool with `ceil_mode`, for one, may need even ones."""
    if not isinstance(op, Grouped):
        return True
    names = (name for name, _ in op.program.symbols)
    return op.program.allows({name: max(hint(size), 2) for name, size in zip(names, sizes, strict=True)})


def _size(sizes: Sequence[Extent]) -> int:
    return math.prod(map(hint, sizes))


def _joined(options: Sequence[tuple[_Built, Sequence[Extent]]], default: bool) -> SavedKernel:
    """Return the first option's kernel, with the variants of those others that read the same packed constants."""
    (first, _), sizes = options[0]
    kernel = with_one_layout(first, max(_size(sizes), 2))
    is_whole = kernel is first  # or else it has kept the variant for one size alone
    libraries: dict[int, str] = {}
    flags: set[str] = set()
    for (other, entry), other_sizes in options if is_whole and first.op.dynamic else options[:1]:
        if other is not first:
            has_same_sizes = list(map(expression, other_sizes)) == list(map(expression, sizes))
            if not (other.op.dynamic and has_same_sizes and other.code.layouts == first.code.layouts):
                continue
        kept = other.knobs if is_whole else kernel.knobs
        libraries = {binary.size: binary.library for binary in entry.binaries if binary.size in kept} | libraries
        flags.update(entry.flags)
    return SavedKernel(KernelCall(kernel, sizes), tuple(sorted(libraries.items())), frozenset(flags), default)
