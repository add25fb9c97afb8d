"""These torch modules do what sentence-transformers adds to a transformer, so that it all traces as one graph."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions, SequenceClassifierOutput

from tilewright.runtime.text.sentences import UNPOOLED

if TYPE_CHECKING:
    from transformers import PreTrainedModel
    from transformers.utils import ModelOutput

Module = torch.nn.Module
Tensor = torch.Tensor


@dataclasses.dataclass
class SentenceOutput(BaseModelOutputWithPoolingAndCrossAttentions):  # type: ignore[misc]
    """This output has the transformer's outputs at their usual positions, followed by one vector for each text."""

    sentence_embedding: Tensor | None = None


@dataclasses.dataclass
class ScoredOutput(SequenceClassifierOutput):  # type: ignore[misc]
    """This output has a classifier's outputs at their usual positions, followed by its logits after the activation."""

    scores: Tensor | None = None


class Pooling(Module):
    """Pooling reduces a text's token vectors to one vector for each mode, and concatenates those.

    Padding may be on either side. Unless `include_prompt` is set, tokens whose mask is `UNPOOLED` are left out.
    """

    def __init__(self, modes: Sequence[str], include_prompt: bool) -> None:
        super().__init__()
        self.modes, self.include_prompt = tuple(modes), include_prompt

    def forward(self, tokens: Tensor, attention_mask: Tensor) -> Tensor:
        attended = (attention_mask != 0).unsqueeze(-1)
        pooled = attended if self.include_prompt else attended & (attention_mask != UNPOOLED).unsqueeze(-1)
        vectors = [self._reduce(mode, tokens, attended, pooled) for mode in self.modes]
        return vectors[0] if len(vectors) == 1 else torch.cat(vectors, dim=-1)

    @staticmethod
    def _reduce(mode: str, tokens: Tensor, attended: Tensor, pooled: Tensor) -> Tensor:
        """Pool `tokens`, of shape (batch, length, width), under masks of shape (batch, length, 1)."""
        if mode == "max":
            return torch.where(pooled, tokens, -torch.inf).amax(dim=1)
        length = tokens.shape[1]
        positions = torch.arange(length, device=tokens.device).view(1, -1, 1)

        def first_position(mask: Tensor) -> Tensor:
            return torch.where(mask, positions, length).amin(dim=1, keepdim=True)

        # Every other mode is a weighted sum of the tokens.
        if mode == "cls":  # a text with no pooled token gets its first one
            first_pooled = first_position(pooled)
            weights = positions == torch.where(first_pooled < length, first_pooled, first_position(attended))
        elif mode == "lasttoken":
            weights = positions == torch.where(pooled, positions, -1).amax(dim=1, keepdim=True)
        elif mode == "weightedmean":
            weights = torch.where(pooled, positions - first_position(attended) + 1, 0)
        else:
            weights = pooled
        weights = weights.to(tokens.dtype)
        total = (tokens * weights).sum(dim=1)
        if mode in ("cls", "lasttoken"):
            return total
        count = weights.sum(dim=1).clamp(min=1e-9)
        return total / (count.sqrt() if mode == "mean_sqrt_len_tokens" else count)


class Dense(Module):
    """A dense module is a linear layer and an activation. Its weights are named as in sentence-transformers' files."""

    def __init__(self, inputs: int, outputs: int, bias: bool, activation: Module, use_residual: bool) -> None:
        super().__init__()
        self.linear = torch.nn.Linear(inputs, outputs, bias=bias)
        self.activation_function = activation
        self.residual: Module | None = None
        if use_residual:
            self.residual = torch.nn.Identity() if inputs == outputs else torch.nn.Linear(inputs, outputs, bias=False)

    def forward(self, vectors: Tensor) -> Tensor:
        result: Tensor = self.activation_function(self.linear(vectors))
        return result if self.residual is None else result + self.residual(vectors)


class Normalize(Module):
    """This module scales each vector to a length of 1."""

    def forward(self, vectors: Tensor) -> Tensor:
        vectors = vectors.float()
        return vectors / vectors.square().sum(dim=-1, keepdim=True).sqrt().clamp(min=1e-12)


class TextModel(Module):
    """A text model is a transformer with more steps after it.

    It repeats the transformer's `main_input_name`, `config` and `dtype`, from which example inputs are made.

    Attributes:
        default_prompt: The text that is put before each input, unless the caller chooses another.
    """

    main_input_name = "input_ids"

    def __init__(self, transformer: PreTrainedModel, default_prompt: str) -> None:
        super().__init__()
        self.transformer, self.default_prompt = transformer, default_prompt
        self.config, self.dtype = transformer.config, transformer.dtype
        keeps_cache = "use_cache" in inspect.signature(transformer.forward).parameters
        self._options = {"use_cache": False} if keeps_cache else {}

    def _transform(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None) -> ModelOutput:
        token_types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return self.transformer(input_ids=input_ids, attention_mask=attention_mask, **token_types, **self._options)


class SentenceEncoder(TextModel):
    """A sentence encoder runs a transformer, and then its pooling and the layers after the pooling in float32."""

    pools_single_texts = True  # so the two texts of a calibration pair are two samples

    def __init__(
        self, transformer: PreTrainedModel, pooling: Pooling, layers: Sequence[Module], default_prompt: str
    ) -> None:
        super().__init__(transformer, default_prompt)
        self.pooling, self.layers = pooling, torch.nn.Sequential(*layers)

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None
    ) -> SentenceOutput:
        attended = attention_mask if self.pooling.include_prompt else attention_mask.clamp(max=1)
        output = self._transform(input_ids, attended, token_type_ids)
        vectors = self.layers(self.pooling(output["last_hidden_state"].float(), attention_mask))
        return SentenceOutput(**output, sentence_embedding=vectors.float())


class PairScorer(TextModel):
    """A pair scorer is a classifier whose logits go through an activation."""

    def __init__(self, transformer: PreTrainedModel, activation: Module, default_prompt: str) -> None:
        super().__init__(transformer, default_prompt)
        self.activation = activation

    def forward(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor | None = None) -> ScoredOutput:
        output = self._transform(input_ids, attention_mask, token_type_ids)
        kept = {name: output.get(name) for name in ("logits", "hidden_states", "attentions")}
        return ScoredOutput(**kept, scores=self.activation(output["logits"].float()))
