"""Runs the model that is being saved, as the reference for its checks, and leaves it as it was."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from tilewright.capture import requests
from tilewright.capture.examples import Example, Extents
from tilewright.capture.model_state import State
from tilewright.errors import InputError
from tilewright.models.saving import checking
from tilewright.ops.aten.ties import stable_ties

# All that a call leaves behind, as `checking.flattened` lists it, or the call's error.
Outcome = list[tuple[str, Any]] | Exception


class Eager:
    """Calls the example's model in torch.

    Attributes:
        operators: The names of those that the model is known to run. Any that may meet ties break them as kernels do.
    """

    def __init__(self, example: Example) -> None:
        self._example = example
        self.operators: set[str] = set()
        with requests.evaluating(example.model):
            self._state = State(example.model)

    @contextlib.contextmanager
    def borrowing(self) -> Iterator[None]:
        """Run or trace the model for inference, and then put back whatever that changed."""
        with requests.evaluating(self._example.model, self._state.modules):
            try:
                yield
            finally:
                self._state.restore()

    def at(self, extents: Extents, start: int = 0) -> Outcome:
        """Call the model on the example, resized to these extents."""
        return self._outcome(self._example, self._example.resized(extents, start))

    def refuse_state(self, tolerance: float) -> None:
        """Raise an error if one call changes the result of the next."""
        example = self._example
        with self.borrowing(), self._state.watching():
            first, second = (checking.flattened(example.call(example.resized({})), (), ()) for _ in range(2))
        if fault := checking.difference(first, second, tolerance):
            raise InputError(
                f"the model cannot be saved: it keeps state, which must be an input instead (in a second call, {fault})"
            )

    def unordered_dictionaries(self) -> list[list[Any]]:
        """Return those of the example's dictionaries whose keys may come in any order, with the same result."""
        dictionaries = self._example.dictionaries()
        if not dictionaries or (tensors := self._example.distinct_tensors()) is None:
            return []

        def outcome(example: Example) -> Outcome:
            found = self._outcome(example, [tensor.clone() for tensor in tensors])
            return found if isinstance(found, Exception) else sorted(found, key=lambda leaf: leaf[0])

        def agrees(found: Outcome) -> bool:
            if isinstance(expected, Exception) or isinstance(found, Exception):
                return False
            return checking.difference(expected, found, checking.SUMS) is None

        expected = outcome(self._example)
        return [
            dictionary
            for dictionary in dictionaries
            if all(agrees(outcome(example)) for example in self._example.reordered(dictionary))
        ]

    def _outcome(self, example: Example, tensors: Sequence[torch.Tensor]) -> Outcome:
        with self.borrowing(), self._state.watching():
            try:
                with stable_ties(self.operators):
                    result = example.call(tensors)
            except Exception as error:
                return error
        return checking.flattened(result, tensors, example.names)
