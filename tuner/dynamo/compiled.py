"""`compile` gives a model that runs on its tuned kernels."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar, cast

import torch

from tilewright import torch_compat
from tilewright.capture import tracing_lock
from tilewright.dynamo import bundled_operators, twins
from tilewright.dynamo.backend import Backend, warn_untuned
from tilewright.dynamo.shortcuts import MISSED, CompiledFunction, Shortcuts
from tilewright.dynamo.sparse.serving import SparseModel, has_sparse, holds_or_makes_sparse
from tilewright.eager.references import module_in, reachable
from tilewright.errors import InputError
from tilewright.graph.lowering.catalog import Settings
from tilewright.graph.weights import changes
from tilewright.ops.sparse import reader
from tilewright.quantization import plain_layers, quantized_linear
from tilewright.runtime import sharing

Model = TypeVar("Model", bound=Callable[..., Any])
Item = TypeVar("Item")
Keywords = Mapping[str, object]


def compile(
    model: Model,
    db: str | os.PathLike[str] | None = None,
    *,
    bundle: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    release_weights: bool = False,
) -> Model:
    """Return a twin of `model`, which shares its weights and attributes and runs what `tune_model` tuned.

    It never tunes. For a transformers pipeline, the result is a copy that holds the twin of its model.

    Args:
        db, bundle, threads: These are the options of `tilewright.load`.
        release_weights: Move each weight out of memory once it is packed. The model still works.
    """
    return twin(model, Backend(Settings.checked(db, bundle, threads, release_weights)))


def twin(model: Model, backend: Backend) -> Model:
    """Return a twin of a module, a function or a pipeline, whose calls go through the back end."""
    if (inner := module_in(model)) is not model:
        vars(pipeline := copy.copy(model))["model"] = twin(inner, backend)
        return pipeline
    original = twins.original_of(torch_compat.uncompiled(model))
    if not callable(original) or isinstance(original, type):
        raise InputError(f"expected a torch module or a function, not a {type(original).__name__}")
    if not isinstance(original, torch.nn.Module):
        return cast("Model", Forward(None, original.function if isinstance(original, Forward) else original, backend))
    methods: twins.Methods = {"forward": Forward(original, _instance_forward(original), backend)}
    if torch_compat.COMPILED_CALL in vars(original):
        methods[torch_compat.COMPILED_CALL] = None
    # The `generate` of an encoder-decoder calls the encoder by itself.
    is_encoder_decoder = getattr(getattr(original, "config", None), "is_encoder_decoder", False)
    get_encoder = getattr(original, "get_encoder", None)
    if is_encoder_decoder and get_encoder and (encoder := get_encoder()) is not original:
        methods["get_encoder"] = functools.partial(_identity, twin(encoder, backend))
    return cast("Model", twins.twin_of(original, methods))


@contextlib.contextmanager
def redirected(model: Model, backend: Backend) -> Iterator[Model]:
    """Yield a twin. Meanwhile the model itself calls the back end too, since other objects may hold it."""
    fast = twin(model, backend)
    with twins.lending(module_in(fast), torch_compat.uncompiled(module_in(model))):
        yield fast


def _identity(item: Item) -> Item:
    """Return the argument. Unlike a lambda, a partial of this function can be pickled."""
    return item


def _instance_forward(model: torch.nn.Module) -> Callable[..., object] | None:
    """Return the `forward` that was set on the model itself, or None if it has only its class's."""
    forward: Callable[..., object] | None = vars(model).get("forward")
    return forward.function if isinstance(forward, Forward) else forward


def _class_forward(model: torch.nn.Module | None) -> object:
    """Return the `forward` as the model's class stores it. A descriptor may give a new object at each access."""
    for kind in type(model).__mro__:
        if "forward" in vars(kind):
            return vars(kind)["forward"]
    return None


