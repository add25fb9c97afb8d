"""The uses of a model that it is tuned for: its example at each batch size and length, `generate`, or a function."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilewright.capture.model_state import ModelState
from tilewright.eager.calls import Arguments, copied, example_call, map_tensors, resized, tensors_in
from tilewright.errors import Error, InputError
from tilewright.search_space.arguments import whole_number
from tilewright.search_space.specs import Dynamic

# A request to a language model counts as a prefill and this many steps.
_NEW_TOKENS = 32
_PROMPTS = ("input_ids", "attention_mask", "input_features")
_AXIS_NAMES = ("batch", "length")
_HINT = "tokenize with return_tensors='pt', or pass a function that uses the model as run="

Request = Callable[[Any], object]  # a function that takes the model and uses it


@dataclass(frozen=True)
class Usage:
    """The calls that a model is tuned for.

    Attributes:
        requests: Each use, as a function of the model.
        example: The user's example call, or None if the user gave a function.
        calls: The example at each batch size and length.
        generates: Some of the requests call `generate`.
    """

    requests: Sequence[Request]
    example: Arguments | None = None
    calls: Sequence[Arguments] = ()
    generates: bool = False


def usage_of(
    model: Any,
    args: object = (),
    kwargs: object = None,
    batch: int | Dynamic | None = None,
    length: int | Dynamic | None = None,
    generate: bool | None = None,
    run: Request | None = None,
) -> Usage:
    """Check these arguments of `tune_model`, and return the usage that they describe."""
    if run is not None:
        if not callable(run) or isinstance(run, torch.nn.Module) or not _takes(run, model):
            raise InputError("run must be a function of one argument, such as lambda model: model.encode(sentences)")
        others = {"kwargs": kwargs, "batch": batch, "length": length, "generate": generate}
        others["args"] = None if isinstance(args, list | tuple) and not args else args
        for name, option in others.items():
            if option is not None:
                raise InputError(f"give run= or {name}=, not both: the calls that run makes are the examples")
        return Usage([run])
    example = example_call((args,) if _is_one_mapping(model, args, kwargs) else args, kwargs)
    has_prompt = bool(_prompt(model, example))
    if generate is None:
        generate = has_prompt and hasattr(model, "can_generate") and bool(model.can_generate())
    elif generate and not (has_prompt and hasattr(model, "generate")):
        raise InputError(f"generate=True needs a model with that method, and one of {', '.join(_PROMPTS)}")
    # An encoder and a decoder cannot be called on the encoder's inputs alone.
    has_two_parts = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    lacks_decoder_inputs = has_two_parts and len(example.args) < 3 and "decoder_input_ids" not in example.kwargs
    calls = [_at_sizes(example, sizes) for sizes in itertools.product(_sizes("batch", batch), _sizes("length", length))]
    requests: list[Request] = []
    for call in calls:
        if not (generate and lacks_decoder_inputs):
            requests.append(functools.partial(_call, call))
        if generate:
            requests.append(functools.partial(_generate, _generation_options(model, _prompt(model, call))))
    return Usage(requests, example, calls, generate)


def _is_one_mapping(model: Any, args: object, kwargs: object) -> bool:
    """Tell whether `args` is a mapping that the model wants whole. Otherwise a tokenizer's result is keywords."""
    if not isinstance(args, Mapping):
        return False
    forward, keywords = getattr(model, "forward", model), kwargs if isinstance(kwargs, Mapping) else {}
    fits_as_keywords = all(isinstance(name, str) for name in args) and _takes(forward, **{**args, **keywords})
    return _takes(forward, args, **keywords) and not fits_as_keywords


def _takes(function: Callable[..., object], /, *args: object, **kwargs: object) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # it has no signature
        pass
    return True


def _call(call: Arguments, model: Any) -> None:
    """Call the model. If that gives it new state, call it again, since it may then take another path."""
    before = ModelState(model)
    try:
        model(*copied(call.args), **copied(call.kwargs))
    except (AttributeError, TypeError, ValueError) as error:
        if isinstance(error, Error) or list(tensors_in(call)):
            raise
        message = f"the model fails on its example inputs, which have no tensor: {error!r}"[:2000]
        raise InputError(f"{message}; {_HINT}") from error
    if before.reassigned():
        model(*copied(call.args), **copied(call.kwargs))


def _generate(options: Mapping[str, object], model: Any) -> None:
    model.generate(**options)


def _prompt(model: object, call: Arguments) -> dict[str, Any]:
    """Return the arguments of the call that `generate` takes too. They are empty if the call has no prompt."""
    named = dict(call.kwargs)
    if call.args:
        named.setdefault(getattr(model, "main_input_name", "input_ids"), call.args[0])
    prompt = {name: named[name] for name in _PROMPTS if name in named}
    if isinstance(prompt.get("input_ids"), torch.Tensor):
        prompt.setdefault("attention_mask", torch.ones_like(prompt["input_ids"]))
    return prompt if prompt.keys() - {"attention_mask"} else {}


def _generation_options(model: object, prompt: dict[str, Any]) -> dict[str, object]:
    """Return the arguments of `generate`. A prompt that would leave no positions for new tokens is cut."""
    limit, tokens = getattr(getattr(model, "config", None), "max_position_embeddings", None), _NEW_TOKENS
    ids = prompt.get("input_ids")
    if limit and isinstance(ids, torch.Tensor) and ids.shape[-1] + _NEW_TOKENS > limit:
        tokens = min(_NEW_TOKENS, limit // 2)
        prompt = {name: tensor[..., : limit - tokens].contiguous() for name, tensor in prompt.items()}
    return {**prompt, "max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}


def _sizes(name: str, sizes: int | Dynamic | None) -> Sequence[int | None]:
    if sizes is None:
        return [None]
    return sizes.sizes if isinstance(sizes, Dynamic) else [whole_number(name, sizes, lowest=1)]


def _at_sizes(call: Arguments, sizes: Sequence[int | None]) -> Arguments:
    """Return the call at this batch size and length, of which None keeps the example's.

    The batch is axis 0 and the length axis 1 of the first tensor, and of each tensor that agrees with it there.
    """
    first = next(tensors_in(call), None)
    for axis, size in enumerate(sizes):
        if size is None:
            continue
        if first is None:
            raise InputError(f"{_AXIS_NAMES[axis]}= needs an example that has tensors; {_HINT}")
        if first.ndim <= axis or (axis == 1 and first.ndim > 3):
            raise InputError(f"the example's first tensor has no {_AXIS_NAMES[axis]} axis")
        call = map_tensors(functools.partial(_resized_if_alike, axis, first.shape[axis], size), call)
    return call


def _resized_if_alike(axis: int, old: int, new: int, tensor: torch.Tensor) -> torch.Tensor:
    return resized(tensor, axis, new) if tensor.ndim > axis and tensor.shape[axis] == old > 0 else tensor
