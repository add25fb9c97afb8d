"""Shows a graph and its steps to a person."""

from __future__ import annotations

import operator

import torch
from torch.fx import Node

from tilewright import torch_compat
from tilewright.graph.facts import module_of, tensor_of, value
from tilewright.graph.fake_tensors import expression, hint, is_dense, is_plain, is_size, operand
from tilewright.graph.groups import Group
from tilewright.graph.layers import ImageLayer, Layer
from tilewright.graph.model_graph import ModelGraph
from tilewright.graph.sparse.steps import SparseStep
from tilewright.ops.aten.tracing import memory_order
from tilewright.ops.codes import STORAGE_DTYPE
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.epilogue import WithEpilogue

_LONGEST_TUPLE = 3  # A longer tuple of equal types is spelled by their count.


def description(node: Node) -> str:
    """Say what a step computes, at the sizes that were traced."""
    target = node.target
    if isinstance(target, Layer):
        return str(target.at(*map(hint, target.sizes(tensor_of(operand(node))))))
    if isinstance(target, SparseStep):
        return str(target.op or f"sparse {target.name}")
    if isinstance(target, Group):
        return f"group({target.text})"
    return str(target) if isinstance(target, torch_compat.OperatorBase) else getattr(target, "__name__", str(target))


def operator_name(node: Node) -> str:
    """Name a node's operator and what was fused into it, as in "conv2d[bias,batch_norm,relu]" or "group[mul,add]"."""
    target = node.target
    if isinstance(target, Group):
        return f"group[{target.text}]"
    if isinstance(target, SparseStep):
        if target.op is None:
            return f"sparse.{target.name}"
        op: Operator = target.op
    elif isinstance(target, Layer):
        op = target.op
    else:
        return description(node).removesuffix(".default")
    fused = []
    if isinstance(op, WithEpilogue):
        if op.bias:
            fused.append("bias")
        if isinstance(target, ImageLayer) and target.norm:
            fused.append("batch_norm")
        fused += op.steps
    return f"{op.family}[{','.join(fused)}]" if fused else op.family


def graph_lines(graph: ModelGraph) -> list[str]:
    """Spell a graph with one line for each node, in the form "name: type = operator(operands)  # module".

    The symbolic sizes and the inputs come first. A node that only computes a size has no line, since its formula is
    written wherever it is used.
    """
    return _GraphPrinter(graph).lines()


class _GraphPrinter:
    """Spells the nodes of one graph. It names inputs as the graph does, and symbolic sizes s0, s1 and so on."""

    def __init__(self, graph: ModelGraph) -> None:
        self._graph = graph
        self._input_names = dict(zip(graph.placeholders, (entry.name for entry in graph.inputs), strict=True))
        self._symbols = graph.symbols
        # torch numbers its symbols by a hash, which is hard to read and differs between graphs.
        self._short_symbols = {symbol: type(symbol)(f"s{number}") for number, symbol in enumerate(self._symbols)}

    def lines(self) -> list[str]:
        """Return the lines of the sizes, the inputs, the calls and the outputs."""
        lines = []
        for symbol, read in self._symbols.items():
            name = self._graph.inputs[read.input].name
            source = f"{name}.{read.field}[{read.axis}]" if read.field else name
            lines.append(f"size {self._short_symbols[symbol]} = {source}")
        for node, entry in zip(self._graph.placeholders, self._graph.inputs, strict=True):
            if not is_size(node):
                lines.append(f"{entry.kind.value} {entry.name}: {self._type(value(node))}")
        for node in self._graph.nodes:
            if node.op in ("call_function", "get_attr") and not is_size(node):
                line = f"{node.name}: {self._type(value(node))} = {self._call(node)}"
                lines.append(f"{line}  # {module_of(node)}" if module_of(node) else line)
        lines.append(f"return {', '.join(map(self._argument, self._graph.outputs))}")
        return lines

    def _call(self, node: Node) -> str:
        """Return the text of the call that a node makes."""
        target = node.target
        if isinstance(target, str):
            return "literal"
        if target is operator.getitem:
            return f"{self._argument(node.args[0])}[{node.args[1]}]"
        arguments = list(map(self._argument, node.args))
        arguments += [f"{name}={self._argument(argument)}" for name, argument in node.kwargs.items()]
        if isinstance(target, Layer):
            weights = " | ".join(self._graph.inputs[part.weight.position].name for part in target.parts)
            arguments.append(f"weight={weights}")
        return f"{operator_name(node)}({', '.join(arguments)})"

    def _argument(self, argument: object) -> str:
        if isinstance(argument, Node):
            if is_size(argument):
                return self._size(value(argument))
            return self._input_names.get(argument, argument.name)
        if isinstance(argument, list | tuple):
            return f"[{', '.join(map(self._argument, argument))}]"
        return repr(argument) if isinstance(argument, str) else str(argument).removeprefix("torch.")

    def _type(self, result: object) -> str:
        """Spell a dtype and a shape. A tensor that is not row-major also gets the order of its axes, or "strided"."""
        if isinstance(result, list | tuple):
            items = list(map(self._type, result))
            if len(items) > _LONGEST_TUPLE and len(set(items)) == 1:
                return f"({len(items)} of {items[0]})"
            return f"({', '.join(items)})"
        if not isinstance(result, torch.Tensor):
            return str(result)
        dtype = "codes" if result.dtype == STORAGE_DTYPE else dtype_of(result.dtype)
        text = f"{dtype}[{', '.join(map(self._size, result.shape))}]"
        if not is_plain(result) or is_dense(result):
            return text
        order = memory_order(result)
        return f"{text} order {''.join(map(str, order))}" if is_dense(result, order) else f"{text} strided"

    def _size(self, extent: int | torch.SymInt) -> str:
        formula = expression(extent)
        return str(formula if isinstance(formula, int) else formula.xreplace(self._short_symbols))
