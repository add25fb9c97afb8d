"""`encode` and `predict` of a saved sentence-transformers model: from texts to vectors or scores, with no torch."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

import numpy as np
from numpy.typing import NDArray

from tilewright.errors import InputError
from tilewright.runtime.text.tokenizer import Tokenizer, require_unicode

if TYPE_CHECKING:
    import tokenizers

Floats = NDArray[np.float32]

# In the attention mask of a model that leaves prompts out of its pooling, this marks a prompt's tokens.
UNPOOLED = 2

# A batch holds at most this many tokens, which bounds the memory of its activations.
_BATCH_TOKENS = 1024
# Another call costs about as much as this many tokens do, so a batch ends rather than take more padding.
_BATCH_PADDING = 32
# Texts are tokenised and sorted this many at a time, which bounds the memory that their tokens take.
_SORTED_TEXTS = 8192

# Options of the library that are taken only at these values, with which they ask for what is done anyway.
_NEUTRAL_OPTIONS: dict[str, tuple[object, ...]] = {
    "show_progress_bar": (None, False),
    "convert_to_numpy": (True,),
    "convert_to_tensor": (False,),
    "device": (None, "cpu"),
    "precision": (None, "float32"),
    "output_value": ("sentence_embedding",),
}


class Task(TypedDict):
    """The manifest's settings for texts.

    Attributes:
        method: "encode" or "predict".
        output: The name of the model's output that the method returns.
        max_length: The most tokens that a text or a pair keeps.
        prompts: Texts to put before the input, by their names.
        default_prompt: The text that is put there unless the caller chooses another.
        include_prompt: Whether the pooling reads the prompt's tokens.
        truncate_dim: How many leading elements of each vector are returned, or None for all.
    """

    method: str
    output: str
    max_length: int
    prompts: dict[str, str]
    default_prompt: str
    include_prompt: bool
    truncate_dim: int | None


class _Tokens(NamedTuple):
    """A tokenised text or pair, before it is padded."""

    ids: list[int]
    type_ids: list[int]


class Sentences:
    """Tokenises texts, and runs a saved model on them in batches. Any number of threads may share it.

    Args:
        run: The saved model's call.
        input_shapes: The shape of each tensor that the model takes, by its name. None marks a free axis.
        files: The tokenizer's files.
        task: The manifest's settings for texts, or None if the model has none.
    """

    def __init__(
        self,
        run: Callable[..., Mapping[str, Floats]],
        input_shapes: Mapping[str, Sequence[int | None]],
        files: Mapping[str, bytes],
        task: Task | None,
    ) -> None:
        self._run, self._input_shapes, self._files, self._task = run, input_shapes, files, task

    def encode(
        self,
        inputs: str | Iterable[str],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int = 32,
        normalize_embeddings: bool = False,
        truncate_dim: int | None = None,
        **others: object,
    ) -> Floats:
        """Return a row for each text, or one vector for a single text, as `SentenceTransformer.encode` does."""
        task = self._task_of("encode", "a sentence-transformers model", others)
        prefix = _chosen_prompt(task, prompt, prompt_name)
        _require_positive("batch_size", batch_size)
        width = task["truncate_dim"] if truncate_dim is None else _require_positive("truncate_dim", truncate_dim)
        listed = [inputs] if isinstance(inputs, str) else _listed(inputs, "encode takes a text or a list of texts")
        texts = [(prefix + _text(text, f"inputs[{index}]"), None) for index, text in enumerate(listed)]
        if not texts:
            return np.empty(0, np.float32)
        unpooled = self._prompt_length(prefix) if prefix and not task["include_prompt"] else 0
        vectors = np.ascontiguousarray(self._outputs(texts, task["output"], batch_size, unpooled)[:, :width])
        if normalize_embeddings:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors[0] if isinstance(inputs, str) else vectors

    def predict(
        self,
        inputs: Sequence[str] | Iterable[Sequence[str]],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        batch_size: int = 32,
        activation_fn: Callable[[Any], object] | None = None,
        apply_softmax: bool = False,
        **others: object,
    ) -> Floats:
        """Return the score or the scores of each pair of texts, or of a single pair, as `CrossEncoder.predict` does."""
        task = self._task_of("predict", "a cross-encoder", others)
        prefix = _chosen_prompt(task, prompt, prompt_name)
        _require_positive("batch_size", batch_size)
        if activation_fn is not None and not callable(activation_fn):
            raise InputError(f"activation_fn must be a function, not a {type(activation_fn).__name__}")
        listed = _listed(inputs, "predict takes a pair of texts or a list of pairs")
        if not listed:
            return np.empty(0, np.float32)
        is_single = isinstance(listed[0], str)
        pairs = [_pair(pair, f"inputs[{index}]") for index, pair in enumerate([listed] if is_single else listed)]
        output = task["output"] if activation_fn is None else "logits"
        scores = self._outputs([(prefix + first, second) for first, second in pairs], output, batch_size, unpooled=0)
        if activation_fn is not None:
            scores = _activated(scores, activation_fn)
        if scores.shape[1:] == (1,):
            scores = scores[:, 0]
        elif apply_softmax:
            scores = np.exp(scores - scores.max(axis=1, keepdims=True))
            scores /= scores.sum(axis=1, keepdims=True)
        return scores[0] if is_single else scores

    def _task_of(self, method: str, origin: str, options: Mapping[str, object]) -> Task:
        """Return the settings of a method, after refusing the options that it does not take."""
        if self._task is None or self._task["method"] != method:
            raise InputError(f"this model has no {method}, which `tilewright build` gives to {origin} with its head")
        for name, value in options.items():
            if name not in _NEUTRAL_OPTIONS:
                raise InputError(f"{method} has no option {name}")
            if value not in _NEUTRAL_OPTIONS[name]:
                raise InputError(f"{method} does not support {name}={value!r}, only {_NEUTRAL_OPTIONS[name][-1]!r}")
        return self._task

    @functools.cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._files)

    @functools.cached_property
    def _backend(self) -> tokenizers.Tokenizer:
        """The tokenizer that cuts at the model's limit. It never changes afterwards, so threads can share it."""
        assert self._task is not None
        backend = self._tokenizer.new_backend()
        side = self._tokenizer.settings.get("truncation_side", "right")
        backend.enable_truncation(self._task["max_length"], strategy="longest_first", direction=side)
        return backend

    def _prompt_length(self, prompt: str) -> int:
        """Count the tokens up to the prompt's end, without a control token that closes it when it stands alone."""
        ids = self._backend.encode(prompt).ids
        last = self._backend.get_added_tokens_decoder().get(ids[-1]) if ids else None
        return len(ids) - 1 if last is not None and last.special else len(ids)

    def _outputs(self, texts: Sequence[tuple[str, str | None]], output: str, batch_size: int, unpooled: int) -> Floats:
        """Return one row of the named output for each text or pair, in their order."""
        fixed_batch = next(iter(self._input_shapes.values()))[0]
        batch_size = min(batch_size, fixed_batch or batch_size)
        results: Floats | None = None
        for start in range(0, len(texts), _SORTED_TEXTS):
            # One text at a time, since the library's batches would start a second pool of threads.
            encodings = (self._backend.encode(text, pair) for text, pair in texts[start : start + _SORTED_TEXTS])
            tokens = [_Tokens(encoding.ids, encoding.type_ids) for encoding in encodings]
            for rows in batches_by_length([len(text.ids) for text in tokens], batch_size):
                values = self._run(**self._padded([tokens[row] for row in rows], unpooled))[output]
                if results is None:
                    results = np.empty((len(texts), *values.shape[1:]), np.float32)
                results[start + np.array(rows)] = values
        assert results is not None
        return results

    def _padded(self, batch: Sequence[_Tokens], unpooled: int) -> dict[str, NDArray[np.int64]]:
        """Make the model's inputs for a batch, whose first text is its longest."""
        assert self._task is not None
        length = max(len(batch[0].ids), 1)
        pad_token = self._tokenizer.named_tokens.get("pad_token")
        pad_id = None if pad_token is None else self._backend.token_to_id(pad_token)
        # Padding on the right moves no token's position. Only a classifier that reads the last position needs the left.
        on_left = self._task["method"] == "predict" and self._tokenizer.settings.get("padding_side") == "left"
        ids = np.full((len(batch), length), pad_id or 0, np.int64)
        mask, type_ids = np.zeros_like(ids), np.zeros_like(ids)
        for row, text in enumerate(batch):
            filled = slice(length - len(text.ids), length) if on_left else slice(len(text.ids))
            ids[row, filled], type_ids[row, filled], mask[row, filled] = text.ids, text.type_ids, 1
        mask[:, :unpooled] *= UNPOOLED
        arrays = {"input_ids": ids, "attention_mask": mask, "token_type_ids": type_ids}
        return {name: arrays[name] for name in self._input_shapes}


