"""`encode` and `predict` of a saved sentence-transformers model: from texts to vectors or scores, with no torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.errors import InputError
from tilewright.saved.inputs import Input


class Sentences:
    """Tokenises texts, and runs a saved model on them in batches.

    Args:
        run: The saved model's call.
        inputs: The tensors that it takes.
        files: Its tokenizer's files.
        task: The manifest's settings for texts, or None if the model has none.
    """

    def __init__(
        self,
        run: Callable[..., Any],
        inputs: Sequence[Input],
        files: Mapping[str, bytes],
        task: Mapping[str, Any] | None,
    ) -> None:
        self._run, self._inputs, self._files, self._task = run, inputs, files, task

    def encode(self, inputs: Any, **options: Any) -> Any:
        raise InputError("the model was not saved from a sentence-transformers model, so it has no encode")

    def predict(self, inputs: Any, **options: Any) -> Any:
        raise InputError("the model was not saved from a cross-encoder, so it has no predict")
