"""A low-bit linear layer as a torch module."""

from __future__ import annotations

import contextlib
import contextvars
import dataclasses
import json
import os
import secrets
import threading
import warnings
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch

from tilewright import ops, torch_compat
from tilewright.errors import Error, InputError, NotTuned
from tilewright.ops import registry
from tilewright.ops.packing import code_panels
from tilewright.ops.quantized_weight import QuantizedWeight, checked_weight
from tilewright.ops.tensors.quantized_linear import QuantizedLinearTensors
from tilewright.ops.weights.validation import expect
from tilewright.quantization import save_guard
from tilewright.records.store.connection import path_of
from tilewright.runtime import dlpack, gpu, targets
from tilewright.runtime.bound import BoundKernel
from tilewright.runtime.kernel import Kernel, Layer
from tilewright.search_space.layouts.code_panels import CodePanels
from tilewright.search_space.operators import quantized_linear as operators
from tilewright.search_space.operators.base import FLOATS, Dynamic, Operator
from tilewright.search_space.operators.weight_formats import WeightFormat
from tilewright.serving.loading import load

STATE_VERSION = 1
_WEIGHT_TENSORS = ("codes", "scales", "zeros", "order", "factors")
_STATE = ("format", *_WEIGHT_TENSORS, "bias")
_SIZES = Dynamic(1, 16, 128)
_AS_HANDLES = contextvars.ContextVar("as_handles", default=False)
_REHEARSING = contextvars.ContextVar("rehearsing", default=False)
_BINDING = threading.Lock()
_KERNELS: weakref.WeakValueDictionary[Any, Kernel] = weakref.WeakValueDictionary()
_OWNERS: weakref.WeakValueDictionary[int, QuantizedLinear] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class _Bound:
    kernel: Kernel
    packed: torch.Tensor
    layer: Layer
    provisional: bool  # see `rehearsal`


class _DeferredWeight(QuantizedWeight):
    """A layer's weight that is not unpacked yet. Models such as T5 look at `layer.weight` in every call.

    Attributes:
        dtype: The type of the floats that the layer takes, which is what such models ask for.
    """

    def __init__(self, op: operators.QuantizedLinear, source: QuantizedLinear | QuantizedWeight | _Bound) -> None:
        self.format, self.shape, self.dtype = op.weight, (op.n, op.k), getattr(torch, op.dtype)
        self._source = source

    def __getattr__(self, name: str) -> torch.Tensor | None:
        if name not in _WEIGHT_TENSORS:
            raise AttributeError(f"a QuantizedWeight has no attribute {name!r}")
        source = vars(self).get("_source")
        if source is not None:
            vars(self).update(vars(_portable_copy(source._state if isinstance(source, QuantizedLinear) else source)))
            vars(self).pop("_source", None)
        tensor: torch.Tensor | None = vars(self)[name]
        return tensor

    def __reduce__(self) -> tuple[object, ...]:
        return QuantizedWeight, (self.format, self.shape, *(getattr(self, name) for name in _WEIGHT_TENSORS))


