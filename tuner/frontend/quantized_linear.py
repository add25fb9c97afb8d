"""A low-bit linear layer as a torch module."""

from __future__ import annotations

import dataclasses
import json
import os
import secrets
import threading
import weakref
from dataclasses import dataclass
from typing import Any, cast

import torch

from tilewright import ops, torch_compat
from tilewright.errors import Error, InputError
from tilewright.frontend import save_guard
from tilewright.ops import registry
from tilewright.ops.packing import code_panels
from tilewright.ops.quantized_weight import QuantizedWeight, checked_weight
from tilewright.ops.weights.validation import expect
from tilewright.runtime import dlpack, gpu
from tilewright.runtime.kernel import Kernel, Layer
from tilewright.search_space.layouts.code_panels import CodePanels
from tilewright.search_space.operators.base import FLOATS, Dynamic
from tilewright.search_space.operators.weight_formats import WeightFormat
from tilewright.serving.loading import load

STATE_VERSION = 1
_STATE = ("format", "codes", "scales", "zeros", "order", "bias")
_SIZES = Dynamic(1, 16, 128)
_BINDING = threading.Lock()
_OWNERS: weakref.WeakValueDictionary[int, QuantizedLinear] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class _Bound:
    kernel: Kernel
    packed: torch.Tensor
    layer: Layer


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
        """A copy of the weight, in the portable layout."""
        if isinstance(state := self._state, _Bound):
            return code_panels.unpack(state.packed, cast(CodePanels, state.kernel.code.layouts["weight"]))
        return _copied(state)

    @property
    def bias(self) -> torch.Tensor | None:
        """A copy of the bias."""
        return None if self._bias is None else self._bias.clone()

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        if torch_compat.is_compiling_not_exporting():
            return torch.ops.tilewright.quantized_linear(
                x.detach(), self._handle, self._described, residual if residual is None else residual.detach()
            )
        return self._run(x, residual)

    def _run(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> Any:
        if gpu.holds(x):
            layer = self._on_gpus.get(x.device) or self._bind_on(x.device)
        else:
            layer = (state if isinstance(state := self._state, _Bound) else self._bind()).layer
        return layer(x) if residual is None else layer(x, residual)

    def extra_repr(self) -> str:
        return str(self.op).partition("(")[2].removesuffix(")")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_state": self.weight, "_on_gpus": {}, torch_compat.COMPILED_CALL: None}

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
    def _bind(self, kernel: Kernel | None = None) -> _Bound:
        dlpack.refuse_tracing()
        with _BINDING:
            if not isinstance(state := self._state, _Bound):
                kernel = kernel or load(self.op, **self._source)
                constants = {"weight": state} if self._bias is None else {"weight": state, "bias": self._bias}
                packed = kernel.code.pack(constants)
                self._state = state = _Bound(kernel, packed[0], kernel.bind_packed(packed))
            return state

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _bind_on(self, device: torch.device) -> Layer:
        dlpack.refuse_tracing()
        with _BINDING, torch.device("cpu"):
            if device not in self._on_gpus:
                kernel = load(self.op, **self._source, target="cuda")
                constants = {"weight": self.weight, **({} if self._bias is None else {"bias": self._bias})}
                self._on_gpus[device] = kernel.bind_packed(kernel.code.pack(constants, device))
            return self._on_gpus[device]

    def _unbind(self) -> QuantizedWeight:
        """Go back to holding the portable weight, and return that."""
        self._state = weight = self.weight if isinstance(self._state, _Bound) else self._state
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
            self._bind(kernel)

    def _saved_state(self) -> dict[str, torch.Tensor]:
        weight = self.weight
        # As a tensor, because safetensors holds nothing else.
        text = json.dumps({"version": STATE_VERSION, "shape": weight.shape, **dataclasses.asdict(weight.format)})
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


def take_weight(state: dict[str, torch.Tensor], prefix: str) -> QuantizedWeight:
    """The weight of a saved layer. Its tensors leave `state`."""
    form, shape = _described(state.pop(f"{prefix}format", None))
    tensors: Any = {name: state.pop(prefix + name, None) for name in form.tensors(*shape)}
    return QuantizedWeight(form, shape, **tensors)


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
