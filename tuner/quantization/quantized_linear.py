"""A low-bit linear layer as a torch module."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from tilewright import ops, torch_compat
from tilewright.errors import InputError
from tilewright.graph.low_bit import operators as graph_operators
from tilewright.ops.quantized_weight import QuantizedWeight, checked_weight
from tilewright.ops.weights.validation import expect
from tilewright.quantization.weight_copies import WEIGHT_TENSORS, WeightCopy
from tilewright.search_space.specs import FLOATS, Dynamic
from tilewright.search_space.weight_formats import WeightFormat
from tilewright.serving.low_bit_weight import LoadOptions, LowBitWeight, copy_of
from tilewright.transformers_compat import RefusesSavePretrained

STATE_VERSION = 1
_STATE_KEYS = ("format", *WEIGHT_TENSORS, "bias")
_SIZES = Dynamic(1, 16, 128)


class QuantizedLinear(RefusesSavePretrained, torch_compat.OwnState, torch.nn.Module):
    """A layer that computes y = epilogue(x·Wᵀ + bias) with a low-bit W, for inference.

    Tune its `op` before the first call, which loads the kernel and packs the weight. From then on the layer holds the
    packed weight alone. An input on a GPU gets a packed copy there. The state dict has the portable layout, whichever
    kernel the layer runs on.

    Args:
        weight, bias: The layer keeps copies of these.
        m, activations, dtype, out_dtype, epilogue: These are the options of `tilewright.ops.quantized_linear`.
        db, bundle, threads, fallback: These are the options of `tilewright.load`.

    Attributes:
        low_bit_weight: The weight with its kernels. Loading a state dict replaces it.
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
        self.op = ops.quantized_linear(
            m,
            *weight.shape,
            weight.format,
            bias=bias is not None,
            epilogue=epilogue,
            activations=activations,
            dtype=dtype,
            out_dtype=out_dtype,
        )
        weight = self._checked_weight(weight)
        self._bias = None if bias is None else self._checked_bias(bias)
        self._hold(weight, LoadOptions(db=db, bundle=bundle, threads=threads, fallback=fallback), None)

    @property
    def weight(self) -> QuantizedWeight:
        """Return a read-only copy of the weight, in the portable layout."""
        return WeightCopy(self.low_bit_weight)

    @property
    def bias(self) -> torch.Tensor | None:
        """Return the bias itself. Later calls follow any write to it."""
        return self._bias

    def forward(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        if graph_operators.traces_nodes():
            residual = None if residual is None else residual.detach()
            result: torch.Tensor = torch.ops.tilewright.quantized_linear(
                x.detach(), self._carrier, self._weight_type, self._bias, residual
            )
            return result
        if torch.compiler.is_dynamo_compiling():
            _bind_while_exporting(self, x.device)
        return self.low_bit_weight.linear(x, self._bias, residual)

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        """Return the weight's rows with these numbers as floats, as an embedding does."""
        if graph_operators.traces_nodes():
            result: torch.Tensor = graph_operators.ROWS(ids.long(), self._carrier, self._weight_type)
            return result
        return self.low_bit_weight.rows(ids)

    def extra_repr(self) -> str:
        return str(self.op).partition("(")[2].removesuffix(")")

    def __getstate__(self) -> dict[str, Any]:
        weight = self.low_bit_weight
        state = {name: item for name, item in vars(self).items() if name not in ("low_bit_weight", "_carrier")}
        return state | {
            "_state": weight.portable_copy(),
            "_source": weight.options,
            "_offered": weight.offered_bundle,
            torch_compat.COMPILED_CALL: None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        state = dict(state)
        weight, options, offered_bundle = state.pop("_state"), state.pop("_source"), state.pop("_offered", None)
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        if self._bias is not None:
            with torch.inference_mode(False):  # Like the weight, the bias is this layer's own, also in a shallow copy.
                self._bias = self._bias.to("cpu", copy=True)
        self._hold(weight, options, offered_bundle)

    def _hold(self, weight: QuantizedWeight, options: LoadOptions, offered_bundle: Path | None) -> None:
        """Make a checked weight the layer's own. Compiled graphs notice that its carrier is another tensor."""
        self.op = dataclasses.replace(self.op, weight=weight.format)
        self.low_bit_weight = LowBitWeight(self.op, weight, options)
        self.low_bit_weight.offered_bundle = offered_bundle
        self._carrier = graph_operators.carrier_of(self.low_bit_weight)
        self._weight_type = graph_operators.type_of(self.op)

    def _checked_weight(self, weight: QuantizedWeight) -> QuantizedWeight:
        return copy_of(checked_weight(weight, weight.format, (self.op.n, self.op.k)))

    def _checked_bias(self, bias: object) -> torch.Tensor:
        """Return a copy of the bias in the layer's output dtype."""
        original = expect("bias", bias, ["int32"] if self.op.exact else FLOATS, (self.op.n,))
        with torch.inference_mode(False):  # it can then be written to in any mode
            converted = torch.empty(self.op.n, dtype=getattr(torch, self.op.out_dtype), device="cpu").copy_(original)
        if (converted.isinf() & original.isfinite()).any():
            raise InputError(f"bias is too large for {self.op.out_dtype}")
        return converted

    def _saved_state(self) -> dict[str, torch.Tensor]:
        weight = self.low_bit_weight.portable_copy()
        # The format is stored as a tensor of bytes, because safetensors holds nothing else.
        text = json.dumps({"version": STATE_VERSION, "shape": weight.shape, **weight.format.to_dict()})
        state = {"format": torch.tensor(list(text.encode()), dtype=torch.uint8, device="cpu"), **weight.tensors}
        if self._bias is not None:
            state["bias"] = self._bias.clone()
        return state

    def _load_state(
        self, state: dict[str, Any], prefix: str, missing_keys: list[str], unexpected: list[str], errors: list[str]
    ) -> None:
        """Load this layer's entries of a state dict, and report faults in the lists that torch passes."""
        stored = {name: state[prefix + name] for name in _STATE_KEYS if prefix + name in state}
        unexpected[:] = [key for key in unexpected if key.removeprefix(prefix) not in stored]
        try:
            form, shape = self.op.weight, (self.op.n, self.op.k)
            if "format" in stored:
                form, shape = _parse_format(stored["format"])
            names = ["format", *form.tensors(*shape)]
            if self.op.bias:
                names.append("bias")
            if stray := [name for name in stored if name not in names]:
                raise InputError(f"the state has {stray[0]}, and this layer has no place for it")
            missing = [name for name in names if name not in stored]
            missing_keys += [prefix + name for name in missing]
            if not missing:
                weight = QuantizedWeight(form, shape, **{name: stored[name] for name in form.tensors(*shape)})
                self._replace(weight, stored.get("bias"))
            elif len(missing) < len(names):
                raise InputError(f"it loads whole or not at all, and {', '.join(missing)} is missing")
        except InputError as error:
            errors.append(f"{prefix.rstrip('.') or 'QuantizedLinear'}: {error}")

    def _replace(self, weight: QuantizedWeight, bias: object) -> None:
        """Take another weight and bias, and keep the kernel if it fits. Nothing changes unless both are sound."""
        weight = self._checked_weight(weight)
        op = dataclasses.replace(self.op, weight=weight.format)  # it refuses a format that the inputs do not go with
        if self._bias is not None:
            self._bias.data = self._checked_bias(bias)  # An exported program keeps the old memory with the old weight.
        previous = self.low_bit_weight
        self._hold(weight, previous.options, previous.offered_bundle)
        if previous.kernel is not None and previous.kernel.op == op:
            self.low_bit_weight.pack_for(previous.kernel, self._bias)


def offer_bundle(modules: Iterable[torch.nn.Module], bundle: Path) -> None:
    """Have the low-bit layers among these look in a compiled model's bundle first, should they run uncompiled."""
    for module in modules:
        if isinstance(module, QuantizedLinear):
            module.low_bit_weight.offer(bundle)


def take_weight(state: dict[str, torch.Tensor], prefix: str) -> QuantizedWeight:
    """Remove the weight of a saved layer from a state dict, and return it."""
    form, shape = _parse_format(state.pop(f"{prefix}format", None))
    tensors: dict[str, Any] = {name: state.pop(prefix + name, None) for name in form.tensors(*shape)}
    return QuantizedWeight(form, shape, **tensors)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _bind_while_exporting(layer: QuantizedLinear, device: torch.device) -> None:
    """Load the layer's kernel. Dynamo runs this function instead of tracing it, and then finds the layer bound."""
    layer.low_bit_weight.bind(device if device.type == "cuda" else None, layer.bias)


def _parse_format(value: object) -> tuple[WeightFormat, tuple[int, int]]:
    """Return the format and the shape that a state dict's `format` tensor describes."""
    text = bytes(expect("format", value, ["uint8"], ["length"]).tolist())
    try:
        fields = json.loads(text)
        version, (n, k) = fields.pop("version"), fields.pop("shape")
        if version <= STATE_VERSION:
            return WeightFormat(**fields), (int(n), int(k))
    except (AttributeError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"format does not describe a weight: {error!r}") from None
    raise InputError(f"its state is of version {version}, which needs a newer Tilewright")
