"""ONNX Runtime as a peer. One graph holds all the copies of a layer."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F

from tilewright import torch_compat
from tilewright.benchmark.passes import Pass
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.ops.tensors.base import Constants, Tensors
from tilewright.ops.weights.bits import pack_bits
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.quantized_linear import QuantizedLinear

_CONTRIBUTED = "com.microsoft"
# For each of our epilogues, the ONNX operator and its attributes.
_ACTIVATIONS: dict[str, tuple[str, dict[str, str]] | None] = {
    "": None,
    "relu": ("Relu", {}),
    "gelu": ("Gelu", {}),
    "gelu_tanh": ("Gelu", {"approximate": "tanh"}),
}


@dataclass(frozen=True)
class OnnxNode:
    """The ONNX node of a layer's product. Its operands are x and then `constants`, where None leaves one out."""

    kind: str
    constants: Sequence[torch.Tensor | None]
    attributes: Mapping[str, int | str] = field(default_factory=dict)


def dense(op: Operator, copies: Sequence[Constants], variables: Tensors) -> Pass | None:
    nodes = [OnnxNode("Gemm" if "bias" in copy else "MatMul", [t.t() for t in copy.values()]) for copy in copies]
    return _session(op, nodes, variables)


def n_bits(op: QuantizedLinear, copies: Sequence[Constants], variables: Tensors) -> Pass | None:
    """Run a low-bit layer as `MatMulNBits`, on the same codes, scales and zeros, with the same kind of arithmetic."""
    form, bits = op.weight, op.weight.codes.bits
    size = form.group_size or 128
    if not (form.codes.integer and bits in (2, 4, 8) and form.zeros in ("none", "quantized")):
        return None
    if form.act_order or form.subgroup_size or form.scales == "none" or size not in (16, 32, 64, 128, 256):
        return None
    blocks = -(-op.k // size)

    def node(weight: QuantizedWeight, bias: torch.Tensor | None = None) -> OnnxNode:
        """Return the MatMulNBits node for a weight, with its codes padded to whole blocks and its zeros packed."""
        assert weight.scales is not None
        codes = F.pad(weight.codes, (0, blocks * size * bits // 8 - weight.codes.shape[1])).view(op.n, blocks, -1)
        zeros = weight.zeros
        if zeros is None and form.codes.offset != 2 ** (bits - 1):
            zeros = torch.full((1, 1), form.codes.offset, dtype=torch.uint8)
        packed = None if zeros is None else pack_bits(zeros.expand(op.n, blocks), bits)
        level = 4 if op.activations == "int8" else 1
        attributes = {"K": op.k, "N": op.n, "bits": bits, "block_size": size, "accuracy_level": level}
        operands = [codes, weight.scales.float().expand(op.n, blocks), packed, None, bias]
        return OnnxNode("MatMulNBits", operands, {"domain": _CONTRIBUTED, **attributes})

    return _session(op, [node(**copy) for copy in copies], variables)


def dynamic(op: Operator, copies: Sequence[Constants], variables: Tensors) -> Pass | None:
    """Run an 8-bit layer as `DynamicQuantizeMatMul`, which has one scale for each channel and one for all of x."""
    if not is_8_bit(op):
        return None
    # On x86 without VNNI its sums saturate unless the weight keeps to 7 bits, which is no slower.
    largest = 63 if torch_compat.has_avx2() and not torch_compat.has_vnni() else 127

    def node(weight: QuantizedWeight, bias: torch.Tensor | None = None) -> OnnxNode:
        values, scales = per_channel(weight, largest)
        return OnnxNode("DynamicQuantizeMatMul", [values.T, scales, None, bias], {"domain": _CONTRIBUTED})

    return _session(op, [node(**copy) for copy in copies], variables)


def is_8_bit(op: Operator) -> bool:
    return isinstance(op, QuantizedLinear) and op.weight.codes.bits == 8 and op.activations == "int8"


def per_channel(weight: QuantizedWeight, largest: int = 127) -> tuple[torch.Tensor, torch.Tensor]:
    """Round the weight again to int8 values with one scale for each channel, for peers that have no groups."""
    values = weight.dequantize()
    scales = values.abs().amax(1).clamp(min=1e-30) / largest
    return values.div_(scales[:, None]).round_().to(torch.int8), scales


def _session(op: Operator, nodes: Sequence[OnnxNode], variables: Tensors) -> Pass | None:
    """Return a pass that runs one session with all the nodes, each followed by the operator's activation."""
    step = op.to_dict().get("epilogue", "")
    installed = all(importlib.util.find_spec(name) for name in ("onnx", "onnxruntime"))
    if not (installed and op.output.dtype == op.variables[0].dtype == "float32" and step in _ACTIVATIONS):
        return None
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from onnx import TensorProto, helper, numpy_helper

    x = variables["x"].numpy()
    # It runs the layers in an order of its own, so the last has its own output.
    y, others = (torch.empty(op.output.shape_at(len(x))).numpy() for _ in range(2))
    graph = helper.make_graph([], "layers", [], [])
    for i, node in enumerate(nodes):
        graph.input.append(helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, x.shape))
        graph.output.append(helper.make_tensor_value_info(f"y{i}", TensorProto.FLOAT, y.shape))
        named = {f"c{i}_{index}": tensor for index, tensor in enumerate(node.constants)}
        graph.initializer.extend(numpy_helper.from_array(t.numpy(), name) for name, t in named.items() if t is not None)
        operands = [f"x{i}", *("" if t is None else name for name, t in named.items())]
        product = f"product{i}" if step else f"y{i}"
        while not operands[-1]:
            operands.pop()
        graph.node.append(helper.make_node(node.kind, operands, [product], **node.attributes))
        if activation := _ACTIVATIONS[step]:
            graph.node.append(helper.make_node(activation[0], [product], [f"y{i}"], **activation[1]))
    opsets = [helper.make_opsetid("", 20), helper.make_opsetid(_CONTRIBUTED, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=9)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Its threads stay awake from call to call, and are asleep before the next contestant is timed.
    options.add_session_config_entry("session.intra_op.spin_duration_us", "1000")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    binding = session.io_binding()
    for i in range(len(nodes)):
        binding.bind_cpu_input(f"x{i}", x)
        binding.bind_output(f"y{i}", "cpu", 0, y.dtype, y.shape, (y if i == len(nodes) - 1 else others).ctypes.data)

    def run(outputs: Sequence[object] = (others, y)) -> object:  # the binding does not keep them alive
        session.run_with_iobinding(binding)
        return outputs[-1]

    return run
