"""Infers which nodes of a traced graph are sparse, and gives each sparse step its operator.

Tracing puts a dense fake tensor in the place of each sparse one. Only an example can show what is sparse after all,
since torch has a sparse form of few operators, and since a kernel is tuned for a pattern. So this follows the graph
from its sparse inputs, and computes those of the example's values that it needs.
"""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Mapping
from typing import Any

import torch
from torch.fx import GraphModule, Node, map_arg

from tilewright import ops, torch_compat
from tilewright.graph.editing import call_with, inserted
from tilewright.graph.facts import set_value, tensor_of, value
from tilewright.graph.fake_tensors import RESHAPES, aten, depends_on_data, hint, is_size, operand, operands_of, same
from tilewright.graph.sparse import products
from tilewright.graph.sparse.rules import PRODUCTS, rule_for
from tilewright.graph.sparse.steps import Declined, Operand, Runner, SparseStep, SparseValue
from tilewright.ops.sparse.matrix import Matrix
from tilewright.search_space.specs import Dynamic
from tilewright.torch_compat import pytree

_SCALINGS = (aten.mul.Tensor, aten.div.Tensor, aten.mul.Scalar, aten.div.Scalar)


def infer_sparsity(module: GraphModule, examples: Mapping[Node, Operand], steady: frozenset[Node]) -> None:
    """Make each node that takes or gives a sparse tensor a `SparseStep`, and give sparse nodes a `SparseValue`.

    An operator that has neither a rule nor a sparse form in torch stays as it is, and reads a dense copy.

    Args:
        module: The traced graph. Calls that make sparse tensors are `SparseStep`s already, with no type.
        examples: The value of each input in the example call.
        steady: The sparse inputs that seldom change.
    """
    inference = _Inference(module, examples)
    with torch.random.fork_rng(devices=[]):
        for node in list(module.graph.nodes):
            if node.op == "call_function":
                inference.visit(node)
            elif isinstance(example := examples.get(node), Matrix):
                inference.mark_sparse(node, SparseValue(example.shape, example.dtype, node in steady))
    module.graph.eliminate_dead_code()


def is_sparse_node(node: object) -> bool:
    """Tell whether an argument is a node that gives a sparse tensor."""
    return isinstance(node, Node) and isinstance(value(node), SparseValue)


