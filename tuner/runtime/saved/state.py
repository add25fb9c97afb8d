"""The tensors that a saved model's entry points keep from one call to the next."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence

import numpy as np

from tilewright.errors import InputError
from tilewright.runtime.saved import numpy_arrays
from tilewright.runtime.saved.description import StateDeclaration
from tilewright.runtime.saved.numpy_arrays import Array

# Appended state grows by an eighth, and by at least this many positions.
_LEAST_GROWTH = 256


class State:
    """The declared state of one batch of sequences. Only one call at a time may use it.

    A call or a method that fails leaves the state as it was. Kernels append only past `length`, and every other change
    is made in new arrays, which replace the old ones in one assignment.

    Args:
        room: How many positions the appended state can take before it must grow.

    Attributes:
        tensors: The arrays by their names, without those that are yet to be written once. bfloat16 is held as uint16.
        length: How many positions, such as tokens, the state has taken in.
        capacity: The extent of the length axis of appended state. It exceeds `length`, since a graph is traced with
            room to spare.
    """

    def __init__(self, declarations: Mapping[str, StateDeclaration], batch: int, room: int = 0) -> None:
        self.declarations = declarations
        self.batch = batch
        self.length = 0
        self.capacity = room + 1
        self.tensors = {name: self._allocate(name, batch, self.capacity) for name in self._names("appended")}
        self.tensors |= self._initial_values()

    def read(self, name: str) -> Array:
        """Return the whole array, including the unused positions of appended state."""
        if name not in self.tensors:
            raise InputError(f"the state {name} has no value yet; first call the entry point that writes it")
        return self.tensors[name]

    def filled(self, name: str) -> Array:
        """Return a view of the part of an array that holds values."""
        declaration = self.declarations[name]
        if declaration["kind"] != "appended":
            return self.read(name)
        return _first(self.tensors[name], declaration["length_axis"], self.length)

    def reserve(self, length: int) -> None:
        """Make room for this many positions."""
        if length >= self.capacity:
            capacity = length + max(length // 8, _LEAST_GROWTH)
            grown = {name: self._copy(name, capacity) for name in self._names("appended")}
            self.tensors, self.capacity = self.tensors | grown, capacity

    def advance(self, positions: int, new_values: Mapping[str, Array]) -> None:
        """Take the effect of a call that has succeeded. The state keeps the new arrays, and never writes to them."""
        for name, array in new_values.items():
            declaration = self.declarations[name]
            if declaration["kind"] == "written once" and name in self.tensors:
                raise InputError(f"the state {name} is written once, and has its value already")
            if (rows := array.shape[declaration["batch_axis"]]) != self.batch:
                raise InputError(f"the state is for a batch of {self.batch}, and the call has one of {rows}")
        self.tensors, self.length = self.tensors | dict(new_values), self.length + positions

    def truncate(self, length: int) -> None:
        """Keep at most the first `length` positions. State that is written once stays.

        Overwritten state has no earlier values to return to, so with any such state all positions are forgotten.
        """
        if length >= self.length:
            return
        if initial_values := self._initial_values():
            self.tensors, self.length = self.tensors | initial_values, 0
        else:
            self.length = max(length, 0)

    def reorder(self, rows: Sequence[int]) -> None:
        """Make row i of the batch a copy of the old row `rows[i]`. Rows may be repeated or left out, as beams are."""
        if not len(rows) or not all(0 <= row < self.batch for row in rows):
            raise InputError(f"the new order must have rows from 0 to {self.batch - 1}, not {list(rows)}")
        reordered = {name: self._copy(name, self.capacity, rows) for name in self.tensors}
        self.tensors, self.batch = reordered, len(rows)

    def fork(self, room: int = 0) -> State:
        """Return a state that continues apart from this one, with room for at least this many positions in all."""
        fork = copy.copy(self)
        fork.capacity = max(room, self.length) + 1
        # No call writes into the other kinds of array, so the two states can share those.
        fork.tensors = self.tensors | {name: self._copy(name, fork.capacity) for name in self._names("appended")}
        return fork

    def _names(self, kind: str) -> list[str]:
        return [name for name, declaration in self.declarations.items() if declaration["kind"] == kind]

    def _initial_values(self) -> dict[str, Array]:
        """Return zeros for each overwritten tensor."""
        values = {name: self._allocate(name, self.batch, self.capacity) for name in self._names("overwritten")}
        for array in values.values():
            array.fill(0)
        return values

    def _allocate(self, name: str, batch: int, capacity: int) -> Array:
        declaration = self.declarations[name]
        shape = [extent or 0 for extent in declaration["shape"]]
        shape[declaration["batch_axis"]] = batch
        if declaration["kind"] == "appended":
            shape[declaration["length_axis"]] = capacity
        return numpy_arrays.allocate(shape, numpy_arrays.dtype_of(declaration["dtype"]))

    def _copy(self, name: str, capacity: int, rows: Sequence[int] | None = None) -> Array:
        """Return a new array with the values of these rows of the batch, or of all rows."""
        declaration, source = self.declarations[name], self.filled(name)
        shape = list(source.shape)
        if rows is not None:
            shape[declaration["batch_axis"]] = len(rows)
        if declaration["kind"] == "appended":
            shape[declaration["length_axis"]] = capacity
        array = numpy_arrays.allocate(shape, source.dtype)
        target = _first(array, declaration["length_axis"], self.length) if declaration["kind"] == "appended" else array
        if rows is None:
            target[...] = source
        else:  # row by row, since `np.take` would first copy both views
            target, source = (np.moveaxis(view, declaration["batch_axis"], 0) for view in (target, source))
            for new_row, old_row in enumerate(rows):
                target[new_row] = source[old_row]
        return array


def _first(array: Array, axis: int, count: int) -> Array:
    """Return a view of the first `count` entries along an axis."""
    index = [slice(None)] * array.ndim
    index[axis] = slice(count)
    return array[tuple(index)]
