"""A pass that breaks a graph is caught at once, and is named."""

import dataclasses

import pytest
import torch
from graphs import Lambda, TracedModel
from torch import nn, randn

import tilewright as tw
from tilewright.graph import pipeline
from tilewright.graph.facts import set_value, tensor_of
from tilewright.graph.fake_tensors import dense_like, operand, with_dtype
from tilewright.graph.layers import LayerPart, WeightView


@pytest.fixture(scope="module")
def traced():
    """Return a model whose steps are a layer with a residual, and then a group."""
    model = Lambda(lambda self, x: (self.layer(x) + x).sin(), layer=nn.Linear(8, 8))
    return TracedModel(model, randn(2, 4, 8))


def read_a_later_node(graph, layer, group):
    layer.prepend(group)


def add_an_input(graph, layer, group):
    with graph.fx.inserting_before(layer):
        graph.fx.placeholder("extra")


def drop_the_residual(graph, layer, group):
    layer.args = layer.args[:1]


def change_the_width(graph, layer, group):
    layer.target = layer.target.with_op(n=9)


def read_a_missing_weight(graph, layer, group):
    layer.target = dataclasses.replace(layer.target, parts=(LayerPart(WeightView(99)),))


def transpose_the_layer(graph, layer, group):
    set_value(layer, dense_like(tensor_of(layer), (2, 1, 0)))


def leave_a_view_stale(graph, layer, group):
    x = operand(operand(layer))
    set_value(x, with_dtype(tensor_of(x), torch.bfloat16))


def add_an_operand(graph, layer, group):
    group.args = (layer, layer)


def use_a_group_whole(graph, layer, group):
    graph.fx.output_node().args = ([group],)


def narrow_the_output(graph, layer, group):
    set_value(graph.outputs[0], with_dtype(tensor_of(graph.outputs[0]), torch.bfloat16))


def transpose_the_output(graph, layer, group):
    set_value(graph.outputs[0], dense_like(tensor_of(graph.outputs[0]), (2, 1, 0)))


def drop_the_output(graph, layer, group):
    graph.fx.output_node().args = ([],)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (read_a_later_node, "does not come before it"),
        (add_an_input, "inputs are no longer"),
        (drop_the_residual, "its epilogue calls for 2"),
        (change_the_width, "computes 9 columns"),
        (read_a_missing_weight, "not an input of the graph"),
        (transpose_the_layer, "not the layout of the layer"),
        (leave_a_view_stale, "cannot be a view of"),
        (add_an_operand, "has 2 operands, and takes 1"),
        (use_a_group_whole, "each of its results exactly once"),
        (narrow_the_output, r"output 0 is torch\.bfloat16"),
        (transpose_the_output, r"output 0 is .* strides \[1, 2, 8\]"),
        (drop_the_output, "has 0 outputs"),
    ],
)
def test_a_fault_is_found(traced, monkeypatch, damage, message):
    monkeypatch.setitem(pipeline.PASSES, "faulty", lambda graph, knobs: damage(graph, *graph.steps))
    with pytest.raises(tw.Error, match=f"the pass faulty broke the graph: .*{message}"):
        traced.graph()


@pytest.mark.parametrize("name", pipeline.PASSES)
def test_the_pass_that_made_the_fault_is_named(traced, monkeypatch, name):
    monkeypatch.setitem(pipeline.PASSES, name, lambda graph, knobs: drop_the_output(graph, None, None))
    with pytest.raises(tw.Error, match=f"the pass {name} broke"):
        traced.graph()


def test_a_compiled_model_runs_a_broken_graph_in_torch_and_says_why(db, monkeypatch):
    monkeypatch.setitem(pipeline.PASSES, "faulty", lambda graph, knobs: drop_the_output(graph, None, None))
    torch.compiler.reset()
    model, x = nn.Linear(8, 8), randn(4, 8)
    with pytest.warns(UserWarning, match="the pass faulty broke the graph"):
        torch.testing.assert_close(tw.compile(model, db)(x), model(x))
