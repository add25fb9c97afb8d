"""A model with the graphs that a saved model is made of. Tuning finds its operators in the same graphs."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from tilewright import torch_compat
from tilewright.capture.ahead_of_time import Captured, capture
from tilewright.capture.examples import Axis, Example, Extents
from tilewright.dynamo import compiled, twins
from tilewright.errors import InputError
from tilewright.graph.facts import value
from tilewright.graph.int8_layers import CalibratedLayer
from tilewright.graph.low_bit.layers import QuantizedLayer
from tilewright.models.saving import checking
from tilewright.models.saving.probes import MOST_FREE_SIZES
from tilewright.models.saving.reference import EagerReference
from tilewright.models.sources import hugging_face
from tilewright.search_space.arguments import dtype_of, one_of
from tilewright.search_space.specs import FLOATS

if TYPE_CHECKING:
    from tilewright.models.saving.generation import Generation

_LONGEST_REASON = 300


class CapturedModel:
    """Finds the free axes of a model's example call, and captures its graphs as they are asked for.

    The arguments are those of `save_model`.

    Attributes:
        reference: Runs the model in eager.
        groups: The free axes. The axes of a group have one extent in the example, and are resized together.
        free: The axes of all groups.
        axes_are_named: The user named the free axes, so each of them must turn out to be free.
        generates: The model is a causal language model of transformers.
        why_no_generation: The reason why `generation` is None, if it is.
    """

    def __init__(
        self,
        model: object,
        args: object = (),
        kwargs: object = None,
        dynamic: object = None,
        cache_dtype: object = None,
    ) -> None:
        original = _original(model)
        self.generates = hugging_face.generates(original)
        self.why_no_generation = "it is not a causal language model of transformers"
        self._cache_dtype: torch.dtype | None = None
        if cache_dtype:
            self._cache_dtype = getattr(torch, one_of("cache_dtype", dtype_of(cache_dtype), FLOATS))
            if not self.generates:
                raise InputError("cache_dtype is for a causal language model of transformers")
        self.example = Example(original, args, kwargs)
        self.reference = EagerReference(self.example)
        self.require_eager(self.example.resized({}), "on its example inputs")
        self.axes_are_named = dynamic is not None
        wanted = self.example.axes(dynamic)
        self.groups = self._resizable_groups(wanted)
        self.free = [axis for group in self.groups for axis in group]
        if self.axes_are_named and (fixed := set(wanted) - set(self.free)):
            name = self.example.axis_name(min(fixed))
            raise InputError(f"dynamic names {name}, but the model fails at other sizes of it")
        self._graphs: dict[Hashable, Captured] = {}

    @property
    def base(self) -> Extents:
        """Return the example's free extents, with 2 in place of 1, since torch would fix an axis of extent 1."""
        return {axis: max(self.example.extent(axis), 2) for axis in self.free}

    @property
    def first(self) -> Captured:
        """Return the graph at the extents `base`, which serves most calls."""
        return self.graph_at(self.base)

    def graph_at(self, extents: Extents) -> Captured:
        """Return the graph of the example call at these extents. It is captured once."""
        shapes = self.example.shapes(extents)
        if shapes not in self._graphs:
            with self.reference.borrowing():
                captured = capture(self.example, self.example.resized(extents), self.free)
            self.reference.operators.update(map(str, {node.target for node in captured.traced.nodes}))
            self._graphs[shapes] = captured
        return self._graphs[shapes]

    @functools.cached_property
    def generation(self) -> Generation | None:
        """Return the entry points of `generate`, or None if the model cannot have them."""
        if not self.generates:
            return None
        from tilewright.models.saving.generation import Generation  # it loads transformers

        model: Any = self.example.model
        try:
            with self.reference.borrowing():
                return Generation(model, self._cache_dtype)
        except Exception as error:  # a model that keeps another kind of state fails in its own way
            self.why_no_generation = short_reason(str(error))
            return None

    @functools.cached_property
    def tolerance(self) -> float:
        """Return the relative distance from eager that the model's own precision explains."""
        for node in self.first.graph.nodes:
            is_quantized = isinstance(node.target, QuantizedLayer | CalibratedLayer)
            if is_quantized or getattr(value(node), "dtype", None) in (torch.float16, torch.bfloat16):
                return checking.NARROW
        return checking.FLOAT32

    def fits(self, shapes: Sequence[Sequence[int]]) -> bool:
        """Tell whether inputs of these shapes differ from the example's only along free axes."""
        return list(self.example.shapes({axis: shapes[axis[0]][axis[1]] for axis in self.free})) == list(shapes)

    def require_eager(self, tensors: Sequence[torch.Tensor], where: str) -> None:
        """Raise an error that says `where`, unless the model runs in eager on these tensors."""
        outcome = self.reference.on(tensors)
        if isinstance(outcome, Exception):
            raise InputError(f"the model fails {where}: {outcome!r}"[:2000]) from outcome

    def _resizable_groups(self, axes: Sequence[Axis]) -> list[list[Axis]]:
        """Return groups of axes of equal extent, such that the model runs in eager when a group is resized."""
        extent = self.example.extent
        groups: list[list[Axis]] = []
        # Axes with the same number come first, such as the batch. Others follow, such as positions and their keys.
        keys: list[Callable[[Axis], tuple[int, ...]]] = [lambda x: (extent(x), x[1]), lambda x: (extent(x),)]
        for key in keys:
            left = sorted((axis for axis in axes if not any(axis in group for group in groups)), key=key)
            for _, alike in itertools.groupby(left, key):
                if group := self._largest_resizable(list(alike)):
                    groups.append(group)
        return groups

    def _largest_resizable(self, axes: list[Axis]) -> list[Axis]:
        """Return the most of these axes that can be resized together. Their extents may be equal by chance."""
        if len(axes) > MOST_FREE_SIZES // 2:
            return axes if self._is_resizable(axes) else []
        for count in range(len(axes), 0, -1):
            for group in itertools.combinations(axes, count):
                if self._is_resizable(group):
                    return list(group)
        return []

    def _is_resizable(self, group: Sequence[Axis]) -> bool:
        old = self.example.extent(group[0])
        extents = [old + 1, old - 1]
        if self.axes_are_named:
            extents += [2 * old, old // 2]
        outcomes = (self.reference.at(dict.fromkeys(group, extent)) for extent in dict.fromkeys(extents) if extent > 1)
        return any(not isinstance(outcome, Exception) for outcome in outcomes)


def short_reason(message: str) -> str:
    """Return the first line of an error's message, to say why a saved model lacks an entry point."""
    return message.partition("\n")[0][:_LONGEST_REASON].removeprefix("the model cannot be saved: ")


def _original(model: object) -> Callable[..., Any]:
    """Return the user's own module or function behind a result of `tilewright.compile` or `torch.compile`."""
    original: object = twins.original_of(torch_compat.uncompiled(model))
    if isinstance(original, compiled.Forward):
        original = original.function
    if not callable(original) or isinstance(original, type):
        raise InputError(f"expected a torch module or a function, not a {type(original).__name__}")
    return original