class _Inference:
    """Visits a graph's nodes in order."""

    def __init__(self, module: GraphModule, examples: Mapping[Node, Operand]) -> None:
        self._module = module
        self._examples: dict[Node, object] = dict(examples)
        self._stand_ins: dict[Node, torch.Tensor] = {}  # the dense fake tensor that each sparse node was traced as
        self._dense_copies: dict[Node, Node] = {}

    def mark_sparse(self, node: Node, sparse_type: SparseValue) -> None:
        self._stand_ins[node] = tensor_of(node)
        set_value(node, sparse_type)

    def visit(self, node: Node) -> None:
        """Infer the type of a call whose operands have theirs, and make it a step if anything about it is sparse."""
        if node.target is operator.getitem:
            if isinstance(operand(node).target, SparseStep):
                self._type_result(node)
            return
        function = node.target.function if isinstance(node.target, SparseStep) else node.target
        assert callable(function)
        if not any(map(is_sparse_node, node.all_input_nodes)):
            if function is aten.to_dense.default:
                node.target = aten.clone.default
            elif function is aten.matmul.default:
                are_matrices = all(tensor_of(source).ndim == 2 for source in operands_of(node))
                node.target = aten.mm.default if are_matrices else function
            elif isinstance(node.target, SparseStep):
                self._type_by_example(node, node.target)
        elif _writes_into_copy(function):
            self._read_dense_copies(node)
        elif any(depends_on_data(self._stand_ins.get(source, value(source))) for source in node.all_input_nodes):
            self._type_by_example(node, SparseStep(function))  # A kernel is made for fixed shapes.
        elif not (self._match_spmm(node, function) or self._fuse_sampled_product(node)):
            self._type_by_example(node, SparseStep(function, rule_for(function)))

    def _type_by_example(self, node: Node, step: SparseStep) -> None:
        """Run a step on the example, which shows its operator and whether its result is sparse."""
        runner = Runner(step, None)
        args, kwargs = map_arg(node.args, self._example), map_arg(node.kwargs, self._example)
        try:
            result = runner.without_dense_copies(*args, **kwargs)
        except Declined:
            # An ATen operator that no kernel can serve joins the dense work. Any other step makes its own copies.
            if runner.op is None and step.function is node.target:
                self._read_dense_copies(node)
                return
            result = runner(*args, **kwargs)
        gives_sparse = isinstance(result, Matrix) if isinstance(result, Operand) else None
        node.target = dataclasses.replace(step, op=runner.op, gives_sparse=gives_sparse)
        self._examples[node] = result
        self._type_result(node)

    def _type_result(self, node: Node) -> None:
        result = self._example(node)
        if isinstance(result, Matrix):
            self.mark_sparse(node, SparseValue(result.shape, result.dtype))

    def _read_dense_copies(self, node: Node) -> None:
        for source in filter(is_sparse_node, node.all_input_nodes):
            if source not in self._dense_copies:
                step = SparseStep(aten.to_dense.default, rule_for(aten.to_dense.default), gives_sparse=False)
                self._dense_copies[source] = inserted(node, step, source, result=self._stand_ins[source])
            node.replace_input_with(source, self._dense_copies[source])

    def _match_spmm(self, node: Node, function: object) -> bool:
        """Make the step for a sparse matrix times a dense matrix, or for any dense tensor times a sparse matrix."""
        if function not in PRODUCTS:
            return False
        a, b = operands_of(node)
        is_right = is_sparse_node(b)
        source, x = (b, a) if is_right else (a, b)
        if is_sparse_node(x) or len(value(source).shape) != 2:
            return False
        transpose = False
        while _transposes_matrix(source):  # A kernel transposes the matrix as it packs it.
            source, transpose = operand(source), not transpose
        matrix, dense = self._example(source), tensor_of(x)
        assert isinstance(matrix, Matrix)
        is_empty = any(same(extent, 0) for extent in (*matrix.shape, *dense.shape))
        if is_empty or not products.have_kernel_dtype(matrix, dense) or not (is_right or dense.ndim == 2):
            return False
        if is_right:
            rows = max(math.prod(map(hint, dense.shape[:-1])), 1)
            op = ops.spmm(matrix, Dynamic(rows), side="right", transpose=transpose)
        else:
            op = ops.spmm(matrix, int(dense.shape[1]), transpose=transpose)
        node.target, node.args = SparseStep(torch.spmm, products.spmm, op, gives_sparse=False), (source, x)
        return True

    def _fuse_sampled_product(self, node: Node) -> bool:
        """Turn s * (a @ b) into an SDDMM, also where a number scales the product.

        This cannot wait for the passes: the example's dense product may not fit into memory.
        """
        if node.target is not aten.mul.Tensor:
            return False
        s, other = node.args if is_sparse_node(node.args[0]) else node.args[::-1]
        if not isinstance(other, Node) or is_sparse_node(other):
            return False
        is_scaled = _is_scaling(other) and tensor_of(other).dtype == tensor_of(node).dtype
        reshaped = operand(other) if is_scaled else other
        product = _dense_product_behind(reshaped)
        if product is None:
            return False
        step = SparseStep(products.sampled_product, products.sddmm)
        arguments = s, *product.args, tuple(map(hint, tensor_of(reshaped).shape))
        if not is_scaled:
            node.args = arguments
            self._type_by_example(node, step)
            return True
        sampled = inserted(node, step, *arguments, result=value(node))
        self._type_by_example(sampled, step)
        node.target, node.args = other.target, (sampled, other.args[1])
        self.visit(node)
        return True

    def _example(self, node: Node) -> Any:
        """Return the node's value in the example call. Only what it depends on is computed."""
        missing, unvisited = set(), [node]
        while unvisited:
            ancestor = unvisited.pop()
            if ancestor not in self._examples and ancestor not in missing:
                missing.add(ancestor)
                unvisited += ancestor.all_input_nodes
        for ancestor in sorted(missing):
            if isinstance(ancestor.target, str):
                self._examples[ancestor] = operator.attrgetter(ancestor.target)(self._module)
            elif is_size(ancestor) and not depends_on_data(value(ancestor)):
                self._examples[ancestor] = hint(value(ancestor))
            else:
                self._examples[ancestor] = call_with(ancestor, self._examples.__getitem__)
        return self._examples[node]


def _writes_into_copy(function: object) -> bool:
    """Tell whether an operator is the functional form of a write, which torch may lose in a sparse tensor's view."""
    name = torch_compat.operator_name(function)
    return name == "copy" or name.endswith("_scatter")


def _transposes_matrix(node: Node) -> bool:
    if not isinstance(node.target, SparseStep):
        return False
    function, axes = node.target.function, pytree.tree_leaves(node.args[1:])
    if function is aten.permute.default:
        return [axis % 2 for axis in axes] == [1, 0]
    return function is aten.t.default or (function is aten.transpose.int and axes[0] % 2 != axes[1] % 2)


def _is_scaling(node: Node) -> bool:
    """Tell whether a node multiplies or divides by a number other than 0, keeps its dtype, and has one reader."""
    if node.target not in _SCALINGS or node.kwargs or len(node.users) != 1 or not isinstance(node.args[0], Node):
        return False
    number = node.args[1]
    return isinstance(number, int | float) and number != 0 and tensor_of(operand(node)).dtype == tensor_of(node).dtype


def _dense_product_behind(node: Node) -> Node | None:
    """Return the dense matrix product that a node gives, perhaps with other batch axes, if nothing else reads it."""
    product = node
    while product.target in RESHAPES and len(product.users) == 1:
        product = operand(product)
    if product.target not in (aten.mm.default, aten.bmm.default) or len(product.users) != 1:
        return None
    if depends_on_data([value(source) for source in product.all_input_nodes]):
        return None
    shape, product_shape = tensor_of(node).shape, tensor_of(product).shape
    kept_axes = 1 if product.target is aten.mm.default else 2
    if len(shape) < 2 or not all(map(same, shape[-kept_axes:], product_shape[-kept_axes:])):
        return None
    return product
