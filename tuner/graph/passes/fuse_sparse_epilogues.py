"""Fuses a bias and an activation into a sparse product that is no layer, because its matrix is computed or changes."""

from __future__ import annotations

import dataclasses

from torch.fx import Node

from tilewright.graph.editing import erase_unused, inserted, replace
from tilewright.graph.facts import tensor_of, value
from tilewright.graph.fake_tensors import same
from tilewright.graph.model_graph import ModelGraph
from tilewright.graph.passes.absorption import have_one_dtype, summand
from tilewright.graph.passes.fuse_epilogues import activation_name
from tilewright.graph.sparse.layers import spmm_of
from tilewright.graph.sparse.steps import SparseStep
from tilewright.search_space.graph_knobs import GraphKnobs
from tilewright.search_space.specs import FLOATS


def fuse_sparse_epilogues(graph: ModelGraph, knobs: GraphKnobs) -> None:
    """Give such a product the operator that a layer would have, so that one tuned kernel serves both."""
    for node in graph.nodes:
        op = spmm_of(node)
        if op is None or op.dtype not in FLOATS:
            continue
        product = node
        if len(product.users) == 1 and (bias := _bias_added_to(product)):
            op = dataclasses.replace(op, bias=True)
            product = _absorb_user(product, dataclasses.replace(_step(product), op=op), bias)
        activation = activation_name(next(iter(product.users))) if len(product.users) == 1 else None
        if activation and knobs.activation_epilogues:
            op = dataclasses.replace(op, epilogue=activation)
            _absorb_user(product, dataclasses.replace(_step(product), op=op))


def _step(node: Node) -> SparseStep:
    assert isinstance(node.target, SparseStep)
    return node.target


def _bias_added_to(product: Node) -> Node | None:
    """Return the vector that the product's only user adds to each of its rows."""
    (user,) = product.users
    bias = summand(product, user)
    if bias is None or not have_one_dtype(bias, product, user) or tensor_of(bias).ndim != 1:
        return None
    return bias if same(tensor_of(bias).shape[0], tensor_of(product).shape[-1]) else None


def _absorb_user(product: Node, step: SparseStep, *further_operands: Node) -> Node:
    """Put one step in the place of the product and its only user, and return its node."""
    (user,) = product.users
    fused = inserted(user, step, *product.args, *further_operands, result=value(user), like=product)
    replace(user, fused)
    erase_unused(user)
    return fused
