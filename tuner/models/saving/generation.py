"""The entry points behind a saved model's `generate`: `prefill` for several new tokens a row, and `step` for one."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch

from tilewright.capture.ahead_of_time import Captured
from tilewright.capture.language_step import LanguageStep
from tilewright.models.saving.stateful import Call, Scenario, StatefulGroup
from tilewright.runtime.generation.decoder import positions_of, step_inputs
from tilewright.runtime.saved.description import PREFILL, STEP, GenerationSettings

if TYPE_CHECKING:
    from transformers import GenerationConfig, PreTrainedModel

# The tensors of a call, and how many such calls a typical answer has.
WeightedCall = tuple[Sequence[torch.Tensor], int]


class _Tokens(NamedTuple):
    """The number of tokens that a call adds to each row, and the number that the row then has."""

    new: int
    total: int


# The sizes that each entry point is captured at.
_TRACED = {STEP: _Tokens(1, 300), PREFILL: _Tokens(128, 300)}
# The sizes that each entry point is tuned at, with the number of such calls in a typical answer.
_TYPICAL = {STEP: {_Tokens(1, 128): 50, _Tokens(1, 1024): 50}, PREFILL: {_Tokens(16, 16): 1, _Tokens(128, 512): 1}}
# The padding of each row, and the new tokens of each call. Each size is 1 alone, and with each other that can be.
_SCENARIOS = (((0, 2), (5, 3, 1, 1)), ((0,), (1, 1, 4)), ((0,), (6,)), ((0, 0), (1,)))
_MOST_CHECKED_TOKEN_ID = 1000


class Generation(StatefulGroup):
    """The entry points of a causal language model of transformers. It raises an error if the model cannot have them.

    Attributes:
        settings: The manifest's settings for `generate`.
    """

    def __init__(self, model: PreTrainedModel, cache_dtype: torch.dtype | None) -> None:
        self._model, self._step = model, LanguageStep(model, cache_dtype)
        definitions = {STEP: self._step.definition(new_tokens=1), PREFILL: self._step.definition(new_tokens=None)}
        super().__init__(model, self._step.state, definitions)
        config = model.config.get_text_config()
        limits = (getattr(config, name, None) for name in ("max_position_embeddings", "max_seq_len"))
        self._context: int | None = next(filter(None, limits), None)
        for name, tokens in _TRACED.items():
            self.entry_points[name].add(self.functions[name].capture(self._dummy_tensors(2, tokens)), [])

    @property
    def settings(self) -> GenerationSettings:
        return GenerationSettings(context=self._context, defaults=_defaults(self._model.generation_config))

    def typical_calls(self, batches: Sequence[int]) -> Iterator[tuple[Captured, list[WeightedCall]]]:
        """Yield each entry point's first graph, with the tensors to tune it at and the weight of each such call."""
        for name, counts in _TYPICAL.items():
            sizes = itertools.product(batches, counts)
            graph = self.entry_points[name].graphs[0]
            yield graph, [(self._dummy_tensors(batch, tokens), counts[tokens]) for batch, tokens in sizes]

    def scenarios(self) -> Sequence[Scenario]:
        return self._checked_scenarios

    @functools.cached_property
    def _checked_scenarios(self) -> list[Scenario]:
        return [self._scenario(paddings, new_tokens) for paddings, new_tokens in _SCENARIOS]

    def _scenario(self, paddings: Sequence[int], new_tokens: Sequence[int]) -> Scenario:
        """Return calls on random tokens. For their expected logits, each row runs alone, unpadded and with no cache."""
        length = sum(new_tokens)
        vocabulary = min(self._model.config.get_text_config().vocab_size, _MOST_CHECKED_TOKEN_ID)
        ids = torch.randint(vocabulary, (len(paddings), length), generator=torch.Generator().manual_seed(0))
        rows = []
        for row, padding in zip(ids, paddings, strict=True):
            row_logits = self._model(input_ids=row[None, padding:], use_cache=False)[0][0]
            rows.append(torch.nn.functional.pad(row_logits, (0, 0, padding, 0)))
        logits = torch.stack(rows).float()
        mask = np.arange(length) >= np.array(paddings)[:, None]
        calls, start = [], 0
        for tokens in new_tokens:
            arrays = step_inputs(ids.numpy(), positions_of(mask), mask, start, tokens)
            start += tokens
            calls.append(Call(STEP if tokens == 1 else PREFILL, list(map(torch.tensor, arrays)), logits[:, start - 1]))
        return Scenario(len(paddings), calls)

    def _dummy_tensors(self, batch: int, tokens: _Tokens) -> list[torch.Tensor]:
        """Return the tensors of a call of these sizes, or of smaller ones if the model's context is shorter."""
        most = max((self._context or tokens.total + 1) - 1, 4)
        if tokens.total > most:
            tokens = _Tokens(min(tokens.new, most // 2), most)
        return self._step.dummy_tensors(batch, tokens.new, tokens.total)


def _defaults(config: GenerationConfig) -> dict[str, object]:
    """Return the options that a model sets. Its publisher may have added entries that transformers never reads."""
    known = vars(type(config)())
    return {name: value for name, value in config.to_diff_dict().items() if name in known and not name.startswith("_")}
