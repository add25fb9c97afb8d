"""Runs the model that is being saved in eager, as the reference for its checks, and leaves it as it was."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

import torch

from tilewright.capture.examples import Example, Extents
from tilewright.capture.model_state import ModelState
from tilewright.eager.calls import evaluating
from tilewright.errors import InputError
from tilewright.models.saving import checking
from tilewright.ops.aten.ties import stable_ties
from tilewright.runtime.saved.structures import KeyedStructure

# All that a call leaves behind, as `checking.flattened` lists it, or the call's error.
Outcome = list[checking.NamedValue] | Exception


class EagerReference:
    """Calls the example's model in torch.

    Attributes:
        operators: The names of the operators that the model is known to run. Those that may meet ties, such as
            `topk`, then break them as kernels do.
    """

    def __init__(self, example: Example) -> None:
        self._example = example
        self.operators: set[str] = set()
        with evaluating(example.model):
            self._state = ModelState(example.model)

    @contextlib.contextmanager
    def borrowing(self) -> Iterator[None]:
        """Run or trace the model for inference, and then put back whatever that changed."""
        with evaluating(self._example.model, self._state.modules):
            try:
                yield
            finally:
                self._state.restore()

    def at(self, extents: Extents, start: int = 0) -> Outcome:
        """Call the model on the example, resized to these extents from the index `start` on."""
        return self.on(self._example.resized(extents, start))

    def on(self, tensors: Sequence[torch.Tensor]) -> Outcome:
        """Call the model with these tensors in place of the example's. It may change them."""
        return self._outcome(self._example, tensors)

    def refuse_state(self, tolerance: float) -> None:
        """Raise an error if one call changes the result of the next."""
        example = self._example
        with self._watching():
            first, second = (checking.flattened(example.call(example.resized({})), (), ()) for _ in range(2))
        if difference := checking.difference(first, second, tolerance):
            raise InputError(
                "the model cannot be saved: it keeps state, which must be an input instead "
                f"(in a second call, {difference})"
            )

    def unordered_dictionaries(self) -> list[KeyedStructure]:
        """Return the example's dictionaries whose keys may come in any order, with the same result."""
        dictionaries = self._example.dictionaries()
        tensors = self._example.distinct_tensors() if dictionaries else None
        if tensors is None:
            return []

        def sorted_outcome(example: Example) -> Outcome:
            outcome = self._outcome(example, [tensor.clone() for tensor in tensors])
            return outcome if isinstance(outcome, Exception) else sorted(outcome, key=lambda leaf: leaf[0])

        def agrees(outcome: Outcome) -> bool:
            if isinstance(expected, Exception) or isinstance(outcome, Exception):
                return False
            return checking.difference(expected, outcome, checking.SUMS) is None

        expected = sorted_outcome(self._example)
        return [
            dictionary
            for dictionary in dictionaries
            if all(agrees(sorted_outcome(example)) for example in self._example.reordered(dictionary))
        ]

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        with evaluating(self._example.model, self._state.modules), self._state.watching():
            yield

    def _outcome(self, example: Example, tensors: Sequence[torch.Tensor]) -> Outcome:
        with self._watching():
            try:
                with stable_ties(self.operators):
                    result = example.call(tensors)
            except Exception as error:
                return error
        return checking.flattened(result, tensors, example.names)