def batches_by_length(lengths: Sequence[int], batch_size: int) -> Iterator[list[int]]:
    """Group the indices of texts into batches that need little padding. Each batch starts with its longest text."""
    batch: list[int] = []
    padding = 0
    for index in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if batch:
            longest = lengths[batch[0]]
            padding += longest - lengths[index]
            if len(batch) == batch_size or (len(batch) + 1) * longest > _BATCH_TOKENS or padding > _BATCH_PADDING:
                yield batch
                batch, padding = [], 0
        batch.append(index)
    if batch:
        yield batch


def _chosen_prompt(task: Task, prompt: str | None, name: str | None) -> str:
    if prompt is not None:
        return _text(prompt, "prompt")
    if name is None:
        return task["default_prompt"]
    if not isinstance(name, str) or name not in task["prompts"]:
        raise InputError(f"the model has no prompt named {name!r}; it has {', '.join(task['prompts']) or 'none'}")
    return task["prompts"][name]


def _activated(logits: Floats, activation: Callable[[Any], object]) -> Floats:
    """Apply the caller's activation. One that is a torch module gets a tensor, and any other a NumPy array."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(activation, torch.nn.Module):
        return np.asarray(activation(torch.from_numpy(logits)).detach(), np.float32)
    return np.asarray(activation(logits), np.float32)


def _listed(items: object, expectation: str) -> list[object]:
    """Return an ordered collection as a list. Anything else is refused, with `expectation` as the message."""
    if isinstance(items, str | bytes | Mapping | set | frozenset) or not isinstance(items, Iterable):
        raise InputError(f"{expectation}, not a {type(items).__name__}")
    return list(items)


def _pair(item: object, name: str) -> tuple[str, str]:
    texts = _listed(item, f"{name} must be a pair of texts")
    if len(texts) != 2:
        raise InputError(f"{name} must be a pair of texts, and has {len(texts)} items")
    return _text(texts[0], f"{name}[0]"), _text(texts[1], f"{name}[1]")


def _text(item: object, name: str) -> str:
    if not isinstance(item, str):
        raise InputError(f"{name} must be a text, not a {type(item).__name__}")
    require_unicode(item)
    return item


def _require_positive(name: str, value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < 1:
        raise InputError(f"{name} must be a positive integer, not {value!r}")
    return int(value)