class QuantizedLinear(torch_compat.OwnState, torch.nn.Module):
    """y = epilogue(x·Wᵀ + bias), for inference. Tune its `op` before the first call, which loads the
    kernel and packs the weight. From then on it holds the packed weight alone. An input on a GPU gets a
    packed copy there.

    Its state dict has the portable layout, whichever kernel it runs on.

    Args:
        weight, bias: They are copied.
        m, activations, dtype, out_dtype, epilogue: As for `tilewright.ops.quantized_linear`.
        db, bundle, threads, fallback: As for `tilewright.load`.
    """

    _offered: Path | None = None  # see `offer_bundle`
    _lacks_kernel = False

    def __init__(
        self,
        weight: QuantizedWeight,
        bias: torch.Tensor | None = None,
        *,
        m: int | Dynamic = _SIZES,
        activations: str | None = None,
        dtype: str | torch.dtype = "float32",
        out_dtype: str | torch.dtype | None = None,
        epilogue: str | None = None,
        db: str | os.PathLike[str] | None = None,
        bundle: str | os.PathLike[str] | None = None,
        threads: int | None = None,
        fallback: bool = False,
    ) -> None:
        super().__init__()
        if not isinstance(weight, QuantizedWeight):
            raise InputError(f"weight must be a tilewright.QuantizedWeight, not a {type(weight).__name__}")
        self.out_features, self.in_features = weight.shape
        options: dict[str, Any] = {"activations": activations, "dtype": dtype, "out_dtype": out_dtype}
        self.op = ops.quantized_linear(
            m, *weight.shape, weight.format, bias=bias is not None, epilogue=epilogue, **options
        )
        self._source: dict[str, Any] = {"db": db, "bundle": bundle, "threads": threads, "fallback": fallback}
        self._state: QuantizedWeight | _Bound
        self._bias: torch.Tensor | None
        self._adopt(weight, bias, kernel=None)
        save_guard.refuse_saving(QuantizedLinear)

    @property
    def weight(self) -> QuantizedWeight:
        """A copy of the weight, in the portable layout. It is made only when one of its tensors is read."""
        # Dynamo would trace the model again whenever the state changed its type.
        return _DeferredWeight(self.op, self if torch.compiler.is_dynamo_compiling() else self._state)

    @property
    def bias(self) -> torch.Tensor | None:
        """A copy of the bias."""
        return None if self._bias is None else self._bias.clone()

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        if takes_handles():
            return torch.ops.tilewright.quantized_linear(
                x.detach(), self._handle, self._described, residual if residual is None else residual.detach()
            )
        if torch.compiler.is_dynamo_compiling():
            _bind_while_exporting(self, x.device)
        return self._run(x, residual)

    def _rows(self, ids: torch.Tensor) -> torch.Tensor:
        """Those of the weight, as floats."""
        (chosen, places), n, state = ids.cpu().unique(return_inverse=True), self.op.n, self._state
        if not len(chosen):
            return ids.new_empty((*ids.shape, self.op.k), dtype=getattr(torch, self.op.dtype))
        if not 0 <= chosen[0] <= chosen[-1] < n:
            raise IndexError(f"the embedding has rows 0 to {n - 1}, and no {int(chosen[0 if chosen[0] < 0 else -1])}")
        if isinstance(state, _Bound):
            rows = code_panels.unpack(state.packed, cast(CodePanels, state.kernel.code.layouts["weight"]), chosen)
        else:
            rows = state._rows(chosen)
        return rows.dequantize(self.op.dtype)[places].to(ids.device)

    def _run(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        if gpu.holds(x):
            layer = self._on_gpus.get(x.device) or self._layer_on(x.device)
        elif isinstance(state := self._state, _Bound) and not state.provisional:
            layer = state.layer
        else:
            layer = self._layer_on(None)
        return layer(x) if residual is None else layer(x, residual)

    def extra_repr(self) -> str:
        return str(self.op).partition("(")[2].removesuffix(")")

    def __getstate__(self) -> dict[str, Any]:
        return {
            **vars(self),
            "_state": _portable_copy(self._state),
            "_on_gpus": {},
            "_lacks_kernel": False,
            torch_compat.COMPILED_CALL: None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._renew_handle()
        save_guard.refuse_saving(QuantizedLinear)

    def _renew_handle(self) -> None:
        """In a graph, this tensor stands for the module and its present weight."""
        self._on_gpus: dict[torch.device, Layer] = {}
        self._described, number = json.dumps(self.op.to_dict()), secrets.randbits(63)
        with torch.inference_mode(False):
            self._handle = torch.tensor(number, device="cpu")
        _OWNERS[number] = self

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _layer_on(self, device: torch.device | None) -> Any:
        """For a GPU, or with None for the CPU."""
        if torch_compat.is_recording():  # a tracer sees only its own thread
            with ThreadPoolExecutor(1) as thread:
                return thread.submit(self._layer_on, device).result()
        with _BINDING, torch.device("cpu"):
            if device is None and isinstance(self._state, _Bound):
                if _REHEARSING.get() or not self._state.provisional:
                    return self._state.layer
                self._unbind()
            if device in self._on_gpus:
                return self._on_gpus[device]
            if (kernel := self._kernel("cpu" if device is None else "cuda")) is None:
                return self._in_torch
            if device is None:
                return self._bind(kernel)
            self._on_gpus[device] = BoundKernel(kernel, kernel.code.pack(self._constants(self.weight), device))
            return self._on_gpus[device]

    def _kernel(self, target: str) -> Kernel | None:
        """None if the layer was offered a bundle, and no kernel is to be had there or from its own source."""
        if self._offered is None or self._source["bundle"] is not None:
            return _shared_kernel(self.op, self._source, target)
        if not self._lacks_kernel:
            with contextlib.suppress(NotTuned):
                return load(self.op, bundle=self._offered, threads=self._source["threads"], target=target)
            with contextlib.suppress(Error, ImportError):  # a host that serves bundles may have no compiler
                return load(self.op, **self._source, target=target)
            self._lacks_kernel = True
            warnings.warn(
                f"the bundle {self._offered} has no kernel for {self.op}, which runs outside the compiled model and "
                "so slowly in torch; tune the layer's op, and export it into the bundle",
                stacklevel=1,
            )
        return None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _in_torch(self, *inputs: torch.Tensor) -> torch.Tensor:
        """By the reference of its kernels, which holds no more than a block of the weight in floats."""
        op, names = self.op, [spec.name for spec in self.op.variables]
        given = dlpack.by_name(names, inputs, {})
        views = {spec.name: dlpack.view(given[spec.name], spec, ["cpu", "cuda"]) for spec in op.variables}
        shape = op.output.shape_at(*dlpack.batch_of(views["x"], op.variables[0], op))
        rows: dict[str, Any] = {name: view.reshape(-1, view.shape[-1]).cpu() for name, view in views.items()}
        weight = self._state if isinstance(self._state, QuantizedWeight) else self.weight
        result, _ = QuantizedLinearTensors(op).reference(**rows, **self._constants(weight))
        return result.to(inputs[0].device, getattr(torch, op.out_dtype)).view(shape)

    def _constants(self, weight: QuantizedWeight) -> dict[str, Any]:
        return {"weight": weight} if self._bias is None else {"weight": weight, "bias": self._bias}

    def _bind(self, kernel: Kernel) -> Layer:
        packed = kernel.code.pack(self._constants(cast(QuantizedWeight, self._state)))
        self._state = state = _Bound(
            kernel, packed[0], BoundKernel(kernel, packed), bool(kernel.fallback) and _REHEARSING.get()
        )
        return state.layer

    def _unbind(self) -> QuantizedWeight:
        """Go back to holding the portable weight, and return that."""
        self._state = weight = _portable_copy(self._state) if isinstance(self._state, _Bound) else self._state
        return weight

    def _adopt(self, weight: QuantizedWeight, bias: object, kernel: Kernel | None) -> None:
        """Nothing changes unless all of it is sound."""
        weight = _copied(checked_weight(weight, weight.format, (self.op.n, self.op.k)))
        op = dataclasses.replace(self.op, weight=weight.format)
        if op.bias:
            dtypes = ["int32"] if op.exact else FLOATS
            given = expect("bias", bias, dtypes, (op.n,))
            bias = given.to(getattr(torch, op.out_dtype), copy=True)
            if (bias.isinf() & given.isfinite()).any():
                raise InputError(f"bias is too large for {op.out_dtype}")
        self.op, self._state, self._bias = op, weight, bias if isinstance(bias, torch.Tensor) else None
        self._renew_handle()
        if kernel is not None and kernel.op == op:
            with _BINDING:
                if not isinstance(self._state, _Bound):
                    self._bind(kernel)

    def _saved_state(self) -> dict[str, torch.Tensor]:
        weight = self.weight
        # As a tensor, because safetensors holds nothing else.
        text = json.dumps({"version": STATE_VERSION, "shape": weight.shape, **weight.format.to_dict()})
        described = torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu")
        tensors = {"format": described, **weight.tensors, "bias": self.bias}
        return {name: tensor for name, tensor in tensors.items() if tensor is not None}

    def _load_state(
        self, state: dict[str, Any], prefix: str, missing_keys: list[str], unexpected: list[str], errors: list[str]
    ) -> None:
        given = {name: state[prefix + name] for name in _STATE if prefix + name in state}
        unexpected[:] = [key for key in unexpected if key.removeprefix(prefix) not in given]
        try:
            form, shape = _described(given["format"]) if "format" in given else (self.op.weight, (self.op.n, self.op.k))
            names = ["format", *form.tensors(*shape), *["bias"] * self.op.bias]
            if stray := [name for name in given if name not in names]:
                raise InputError(f"the state has {stray[0]}, and this layer has no place for it")
            missing = [name for name in names if name not in given]
            missing_keys += [prefix + name for name in missing]
            if not missing:
                weight = QuantizedWeight(form, shape, **{name: given[name] for name in form.tensors(*shape)})
                kernel = self._state.kernel if isinstance(self._state, _Bound) else None
                self._adopt(weight, given["bias"] if self.op.bias else None, kernel)
            elif len(missing) < len(names):
                raise InputError(f"it loads whole or not at all, and {', '.join(missing)} is missing")
        except InputError as error:
            errors.append(f"{prefix.rstrip('.') or 'QuantizedLinear'}: {error}")


def _shared_kernel(op: Operator, source: Mapping[str, Any], target: str) -> Kernel:
    """A model has hundreds of equal layers, and picking a default schedule takes a second."""
    if not source["fallback"] or source["bundle"] is not None:
        return load(op, **source, target=target)
    db = path_of("db", "tuning.db" if source["db"] is None else source["db"]).absolute()
    key = (
        op,
        db,
        db.exists() and db.stat().st_mtime_ns,
        targets.here(target),
        source["threads"],
        torch.get_num_threads(),
    )
    if (kernel := _KERNELS.get(key)) is None:
        kernel = _KERNELS[key] = load(op, **source, target=target)
    elif kernel.fallback:
        warnings.warn(kernel.fallback, stacklevel=1)
    return kernel


def takes_handles() -> bool:
    """Whether the caller is traced for a graph of ours, or of torch.compile's."""
    return torch_compat.is_compiling_not_exporting() if torch.compiler.is_dynamo_compiling() else _AS_HANDLES.get()


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """A layer that falls back under it gives no warning, and looks for its kernel again in its next real call."""
    token = _REHEARSING.set(True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*using the default schedule")
            yield
    finally:
        _REHEARSING.reset(token)


@contextlib.contextmanager
def as_handles() -> Iterator[None]:
    """Under it a layer calls `tilewright::quantized_linear`, as it does for torch.compile, and loads no kernel."""
    token = _AS_HANDLES.set(True)
    try:
        yield
    finally:
        _AS_HANDLES.reset(token)


def offer_bundle(modules: Iterable[torch.nn.Module], bundle: Path) -> None:
    """Have the low-bit layers among these look in a compiled model's bundle first, should they run uncompiled."""
    for module in modules:
        if isinstance(module, QuantizedLinear) and module._offered != bundle:
            module._offered, module._lacks_kernel = bundle, False


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _bind_while_exporting(layer: QuantizedLinear, device: torch.device) -> None:
    """Dynamo runs this in place of tracing it, and then finds the layer bound."""
    layer._layer_on(device if device.type == "cuda" else None)


def take_weight(state: dict[str, torch.Tensor], prefix: str) -> QuantizedWeight:
    """The weight of a saved layer. Its tensors leave `state`."""
    form, shape = _described(state.pop(f"{prefix}format", None))
    tensors: Any = {name: state.pop(prefix + name, None) for name in form.tensors(*shape)}
    return QuantizedWeight(form, shape, **tensors)


def owners_in(module: torch.fx.GraphModule, inputs: Sequence[Any]) -> list[QuantizedLinear]:
    """The layers that a graph of Dynamo's calls."""
    given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))
    calls = module.graph.find_nodes(op="call_function", target=torch.ops.tilewright.quantized_linear)
    with torch_compat.untraced():
        return [owner_of(given[call.args[1]]) for call in calls if call.args[1] in given]


def owner_of(handle: torch.Tensor) -> QuantizedLinear:
    if (owner := _OWNERS.get(int(handle))) is None:
        raise Error("this graph was traced from a QuantizedLinear that no longer exists")
    return owner


@torch.library.custom_op("tilewright::quantized_linear", mutates_args=())
def _traced(x: torch.Tensor, handle: torch.Tensor, op: str, residual: torch.Tensor | None) -> torch.Tensor:
    result: torch.Tensor = owner_of(handle)._run(x, residual)
    return result


@_traced.register_fake
def _result(x: torch.Tensor, handle: torch.Tensor, op: str, residual: torch.Tensor | None) -> torch.Tensor:
    output = registry.operator_from(json.loads(op)).output
    return x.new_empty(output.shape_at(*x.shape[:-1]), dtype=getattr(torch, output.dtype))


def _portable_copy(state: QuantizedWeight | _Bound) -> QuantizedWeight:
    if isinstance(state, _Bound):
        return code_panels.unpack(state.packed, cast(CodePanels, state.kernel.code.layouts["weight"]))
    return _copied(state)


def _copied(weight: QuantizedWeight) -> QuantizedWeight:
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in weight.tensors.items()}
    return QuantizedWeight(weight.format, weight.shape, **tensors)


def _described(value: object) -> tuple[WeightFormat, tuple[int, int]]:
    text = bytes(expect("format", value, ["uint8"], ["length"]).tolist())
    try:
        fields = json.loads(text)
        version, (n, k) = fields.pop("version"), fields.pop("shape")
        if version <= STATE_VERSION:
            return WeightFormat(**fields), (int(n), int(k))
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"format does not describe a weight: {error!r}") from None
    raise InputError(f"its state is of version {version}, which needs a newer Tilewright")