class Forward:
    """The `forward` of a twin. It calls `function`, or else the `forward` of the owner's class, through the back end.

    Attributes:
        owner: The original module, or None if a function was compiled.
        called: Whether a call has returned.
    """

    def __init__(self, owner: torch.nn.Module | None, function: Callable[..., object] | None, backend: Backend) -> None:
        self.owner, self.function, self.backend = owner, function, backend
        self.called = False
        self._owner_attributes = {} if owner is None else vars(owner)
        self._seen_forward, self._seen_class_forward = self._owner_attributes.get("forward"), _class_forward(owner)
        self._compiled: dict[bool, CompiledFunction] = {}  # by whether the call has images
        self._shortcuts = Shortcuts()
        self._sparse: SparseModel | None = None
        self._is_always_sparse = False
        if owner is not None and backend.settings.bundle:
            quantized_linear.offer_bundle(owner.modules(), backend.settings.bundle)

    @property
    def __wrapped__(self) -> Callable[..., object]:
        """Return the eager function. `generate` picks its arguments by `inspect.signature`, which follows this."""
        return self.function or type(self.owner).forward.__get__(self.owner)  # type: ignore[union-attr]

    def __call__(self, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() and torch_compat.is_tracing_this_thread():
            return self.__wrapped__(*args, **kwargs)
        if (result := self._shortcuts.call(args, kwargs)) is not MISSED:
            return result
        start = time.perf_counter()
        result = sharing.compiled_call(tracing_lock.lock.call, self._run, args, kwargs)
        warned = self.backend.warn_of_mismatch(start)
        if not self.called:
            self.called = True
            if not warned and (reason := self.backend.why_untuned()):
                warn_untuned(reason)
        return result

    def _run(self, args: Sequence[object], kwargs: Keywords) -> object:
        has_new_forward = self._owner_attributes.get("forward") is not self._seen_forward
        if self._sparse is None or has_new_forward or _class_forward(self.owner) is not self._seen_class_forward:
            with tracing_lock.lock:  # this also keeps other threads out until this first call has ended
                self._prepare()
        if self._sparse and (self._is_always_sparse or has_sparse((*args, *kwargs.values()))):
            return self._sparse(args, kwargs)
        return self._through_dynamo(args, kwargs)

    def _prepare(self) -> None:
        if self._owner_attributes.get("forward") is not self._seen_forward:
            self._follow_forward()
        if (class_forward := _class_forward(self.owner)) is not self._seen_class_forward:
            self._seen_class_forward = class_forward
            self._compiled, self._sparse, self._shortcuts = {}, None, Shortcuts()
        if self._sparse is None:
            self._is_always_sparse = holds_or_makes_sparse(self.owner, self.function)
            self._sparse = SparseModel(self.owner, self.__wrapped__, self.backend, self._through_dynamo)

    def _through_dynamo(self, args: Sequence[object], kwargs: Keywords) -> object:
        """Call the model through Dynamo, which compiles calls with images apart from those without."""
        first_inputs = (*args[:1], kwargs.get("pixel_values"))
        has_images = any(isinstance(x, torch.Tensor) and x.ndim > 3 for x in first_inputs)
        if has_images not in self._compiled:
            with tracing_lock.lock:
                # Sizes are symbolic from the first call. An image's are so only if the model slides filters over it.
                dynamic = True if plain_layers.window_ranks(self.owner) or not has_images else None
                function = self.__wrapped__
                call = torch_compat.compile_apart(function, backend=self.backend, dynamic=dynamic)
                self._compiled.setdefault(has_images, CompiledFunction(call, (function, self.owner)))
        with _cache_in_place(kwargs):
            return self._shortcuts.record(self._compiled[has_images], args, kwargs)

    def _follow_forward(self) -> None:
        """Take up the `forward` that the owner was given. One that calls this object stays the owner's alone."""
        forward = self._seen_forward = self._owner_attributes.get("forward")
        calls_this = any(
            item is self or (isinstance(item, twins.Twin) and twins.original_of(item) is self.owner)
            for item in reachable([forward], through_callables=True)
        )
        if not (calls_this or isinstance(forward, Forward)):
            self.function, self._compiled, self._sparse, self._shortcuts = forward, {}, None, Shortcuts()

    def for_copy(self, owner: torch.nn.Module) -> Forward:
        """Return the `forward` for the twin of a shallow copy of the owner."""
        return _restored(owner, self.function, self.backend.settings)

    def __reduce__(self) -> tuple[Callable[..., Forward], tuple[object, ...]]:
        """Leave out the graphs, since a copy must run on the copy's weights."""
        return _restored, (self.owner, self.function, self.backend.settings)

    def tuned_operators(self, target: str | None) -> bundled_operators.BundleContents:
        """Return what `tilewright.export` puts into the model's bundle."""
        return bundled_operators.contents_for(self.owner, self.backend, target)


def _restored(owner: torch.nn.Module | None, function: Callable[..., object] | None, settings: Settings) -> Forward:
    return Forward(owner, function, Backend(settings))


def _cache_in_place(kwargs: Keywords) -> contextlib.AbstractContextManager[None]:
    """Return a context in which the cache grows in place, if the call is a decoding step as `generate` makes it."""
    cache, tokens = kwargs.get("cache", kwargs.get("past_key_values")), kwargs.get("input_ids")
    is_usual_cache = type(cache) is getattr(sys.modules.get("transformers.cache_utils"), "DynamicCache", None)
    if not (is_usual_cache and getattr(tokens, "shape", ())[1:] == (1,)) or torch.is_grad_enabled():
        return contextlib.nullcontext()
    from tilewright.dynamo import growing_cache  # it needs transformers

    return growing_cache.in_place(cache)


def refresh(model: torch.nn.Module) -> None:
    """Have the weights read again, after a write through a kept pointer or DLPack view, or to a mapped checkpoint."""
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"expected a torch module, not a {type(model).__name__}")
    for tensor in (*model.parameters(), *model.buffers()):
        if reader.is_sparse(tensor):
            changes.recheck(reader.parts(tensor))
        elif tensor.layout == torch.strided:
            changes.recheck([tensor])
