"""`compile`: a model that runs on its tuned kernels."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from tilewright import torch_compat
from tilewright.capture import tracing_lock
from tilewright.dynamo import backend as backends
from tilewright.dynamo import twins
from tilewright.dynamo.backend import Backend
from tilewright.dynamo.shortcuts import MISSED, CompiledFunction, Shortcuts
from tilewright.dynamo.sparse.serving import SparseModel, has_sparse, holds_or_makes_sparse
from tilewright.eager.references import module_in, reachable
from tilewright.errors import InputError
from tilewright.graph.lowering.catalog import Settings
from tilewright.graph.weights import changes
from tilewright.ops.sparse import reading
from tilewright.quantization import plain_layers, quantized_linear
from tilewright.runtime import sharing

Model = TypeVar("Model", bound=Callable[..., Any])


def compile(
    model: Model,
    db: str | os.PathLike[str] | None = None,
    *,
    bundle: str | os.PathLike[str] | None = None,
    threads: int | None = None,
    release_weights: bool = False,
) -> Model:
    """A twin of `model` that shares its weights and attributes, and runs what `tune_model` tuned. It never tunes.
    For a transformers pipeline, it is a copy that has the twin of its model.

    Args:
        db, bundle, threads: As for `tilewright.load`.
        release_weights: Move each weight out of memory once it is packed. The model still works.
    """
    fast: Model = twin(model, Backend(Settings.checked(db, bundle, threads, release_weights), warns=False))
    return fast


def twin(model: Any, backend: Backend) -> Any:
    if (inner := module_in(model)) is not model:
        (pipeline := copy.copy(model)).model = twin(inner, backend)
        return pipeline
    model = twins.original_of(torch_compat.uncompiled(model))
    if not callable(model) or isinstance(model, type):
        raise InputError(f"expected a torch module or a function, not a {type(model).__name__}")
    if not isinstance(model, torch.nn.Module):
        return Forward(None, model.function if isinstance(model, Forward) else model, backend)
    methods: twins.Methods = {"forward": Forward(model, _own_forward(model), backend)}
    if torch_compat.COMPILED_CALL in vars(model):
        methods[torch_compat.COMPILED_CALL] = None
    two_parts = getattr(getattr(model, "config", None), "is_encoder_decoder", False) and hasattr(model, "get_encoder")
    if two_parts and (encoder := model.get_encoder()) is not model:  # type: ignore[operator]
        methods["get_encoder"] = functools.partial(_given, twin(encoder, backend))
    return twins.twin_of(model, methods)


@contextlib.contextmanager
def redirected(model: Any, backend: Backend) -> Iterator[Any]:
    """Yield the twin. Meanwhile the model itself calls the back end too, since other objects may hold it."""
    fast = twin(model, backend)
    with twins.lending(module_in(fast), torch_compat.uncompiled(module_in(model))):
        yield fast


def _given(item: Any) -> Any:
    return item


def _own_forward(model: torch.nn.Module) -> Any:
    own = vars(model).get("forward")
    return own.function if isinstance(own, Forward) else own


class Forward:
    """Calls `function`, or else the `forward` of the owner's class, through the back end."""

    def __init__(self, owner: torch.nn.Module | None, function: Any, backend: Backend) -> None:
        self.owner, self.function, self.backend = owner, function, backend
        self._attributes = {} if owner is None else vars(owner)
        self._seen_forward = self._attributes.get("forward")
        self._compiled: dict[bool, CompiledFunction] = {}
        self._sparse: SparseModel | None = None
        self._always_sparse = False
        self._shortcuts = Shortcuts()
        self.called = False
        if owner is not None and backend.settings.bundle:
            quantized_linear.offer_bundle(owner.modules(), backend.settings.bundle)

    @property
    def __wrapped__(self) -> Any:
        """For `inspect.signature`, by which `generate` picks its arguments."""
        return self.function or type(self.owner).forward.__get__(self.owner)  # type: ignore[union-attr]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch_compat.is_tracing_this_thread():
            return self.__wrapped__(*args, **kwargs)
        if (result := self._shortcuts.call(args, kwargs)) is not MISSED:
            return result
        start = time.perf_counter()
        result = sharing.compiled_call(tracing_lock.lock.call, self._run, args, kwargs)
        warned = self.backend.warn_of_mismatch(start)
        if not self.called:
            self.called = True
            if not warned and (reason := self.backend.why_untuned()):
                backends.warn_untuned(reason)
        return result

    def _run(self, args: Any, kwargs: Any) -> Any:
        if self._sparse is None or self._attributes.get("forward") is not self._seen_forward:
            with tracing_lock.lock:  # which also keeps other threads out until this first call has ended
                self._prepare()
        sparse = self._always_sparse or has_sparse((*args, *kwargs.values()))
        return (self._sparse if sparse and self._sparse else self._dense)(args, kwargs)

    def _prepare(self) -> None:
        if self._attributes.get("forward") is not self._seen_forward:
            self._follow_forward()
        if self._sparse is None:
            self._always_sparse = holds_or_makes_sparse(self.owner, self.function)
            self._sparse = SparseModel(self.owner, self.__wrapped__, self.backend, self._dense)

    def _dense(self, args: Any, kwargs: Any) -> Any:
        # Sizes are symbolic from the first call. An image's are, if the model slides filters over it.
        first = (*args[:1], kwargs.get("pixel_values"))
        images = any(isinstance(x, torch.Tensor) and x.ndim > 3 for x in first)
        if images not in self._compiled:
            with tracing_lock.lock:
                dynamic = True if plain_layers.window_ranks(self.owner) or not images else None
                function = self.__wrapped__
                fast = torch_compat.compile_apart(function, backend=self.backend, dynamic=dynamic)
                self._compiled.setdefault(images, CompiledFunction(fast, (function, self.owner)))
        with self._cache_in_place(kwargs):
            return self._shortcuts.record(self._compiled[images], args, kwargs)

    def _cache_in_place(self, kwargs: Any) -> contextlib.AbstractContextManager[None]:
        """For a step of a language model, as `generate` makes it."""
        cache, tokens = kwargs.get("cache", kwargs.get("past_key_values")), kwargs.get("input_ids")
        usual = type(cache) is getattr(sys.modules.get("transformers.cache_utils"), "DynamicCache", None)
        if not (usual and getattr(tokens, "shape", ())[1:] == (1,)) or torch.is_grad_enabled():
            return contextlib.nullcontext()
        from tilewright.dynamo import growing_cache  # it needs transformers

        return growing_cache.in_place(cache)

    def _follow_forward(self) -> None:
        """The owner was given another `forward`. One that refers to this one stays the owner's alone."""
        own = self._seen_forward = self._attributes.get("forward")
        found = reachable([own], through_callables=True)
        calls_this = any(x is self or (isinstance(x, twins.Twin) and twins.original_of(x) is self.owner) for x in found)
        if not (calls_this or isinstance(own, Forward)):
            self.function, self._compiled, self._sparse, self._shortcuts = own, {}, None, Shortcuts()

    def for_copy(self, owner: torch.nn.Module) -> Forward:
        return _restored(owner, self.function, self.backend.settings)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy must run on the copy's weights."""
        return _restored, (self.owner, self.function, self.backend.settings)

    def tuned_operators(self, target: str | None) -> Any:
        """For `tilewright.export`."""
        from tilewright.dynamo import bundled_operators

        return bundled_operators.operators_of(self.owner, self.backend, target)


def _restored(owner: torch.nn.Module | None, function: Any, settings: Settings) -> Forward:
    return Forward(owner, function, Backend(settings, warns=False))


def refresh(model: torch.nn.Module) -> None:
    """Have the weights read again, after a write through a kept pointer or DLPack view, or to a mapped checkpoint."""
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"expected a torch module, not a {type(model).__name__}")
    for tensor in (*model.parameters(), *model.buffers()):
        if reading.is_sparse(tensor):
            changes.recheck(reading.parts(tensor))
        elif tensor.layout == torch.strided:
            changes.recheck([tensor])
