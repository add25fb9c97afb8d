"""Prepares the native call of a saved model, which serves arguments that need no conversion with no Python at all.

plan/direct_call.c checks the arguments against the signature, picks the graph, and has the driver run it.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilewright.runtime.loader import Launcher
from tilewright.runtime.plan import native
from tilewright.runtime.plan.driver import BoundPlan
from tilewright.runtime.plan.native import word_list, words
from tilewright.runtime.saved import structures
from tilewright.runtime.saved.graph import SavedGraph
from tilewright.runtime.saved.inputs import Input, Signature
from tilewright.runtime.saved.structures import Structure

_FREE_AXIS = _NO_DTYPE = -1
_MOST_FREE_AXES = 63  # each has a bit in a signed word
_DLPACK_TYPE_CODES = {"int": 0, "uint": 1, "float": 2, "bfloat": 4, "complex": 5, "bool": 6}


class _Route(NamedTuple):
    """A graph, as direct_call.c reads it.

    Attributes:
        unit_axes: A list of the sets of free axes at which the graph may have extent 1, each as a mask of bits.
        bound_plan: The graph's plan with its constants, or None if its calls need Python.
        result_keys: The key of each output, if the result is a dictionary of them.
        make_result: Returns an empty dictionary if there are keys, and otherwise the result for a list of outputs.
            It is None if the result is the first output itself.
    """

    unit_axes: bytes
    bound_plan: BoundPlan | None
    result_keys: tuple[object, ...]
    make_result: Callable[..., object] | None


class _State(NamedTuple):
    """The model, as direct_call.c reads it."""

    general_call: Callable[..., object]
    names: tuple[str, ...]
    positional_count: int
    signature: bytes
    numpy_type: type
    numpy_dtypes: tuple[object, ...]
    numpy_routes: list[_Route]
    torch_routes: list[_Route]


class DirectCall:
    """Holds a saved model's native call.

    Attributes:
        call: Takes the model's arguments. It hands a call to `general_call` if the call needs Python or fails, and
            until `prepare` has been called for the arguments' library.
    """

    def __init__(
        self, launcher: Launcher, signature: Signature, inputs: Sequence[Input], general_call: Callable[..., object]
    ) -> None:
        """Encode the inputs' dtypes and shapes, and make the native call, which falls back on `general_call`."""
        self._launcher = launcher
        self._free_axes = [
            (index, axis)
            for index, tensor in enumerate(inputs)
            for axis, extent in enumerate(tensor.shape)
            if extent is None
        ]
        is_usable = len(self._free_axes) <= _MOST_FREE_AXES and not any(tensor.updated for tensor in inputs)
        encoded = words([launcher.address_of("tilewright_lend")])
        for tensor in inputs:
            extents = [_FREE_AXIS if extent is None else extent for extent in tensor.shape]
            encoded += words([_dlpack_dtype(tensor.dtype)]) + word_list(words(extents))
        self._state = _State(
            general_call=general_call,
            names=signature.names if is_usable else (),
            positional_count=signature.positional_count,
            signature=encoded,
            numpy_type=np.ndarray,
            # NumPy has no bfloat16. No array has the dtype that stands for it here.
            numpy_dtypes=tuple(
                np.dtype([]) if tensor.dtype == "bfloat16" else np.dtype(tensor.dtype) for tensor in inputs
            ),
            numpy_routes=[],
            torch_routes=[],
        )
        self.call = native.functions().make_direct_call(self._state)

    def prepare(self, graphs: Sequence[SavedGraph], in_torch: bool) -> None:
        """Serve later calls on torch's tensors, or on NumPy's, with the first of these graphs that fits their sizes."""
        routes = self._state.torch_routes if in_torch else self._state.numpy_routes
        if routes or not self._state.names:
            return
        prepared = [self._route(graph, in_torch) for graph in graphs]
        if in_torch and any(route.bound_plan for route in prepared):
            self._launcher.bind_torch()
        routes += prepared  # only ever added to, since running calls borrow the routes

    def _route(self, graph: SavedGraph, in_torch: bool) -> _Route:
        bits = {axis: 1 << bit for bit, axis in enumerate(reversed(self._free_axes))}
        masks = [sum(bits[index, axis] for index, axis in unit_axes) for unit_axes in graph.data["unit_axes"]]
        bound_plan = None if graph.needs_python(in_torch) else graph.bound_plan(in_torch)
        return _Route(word_list(words(masks)), bound_plan, *_result_maker(graph.data["result"]))


def _dlpack_dtype(name: str) -> int:
    """Return DLPack's type code, bits and lanes for a dtype, as one little-endian word."""
    match = re.fullmatch(r"([a-z]+)(\d*)", name)
    if not match or match[1] not in _DLPACK_TYPE_CODES:
        return _NO_DTYPE
    return _DLPACK_TYPE_CODES[match[1]] | int(match[2] or 8) << 8 | 1 << 16


def _result_maker(structure: Structure) -> tuple[tuple[object, ...], Callable[..., object] | None]:
    """Return a route's last two fields. The usual structures are made by native functions."""
    if structure["kind"] == "tensor" and structure["index"] == 0:
        return (), None
    if structure["kind"] == "tuple" and all(part["kind"] == "tensor" for part in structure["parts"]):
        return (), tuple
    if structure["kind"] == "fields" or structure["kind"] == "dict":
        pairs = list(zip(structure["keys"], structure["parts"], strict=True))
        keys = tuple(key for key, part in pairs if part["kind"] == "tensor")
        absent = tuple(str(key) for key, part in pairs if part["kind"] == "value" and part["value"] is None)
        if keys and structure["kind"] == "dict" and len(keys) == len(pairs):
            return keys, dict
        if keys and structure["kind"] == "fields" and len(keys) + len(absent) == len(pairs):
            return keys, structures.fields_without(absent)
    return (), functools.partial(structures.rebuilt, structure)
