"""Chooses the next token of each row from its logits, by transformers' rules."""

from __future__ import annotations

import functools
import sys

import numpy as np

from tilewright.errors import InputError
from tilewright.runtime.generation.options import Options
from tilewright.runtime.saved.numpy_arrays import Array


class Sampler:
    """Chooses each row's next token.

    For a caller `in_torch` who gives no seed, it draws as transformers does, so `torch.manual_seed` holds.

    Attributes:
        is_plain: Whether the sampler would only take the largest logit, which the caller has found already.
    """

    def __init__(self, options: Options, mask: Array, in_torch: bool) -> None:
        changes_logits = options.repetition_penalty != 1 or options.min_new_tokens or options.suppress_tokens
        self.is_plain = not (options.do_sample or changes_logits)
        self._padding = mask.cumsum(axis=1) == 0
        self._options, self._in_torch = options, in_torch and options.seed is None

    @functools.cached_property
    def _generator(self) -> np.random.Generator:
        return np.random.default_rng(self._options.seed)

    def __call__(self, logits: Array, ids: Array, new_tokens: int) -> Array:
        """Return each row's token, and overwrite the logits. The last `new_tokens` of the ids are new."""
        options = self._options
        if options.repetition_penalty != 1:
            row_indices, columns = np.nonzero(~self._padding[:, : ids.shape[1]] & (ids >= 0) & (ids < logits.shape[1]))
            repeated = row_indices, ids[row_indices, columns]
            seen = logits[repeated]
            logits[repeated] = np.where(seen < 0, seen * options.repetition_penalty, seen / options.repetition_penalty)
        barred = options.suppress_tokens
        if new_tokens < options.min_new_tokens:
            barred += options.eos_token_id
        if barred:
            logits[:, [token for token in barred if token < logits.shape[1]]] = -np.inf
            if logits[0].max() == -np.inf:
                raise InputError("suppress_tokens and min_new_tokens leave no token to choose")
        if not options.do_sample:
            return np.asarray(logits.argmax(axis=1))
        rows = list(map(self._candidates, logits))
        if not self._in_torch:
            return np.array([self._generator.choice(tokens, p=chances) for tokens, chances in rows])
        logits[:] = 0
        for row, (tokens, chances) in zip(logits, rows, strict=True):
            row[tokens] = chances
        torch = sys.modules["torch"]
        return np.asarray(torch.multinomial(torch.from_numpy(logits), 1)[:, 0])

    def _candidates(self, logits: Array) -> tuple[Array, Array]:
        """Return the tokens that may be drawn, and their chances."""
        options, top_k = self._options, self._options.top_k
        least = np.partition(logits, -top_k)[-top_k] if 0 < top_k < len(logits) else -np.inf
        tokens = np.flatnonzero(logits >= least)
        if options.top_p < 1:
            tokens = tokens[logits[tokens].argsort()]
        scores = logits[tokens].astype(np.float64)
        chances = np.exp((scores - scores.max()) / options.temperature)
        kept = chances >= options.min_p
        if options.top_p < 1:
            kept[:-1] &= chances.cumsum()[:-1] > (1 - options.top_p) * chances.sum()
        return tokens[kept], chances[kept] / chances[kept].sum()
