"""Runs a saved language model's entry points: `prefill` on a prompt in pieces, then `step` on one token at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np

from tilewright.runtime.generation.cache import Cache, CacheOwner
from tilewright.runtime.saved.description import PREFILL, STEP, GenerationSettings, StateDeclaration
from tilewright.runtime.saved.entry_points import EntryPoint
from tilewright.runtime.saved.numpy_arrays import Array
from tilewright.runtime.saved.state import State

# A prompt goes through in pieces of about this many rows, which bounds the memory between kernels.
_PIECE_ROWS = 256
_FEWEST_PIECE_TOKENS = 16


class Decoder:
    """Computes the logits of a language model's next tokens, over a cache.

    Both entry points take the new tokens' ids, their positions and the attention mask of all tokens so far. They return
    the logits of the last token.

    Attributes:
        context: The most tokens that the model takes, if it has a limit.
        defaults: The model's own options for `generate`.
        declarations: The state that a cache holds.
    """

    def __init__(
        self,
        settings: GenerationSettings,
        owner: CacheOwner,
        entry_points: Mapping[str, EntryPoint],
        declarations: Mapping[str, StateDeclaration],
    ) -> None:
        self.context, self.defaults, self.declarations = settings["context"], settings["defaults"], declarations
        self._prefill, self._step = entry_points[PREFILL], entry_points[STEP]
        self._owner = owner

    def cache_for(self, batch: int) -> Cache:
        """Return an empty cache for this many rows."""
        return Cache(self._owner, State(self.declarations, batch))

    def owns(self, cache: Cache) -> bool:
        """Tell whether this model computed the cache."""
        is_ours = cache.owner in (self._owner, self._owner._replace(computation=None))
        return is_ours and cache.state.declarations == self.declarations

    def logits(self, ids: Array, mask: Array, cache: Cache, first: int) -> Iterator[Array]:
        """Prefill the tokens before `first` that the cache lacks, then yield the logits of each step.

        The caller puts each new token into `ids` before it asks for the next logits.
        """
        cache.ids, cache.mask = ids, mask
        state, positions = cache.state, positions_of(mask)
        if first > ids.shape[1]:
            return
        if state.length + 1 < first:
            yield self._prefill_until(first, ids, positions, mask, state)
        starts = range(state.length, ids.shape[1])
        yield from self._step.run_steps((step_inputs(ids, positions, mask, start, 1) for start in starts), state)

    def _prefill_until(self, stop: int, ids: Array, positions: Array, mask: Array, state: State) -> Array:
        """Run the tokens before `stop` that the state lacks, in equal pieces, and return the last one's logits."""
        state.reserve(stop)
        piece_tokens = max(_PIECE_ROWS // len(ids), _FEWEST_PIECE_TOKENS)
        for pieces_left in range(math.ceil((stop - state.length) / piece_tokens), 0, -1):
            tokens = math.ceil((stop - state.length) / pieces_left)
            entry_point = self._step if tokens == 1 else self._prefill
            logits: Array = entry_point.run(step_inputs(ids, positions, mask, state.length, tokens), state)
        return logits


def positions_of(mask: Array) -> Array:
    """Return each token's position in its row, which does not count padding."""
    return np.where(mask, mask.cumsum(axis=1) - 1, 0)


def step_inputs(ids: Array, positions: Array, mask: Array, start: int, tokens: int) -> list[Array]:
    """Return the inputs of `prefill` or `step` for this many tokens from `start` on."""
    stop = start + tokens
    return [np.ascontiguousarray(part) for part in (ids[:, start:stop], positions[:, start:stop], mask[:, :stop])]
