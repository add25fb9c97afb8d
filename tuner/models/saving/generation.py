"""The graphs behind a saved model's `generate`: one for several new tokens of each row, and one for a single one."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from tilewright.capture.ahead_of_time import Captured, capture
from tilewright.capture.examples import Example
from tilewright.capture.language_step import Step
from tilewright.errors import Error, InputError
from tilewright.models.saving import checking
from tilewright.models.saving.target_variant import Machine
from tilewright.runtime.generation import decoder as decoding
from tilewright.runtime.saved_model import SavedModel
from tilewright.search_space.operators.base import dtype_of

if TYPE_CHECKING:
    from transformers import GenerationConfig

Sizes = tuple[int, int, int]  # the batch, its new tokens, and all of its tokens

# New tokens and all tokens to tune at, each with its calls in a typical answer.
_TYPICAL = {(16, 16): 1, (128, 512): 1, (1, 128): 50, (1, 1024): 50}
# The padding of each row, and the new tokens of each step. Each size is 1 alone, and with each other that can be.
_CHECKS = (((0, 2), (5, 3, 1, 1)), ((0,), (1, 1, 4)), ((0,), (6,)), ((0, 0), (1,)))


class _StepExample(Example):
    def __init__(self, step: Step, sizes: Sizes) -> None:
        self.model, self._step, self.tensors = step.model, step, step.inputs(*sizes)
        self.names = ["input_ids", "position_ids", "attention_mask", *["cache"] * len(step.kinds)]

    def call(self, tensors: Sequence[torch.Tensor]) -> Any:
        return self._step(*tensors)


class Steps:
    """All of it runs under `requests.evaluating`."""

    def __init__(self, model: Any, cache_dtype: torch.dtype | None) -> None:
        self._step, config = Step(model, cache_dtype), model.config.get_text_config()
        lengths = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
        self._context: int | None = next(filter(None, lengths), None)
        self._graphs = [self._capture(self._clipped(2, tokens, 300)) for tokens in (1, 128)]

    @functools.cached_property
    def data(self) -> dict[str, Any]:
        """For the manifest."""
        step = self._step
        return {
            "context": self._context,
            "caches": [[count, *kind] for kind, count in step.kinds.items()],
            "dtype": dtype_of(step.dtype),
            "defaults": _generation_defaults(step.model.generation_config),
        }

    def typical_calls(self, batches: Sequence[int]) -> Iterator[tuple[Captured, list[tuple[Any, int]]]]:
        """Each graph, with inputs to tune it at and the weight of each."""
        for captured, example in self._graphs[:2]:
            own = {sizes: count for sizes, count in _TYPICAL.items() if (sizes[0] == 1) == _is_single(example)}
            pairs = itertools.product(batches, own.items())
            yield captured, [(self._step.inputs(*self._clipped(batch, *sizes)), n) for batch, (sizes, n) in pairs]

    def add_to(self, machine: Machine, served: Callable[[], SavedModel], tolerance: float) -> None:
        """Add the graphs, check them against eager, and capture one more wherever none holds."""
        for graph in self._graphs:
            self._add(machine, *graph)
        decoder = served().decoder
        for paddings, steps in _CHECKS:
            ids, mask, expected = self._in_eager(paddings, sum(steps))
            cache, positions = decoder.cache_for(len(ids), sum(steps)), decoding.positions_of(mask)
            for start, stop in itertools.pairwise(itertools.accumulate(steps, initial=0)):
                tensors = decoding.step_inputs(ids, positions, mask, cache, start, stop)
                sizes, wanted = (len(ids), stop - start, stop), expected[:, stop - 1]
                if _fault(decoder, tensors, wanted, tolerance):
                    self._graphs.append(self._capture(sizes))
                    self._add(machine, *self._graphs[-1])
                    if fault := _fault(decoder := served().decoder, tensors, wanted, tolerance):
                        raise InputError(f"with {sizes[1]} new tokens of {sizes[2]}, in a batch of {sizes[0]}, {fault}")

    def _clipped(self, batch: int, tokens: int, keys: int) -> Sizes:
        most = max((self._context or keys + 1) - 1, 4)
        return batch, tokens if keys <= most else min(tokens, most // 2), min(keys, most)

    def _capture(self, sizes: Sizes) -> tuple[Captured, Example]:
        example = _StepExample(self._step, sizes)
        free = [(place, axis) for place in range(3) for axis in (0, 1) if axis == 0 or place == 2 or sizes[1] > 1]
        free += [(place, axis) for place in range(3, len(example.tensors)) for axis in (1, 2)]
        return capture(example, example.tensors, free), example

    def _add(self, machine: Machine, captured: Captured, example: Example) -> None:
        machine.data["steps"].append(machine.graph(captured, example) | {"ones": [], "single": _is_single(example)})

    def _in_eager(self, paddings: Sequence[int], length: int) -> tuple[Any, Any, torch.Tensor]:
        """Ids, their mask, and each token's logits. Each row runs alone, with no padding and no cache."""
        model, generator = self._step.model, torch.Generator().manual_seed(0)
        count = min(model.config.get_text_config().vocab_size, 1000)
        ids = torch.randint(count, (len(paddings), length), generator=generator)
        rows = [model(input_ids=row[None, n:], use_cache=False)[0][0] for row, n in zip(ids, paddings, strict=True)]
        logits = [torch.nn.functional.pad(row, (0, 0, length - len(row), 0)) for row in rows]
        return ids.numpy(), np.arange(length) >= np.array(paddings)[:, None], torch.stack(logits).float()


def _generation_defaults(config: GenerationConfig) -> dict[str, object]:
    """Return the options that a model sets. Its publisher may have added entries that transformers never reads."""
    known = vars(type(config)())
    return {name: value for name, value in config.to_diff_dict().items() if name in known and not name.startswith("_")}


def _is_single(example: Example) -> bool:
    return bool(example.tensors[0].shape[1] == 1)


def _fault(decoder: decoding.Decoder, tensors: Sequence[Any], expected: torch.Tensor, tolerance: float) -> str | None:
    """None if some graph gives these logits. That one is then known to hold at such sizes."""
    shapes, fault = [tensor.shape for tensor in tensors], "torch traced it for other sizes"
    ones = decoding.ones_of(shapes)
    for graph in decoder.graphs:
        if graph.data["single"] == (shapes[0][1] == 1) and (numbers := graph.numbers(tuple(shapes))):
            try:
                found = torch.from_numpy(decoder.run(graph, tensors, numbers))
                difference = checking.difference([("the logits", expected)], [("", found)], tolerance)
            except Error as error:
                difference = str(error)
            graph.data["ones"][:] = [each for each in graph.data["ones"] if each != ones] + [ones] * (not difference)
            if not difference:
                return None
            fault = difference
    return fault
