"""The libraries that a kernel is compared with, each set up at its best.

A peer is given several copies of the constants, and returns a call that makes one pass over all of
them, as a model would. Weights are packed beforehand. The call returns its last result.
"""

from __future__ import annotations

import functools
import importlib.util
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilewright.ops import registry
from tilewright.ops.family import Tensors
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.linear import Linear

Pass = Callable[[], Any]
Peer = Callable[[Operator, Sequence[Tensors], Tensors], Pass | None]  # None: it cannot run this operator

# Inductor compiles each copy by itself, in about half a second. Small cold weights need thousands.
_INDUCTOR_LAYERS = 128


def over(calls: Sequence[Callable[..., Any]], *arguments: Any) -> Pass:
    def run() -> Any:
        for call in calls[:-1]:
            call(*arguments)
        return calls[-1](*arguments)

    return run


def eager(op: Operator, copies: Sequence[Tensors], variables: Tensors) -> Pass:
    baseline = registry.tensor_side(op).baseline()
    if _plain(op) and not _step(op):
        return _each(torch.nn.functional.linear, [(variables["x"], c["weight"], c.get("bias")) for c in copies])
    return over([lambda c=c: baseline(**variables, **c) for c in copies])


def inductor(op: Operator, copies: Sequence[Tensors], variables: Tensors) -> Pass | None:
    if len(copies) > _INDUCTOR_LAYERS:
        return None
    baseline = registry.tensor_side(op).baseline()

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.layers: Any = torch.nn.ModuleList(torch.nn.ParameterDict(dict(copy)) for copy in copies)

        def forward(self, inputs: list[dict[str, torch.Tensor]]) -> list[torch.Tensor]:
            return [baseline(**given, **dict(layer.items())) for given, layer in zip(inputs, self.layers, strict=True)]

    # With one input for all copies, freezing would merge them into a single wider layer.
    inputs = [{name: tensor.view_as(tensor) for name, tensor in variables.items()} for _ in copies]
    torch.compiler.reset()
    with torch._inductor.config.patch(freezing=True):
        model = torch.compile(Model().eval(), mode="max-autotune", dynamic=False, fullgraph=True)
        model(inputs)
    return lambda: model(inputs)[-1]


def mkl(op: Operator, copies: Sequence[Tensors], variables: Tensors) -> Pass | None:
    if not (_plain(op) and op.output.dtype == "float32" and torch.backends.mkl.is_available() and not _step(op)):
        return None
    x, pack = variables["x"], torch.ops.mkl._mkl_reorder_linear_weight
    calls = [(x, pack(c["weight"], len(x)), c["weight"], c.get("bias"), len(x)) for c in copies]
    return _each(torch.ops.mkl._mkl_linear.default, calls)


def onednn(op: Operator, copies: Sequence[Tensors], variables: Tensors) -> Pass | None:
    fused = {"": ("none", ""), "relu": ("relu", ""), "silu": ("swish", "")}
    fused |= {"gelu": ("gelu", "none"), "gelu_tanh": ("gelu", "tanh")}
    halves = {"bfloat16": "_is_mkldnn_bf16_supported", "float16": "_is_mkldnn_fp16_supported"}
    if not (_plain(op) and _step(op) in fused and torch.backends.mkldnn.is_available()):
        return None
    if op.output.dtype in halves and not getattr(torch.ops.mkldnn, halves[op.output.dtype])():
        return None
    x, pack, (name, algorithm) = variables["x"], torch.ops.mkldnn._reorder_linear_weight, fused[_step(op)]
    calls: list[Any] = [(x, pack(c["weight"], len(x)), c.get("bias"), name, [], algorithm) for c in copies]
    return _each(torch.ops.mkldnn._linear_pointwise.default, calls)


def onnx_runtime(op: Operator, copies: Sequence[Tensors], variables: Tensors) -> Pass | None:
    nodes: dict[str, Any] = {"": None, "relu": ("Relu", {}), "gelu": ("Gelu", {})}
    nodes["gelu_tanh"] = ("Gelu", {"approximate": "tanh"})
    installed = all(importlib.util.find_spec(name) for name in ("onnx", "onnxruntime"))
    if not (installed and _plain(op) and op.output.dtype == "float32" and _step(op) in nodes):
        return None
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    x = variables["x"].numpy()
    # It runs the layers in an order of its own, so the last has its own output.
    y, others = (torch.empty(op.output.shape_at(len(x))).numpy() for _ in range(2))
    graph = helper.make_graph([], "layers", [], [])
    for i, copy in enumerate(copies):
        graph.input.append(helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, x.shape))
        graph.output.append(helper.make_tensor_value_info(f"y{i}", TensorProto.FLOAT, y.shape))
        graph.initializer.extend(numpy_helper.from_array(t.t().numpy(), f"{name}{i}") for name, t in copy.items())
        operands, product = [f"x{i}", *(f"{name}{i}" for name in copy)], f"{'z' if _step(op) else 'y'}{i}"
        graph.node.append(helper.make_node("Gemm" if "bias" in copy else "MatMul", operands, [product]))
        if activation := nodes[_step(op)]:
            graph.node.append(helper.make_node(activation[0], [product], [f"y{i}"], **activation[1]))
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads stay awake from call to call, and are asleep before the next contestant is timed.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    for i in range(len(copies)):
        binding.bind_cpu_input(f"x{i}", x)
        binding.bind_output(f"y{i}", "cpu", 0, y.dtype, y.shape, (y if i == len(copies) - 1 else others).ctypes.data)

    def run(outputs: Any = (others, y)) -> Any:  # the binding does not keep them alive
        session.run_with_iobinding(binding)
        return outputs[-1]

    return run


PEERS: dict[str, Peer] = {
    "torch": eager,
    "mkl": mkl,
    "onednn": onednn,
    "onnxruntime": onnx_runtime,
    "inductor": inductor,
}


def _each(function: Callable[..., Any], argument_lists: Sequence[Sequence[Any]]) -> Pass:
    return over([functools.partial(function, *arguments) for arguments in argument_lists])


def _plain(op: Operator) -> bool:
    """Whether it is a layer as `torch.nn.Linear` has it, perhaps with an epilogue."""
    if not isinstance(op, Linear) or 0 in (op.m, op.n, op.k):
        return False
    return op.alpha == op.beta == 1 and op.weight_layout == "nk" and not op.transpose_output


def _step(op: Operator) -> str:
    return str(op.to_dict().get("epilogue", ""))
