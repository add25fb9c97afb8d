"""The libraries that a kernel is compared with, each set up at its best."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from tilewright import torch_compat
from tilewright.benchmark import onnx_peers, sparse_peers
from tilewright.benchmark.passes import Pass, Peer, for_each, over, with_inductor
from tilewright.ops import registry
from tilewright.ops.tensors.base import Constants, Tensors
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.linear import Linear
from tilewright.search_space.operators.named import Conv2d
from tilewright.search_space.operators.programs import ProgramOperator
from tilewright.search_space.operators.quantized_linear import QuantizedLinear

# Inductor compiles each copy by itself, in about half a second. Small cold weights need thousands.
_INDUCTOR_LAYERS = 128


def eager(op: Operator, copies: Sequence[Constants], variables: Tensors) -> Pass:
    return over(registry.tensor_side(op).eager_calls(copies, variables))


def inductor(op: Operator, copies: Sequence[Constants], variables: Tensors) -> Pass | None:
    """Compile a program or a linear layer with max-autotune. A layer's copies form one model, which is frozen."""
    if isinstance(op, ProgramOperator) and len(copies) == 1:
        compiled = with_inductor(registry.tensor_side(op).eager_calls(copies, variables)[0], "max-autotune")
        compiled()
        return compiled
    if len(copies) > _INDUCTOR_LAYERS or not isinstance(op, Linear):
        return None
    baseline = registry.tensor_side(op).baseline()

    class Model(torch.nn.Module):
        """Runs the baseline once for each copy of the constants, which it holds as parameters."""

        def __init__(self) -> None:
            super().__init__()
            self.layers: Any = torch.nn.ModuleList(torch.nn.ParameterDict(dict(copy)) for copy in copies)

        def forward(self, inputs: list[dict[str, torch.Tensor]]) -> list[torch.Tensor]:
            return [baseline(**named, **dict(layer.items())) for named, layer in zip(inputs, self.layers, strict=True)]

    # With one input for all copies, freezing would merge them into a single wider layer.
    inputs = [{name: tensor.view_as(tensor) for name, tensor in variables.items()} for _ in copies]
    torch.compiler.reset()
    with torch_compat.inductor_config.patch(freezing=True):
        model = torch.compile(Model().eval(), mode="max-autotune", dynamic=False, fullgraph=True)
        model(inputs)
    return lambda: model(inputs)[-1]


def mkl(op: Operator, copies: Sequence[Constants], variables: Tensors) -> Pass | None:
    """Run a float32 layer with no epilogue on MKL's packed product."""
    if not (
        _is_plain_layer(op) and op.output.dtype == "float32" and torch.backends.mkl.is_available() and not _epilogue(op)
    ):
        return None
    x, pack = variables["x"], torch_compat.mkl_pack
    calls = [(x, pack(c["weight"], len(x)), c["weight"], c.get("bias"), len(x)) for c in copies]
    return for_each(torch_compat.mkl_linear.default, calls)


def onednn(op: Operator, copies: Sequence[Constants], variables: Tensors) -> Pass | None:
    """Run a linear layer or a convolution on oneDNN, with packed weights and a fused activation."""
    # For each of our epilogues, oneDNN's name of the activation and of its algorithm.
    fused = {"": ("none", ""), "relu": ("relu", ""), "silu": ("swish", "")}
    fused |= {"gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "tanh")}
    if not (
        (_is_plain_layer(op) or isinstance(op, Conv2d))
        and _epilogue(op) in fused
        and torch.backends.mkldnn.is_available()
    ):
        return None
    halves = {"bfloat16": torch_compat.onednn_has_bfloat16, "float16": torch_compat.onednn_has_float16}
    if op.output.dtype in halves and not halves[op.output.dtype]():
        return None
    if isinstance(op, Conv2d):
        return _onednn_conv(op, copies, variables["x"], *fused[_epilogue(op)])
    x, pack, (name, algorithm) = variables["x"], torch_compat.onednn_pack_linear, fused[_epilogue(op)]
    calls: list[Sequence[object]] = [(x, pack(c["weight"], len(x)), c.get("bias"), name, [], algorithm) for c in copies]
    return for_each(torch_compat.onednn_linear.default, calls)


def _onednn_conv(op: Conv2d, copies: Sequence[Constants], x: torch.Tensor, name: str, algorithm: str) -> Pass:
    """Run a convolution on oneDNN. With a packed weight its result is channels-last, whatever the layout of x."""
    settings = list(op.padding), list(op.stride), list(op.dilation), op.groups
    weights = (c["weight"].contiguous(memory_format=torch.channels_last) for c in copies)
    packed = [torch_compat.onednn_pack_convolution(weight, *settings, list(x.shape)) for weight in weights]
    calls: list[Sequence[object]] = [
        (x, w, c.get("bias"), *settings, name, [], algorithm) for w, c in zip(packed, copies, strict=True)
    ]
    return for_each(torch_compat.onednn_convolution.default, calls)


def onnx_runtime(op: Operator, copies: Sequence[Constants], variables: Tensors) -> Pass | None:
    if isinstance(op, QuantizedLinear):
        return onnx_peers.n_bits(op, copies, variables)
    return onnx_peers.dense(op, copies, variables) if _is_plain_layer(op) else None


def fbgemm(op: Operator, copies: Sequence[Constants], variables: Tensors) -> Pass | None:
    """Run an 8-bit layer on torch's dynamic quantisation, which has one scale for each channel and one for all of x."""
    usable = onnx_peers.is_8_bit(op) and op.output.dtype == op.variables[0].dtype == "float32"
    if not (usable and _epilogue(op) in ("", "relu") and "fbgemm" in torch.backends.quantized.supported_engines):
        return None
    engine, torch.backends.quantized.engine, calls = torch.backends.quantized.engine, "fbgemm", []
    with warnings.catch_warnings(action="ignore"):  # quantised tensors are deprecated
        for copy in copies:
            values, scales = onnx_peers.per_channel(copy["weight"])
            weight = torch_compat.per_channel_quantized(values, scales.double(), scales.long() * 0, 0)
            # Without VNNI its sums saturate unless x keeps to 7 bits.
            packed = torch.ops.quantized.linear_prepack(weight, copy.get("bias"))
            calls.append((variables["x"], packed, not torch_compat.has_vnni()))
    torch.backends.quantized.engine = engine
    return for_each(
        (torch.ops.quantized.linear_relu_dynamic if _epilogue(op) else torch.ops.quantized.linear_dynamic).default,
        calls,
    )


PEERS: dict[str, Peer] = {
    "torch": eager,
    "mkl": mkl,
    "onednn": onednn,
    "onnxruntime": onnx_runtime,
    "inductor": inductor,
    "fbgemm": fbgemm,
    "onnxruntime_dynamic": onnx_peers.dynamic,
    "torch_bsr": sparse_peers.blocks,
    "torch_dense": sparse_peers.dense,
    "scipy": sparse_peers.scipy,
}


def _is_plain_layer(op: Operator) -> bool:
    """Tell whether the operator is a layer as `torch.nn.Linear` has it, perhaps with an epilogue."""
    return isinstance(op, Linear) and op.plain and 0 not in (op.m, op.n, op.k)


def _epilogue(op: Operator) -> str:
    return str(op.to_dict().get("epilogue", ""))
