"""The calls that a model is tuned for: the example, at other batch sizes and lengths, and `generate`; or the
user's own function."""

from __future__ import annotations

import contextlib
import copy
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any

import torch

from tilewright.capture.model_state import State, parts_of
from tilewright.dynamo.compiled import module_in
from tilewright.errors import Error, InputError
from tilewright.runtime import gpu
from tilewright.search_space.arguments import whole_number
from tilewright.search_space.specs import Dynamic
from tilewright.serving.low_bit_weight import rehearsal
from tilewright.torch_compat import pytree

# A request to a language model counts as a prefill and this many steps.
_NEW_TOKENS = 32
_PROMPTS = ("input_ids", "attention_mask", "input_features")
_HINT = "tokenize with return_tensors='pt', or pass a function that uses the model as run="

Request = Callable[..., Any]  # takes the model


def example_call(args: Any, kwargs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(args, Mapping) and kwargs is None:  # what a tokenizer returns
        args, kwargs = (), args
    if not isinstance(kwargs, Mapping | None):
        raise InputError(f"kwargs must be a dictionary, not a {type(kwargs).__name__}")
    return tuple(args) if isinstance(args, list | tuple) else (args,), dict(kwargs or {})


def requests(
    model: Any, args: Any, kwargs: Any, batch: Any, length: Any, generate: bool | None, run: Request | None = None
) -> Iterator[Request]:
    if run is not None:
        given = {"kwargs": kwargs, "batch": batch, "length": length, "generate": generate}
        given["args"] = None if isinstance(args, list | tuple) and not args else args
        if not callable(run) or isinstance(run, torch.nn.Module) or not _takes(run, model):
            raise InputError("run must be a function of one argument, such as lambda model: model.encode(sentences)")
        if extra := [name for name, value in given.items() if value is not None]:
            raise InputError(f"give run= or {extra[0]}=, not both: the calls that run makes are the examples")
        yield run
        return
    if isinstance(args, Mapping):  # a tokenizer's result is keywords, unless the model wants it whole
        forward, others = getattr(model, "forward", model), kwargs if isinstance(kwargs, Mapping) else {}
        named = all(isinstance(name, str) for name in args)
        if _takes(forward, args, **others) and not (named and _takes(forward, **{**args, **others})):
            args = (args,)
    call = example_call(args, kwargs)
    if generate is None:
        generate = bool(getattr(model, "can_generate", lambda: False)()) and bool(_prompt(model, *call))
    elif generate and not (hasattr(model, "generate") and _prompt(model, *call)):
        raise InputError(f"generate=True needs a model with that method, and one of {', '.join(_PROMPTS)}")
    for sizes in itertools.product(_sizes("batch", batch), _sizes("length", length)):
        own_args, own_kwargs = _resized(call, sizes)
        # An encoder and a decoder cannot be called on the encoder's inputs alone.
        two_parts = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
        if not (generate and two_parts and len(own_args) < 3 and "decoder_input_ids" not in own_kwargs):
            yield lambda fast, a=own_args, k=own_kwargs: _call(fast, a, k)
        if generate:
            options = _generation(model, _prompt(model, own_args, own_kwargs))
            yield lambda fast, options=options: fast.generate(**options)


def _takes(function: Any, /, *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    except ValueError:  # it has no signature
        pass
    return True


def _call(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """A module that keeps state often takes one path without it and another with it, so it gets a second call."""
    before = State(model)
    try:
        model(*copied(args), **copied(kwargs))
    except (AttributeError, TypeError, ValueError) as error:
        if isinstance(error, Error) or any(isinstance(x, torch.Tensor) for x in _leaves((args, kwargs))):
            raise
        message = f"the model fails on its example inputs, which have no tensor: {error!r}"[:2000]
        raise InputError(f"{message}; {_HINT}") from error
    if before.reassigned():
        model(*copied(args), **copied(kwargs))


def _prompt(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    given = {getattr(model, "main_input_name", "input_ids"): args[0], **kwargs} if args else kwargs
    prompt = {name: given[name] for name in _PROMPTS if name in given}
    if "input_ids" in prompt:
        prompt.setdefault("attention_mask", torch.ones_like(prompt["input_ids"]))
    return prompt if prompt.keys() - {"attention_mask"} else {}


def _generation(model: Any, prompt: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `generate`. A prompt that would leave no positions for new tokens is cut."""
    limit, tokens = getattr(getattr(model, "config", None), "max_position_embeddings", None), _NEW_TOKENS
    if limit and "input_ids" in prompt and prompt["input_ids"].shape[-1] + _NEW_TOKENS > limit:
        tokens = min(_NEW_TOKENS, limit // 2)
        prompt = {name: tensor[..., : limit - tokens].contiguous() for name, tensor in prompt.items()}
    return {**prompt, "max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": False}


def _sizes(name: str, sizes: Any) -> Sequence[int | None]:
    if sizes is None:
        return [None]
    return sizes.sizes if isinstance(sizes, Dynamic) else [whole_number(name, sizes, lowest=1)]


def target_of(model: Any, args: Any, kwargs: Any) -> str:
    """cuda if any of its weights or inputs is on a GPU."""
    weights = list(model.parameters()) if isinstance(model := module_in(model), torch.nn.Module) else []
    return "cuda" if any(map(gpu.holds, [*weights, *_leaves((args, kwargs))])) else "cpu"


def _is_other_mapping(item: Any) -> bool:
    """Such as a `BatchEncoding`, which torch takes for a leaf."""
    return isinstance(item, MutableMapping) and pytree.tree_is_leaf(item)


def _leaves(tree: Any) -> Iterator[Any]:
    for leaf in pytree.tree_leaves(tree):
        yield from _leaves(dict(leaf)) if _is_other_mapping(leaf) else [leaf]


def _map_tensors(change: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    def changed(leaf: Any) -> Any:
        if _is_other_mapping(leaf):
            (leaf := copy.copy(leaf)).update(_map_tensors(change, dict(leaf)))
        return change(leaf) if isinstance(leaf, torch.Tensor) else leaf

    return pytree.tree_map(changed, tree)


def copied(item: Any) -> Any:
    """The model may change its inputs."""
    return _map_tensors(torch.clone, item)


def _resized(call: Any, sizes: Sequence[int | None]) -> Any:
    """The batch is axis 0 and the length axis 1 of the first tensor, and of each that agrees with it there."""
    first = next((leaf for leaf in _leaves(call) if isinstance(leaf, torch.Tensor)), None)
    for axis, size in enumerate(sizes):
        if size is None:
            continue
        if first is None:
            raise InputError(f"{('batch', 'length')[axis]}= needs an example that has tensors; {_HINT}")
        if first.ndim <= axis or (axis == 1 and first.ndim > 3):
            raise InputError(f"the example's first tensor has no {('batch', 'length')[axis]} axis")

        def resized(tensor: torch.Tensor, axis: int = axis, size: int = size, old: int = first.shape[axis]) -> Any:
            agrees = tensor.ndim > axis and tensor.shape[axis] == old > 0
            return tensor.index_select(axis, torch.arange(size, device=tensor.device) % old) if agrees else tensor

        call = _map_tensors(resized, call)
    return call


@contextlib.contextmanager
def evaluating(model: Any, others: Iterable[torch.nn.Module] = ()) -> Iterator[None]:
    """Run the model for inference, and leave the random numbers and the modes of its modules as they were. `others`
    are further modules that it is known to call."""
    roots = (part for part in parts_of(model) if isinstance(part, torch.nn.Module))
    modules = {id(module): module for module in itertools.chain(*(root.modules() for root in roots), others)}
    modes = [(module, module.training) for module in modules.values()]
    shortcut = torch.backends.mha.get_fastpath_enabled()
    try:
        for module, _ in modes:
            module.training = False
        if torch.is_autocast_enabled("cpu"):  # torch's encoder leaves its shortcut only under a GPU's autocast
            torch.backends.mha.set_fastpath_enabled(False)
        with torch.no_grad(), torch.random.fork_rng(devices=[]), rehearsal():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(shortcut)
        for module, training in modes:
            module.training = training
