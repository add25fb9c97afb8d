"""Sparse operators in a graph. The tests name the steps that must result, so a lost fusion fails."""

import pytest
import torch
import torch.nn.functional as F
from graphs import Lambda, TracedModel, layers
from torch import nn, randn
from torch.testing import assert_close

from tilewright.capture.model_call import ModelCall
from tilewright.capture.sparse_calls import capture_sparse_call
from tilewright.graph.lowering.operators import step_operator
from tilewright.graph.model_graph import ModelGraph
from tilewright.graph.pipeline import run_passes
from tilewright.graph.printing import graph_lines, operator_name
from tilewright.ops.sparse.reader import read

pytestmark = pytest.mark.filterwarnings("ignore:Sparse")


def thinned(*shape):
    return (randn(shape) * (torch.rand(shape) < 0.3)).to_sparse()


def graph_of(model, *inputs, changing=False):
    """Capture a call as `tw.compile` does. With `changing`, no sparse input is packed as a weight."""
    module = model if isinstance(model, nn.Module) else None
    call = ModelCall(module, inputs, {})
    unsteady = range(len(call.tensors)) if changing else ()
    captured = capture_sparse_call(module, model, call, lambda _, tensor: read(tensor, "a"), unsteady)
    return run_passes(ModelGraph.with_weights(captured.module, captured.weights))


def steps_of(*arguments, **options):
    return list(map(operator_name, graph_of(*arguments, **options).steps))


def gcn_layer():
    return Lambda(lambda m, a, x: F.relu(a @ (x @ m.weight) + m.bias), weight=randn(6, 8), bias=randn(8))


def test_a_product_takes_its_bias_and_activation_as_a_layer_and_as_a_step_with_the_same_operator():
    model, inputs = gcn_layer(), (thinned(12, 12), randn(12, 6))
    steady, changing = (graph_of(model, *inputs, changing=changing) for changing in (False, True))
    for graph in (steady, changing):
        assert list(map(operator_name, graph.steps)) == ["linear", "spmm[bias,relu]"]
    assert (len(layers(steady)), len(layers(changing))) == (2, 1)
    assert step_operator(steady.steps[-1]).key == step_operator(changing.steps[-1]).key


def test_a_product_with_a_computed_matrix_takes_its_epilogue_unless_its_result_is_read_twice():
    a, x, bias = thinned(12, 12), randn(12, 6), randn(6)
    assert steps_of(lambda a, x: F.gelu(a.abs() @ x + bias), a, x) == ["sparse.abs", "spmm[bias,gelu]"]
    assert steps_of(lambda a, x: (y := a.abs() @ x, y.relu()), a, x) == ["sparse.abs", "spmm", "group[relu]"]


def test_a_pruned_linear_layer_is_one_step_on_a_named_sparse_input_also_when_it_is_saved():
    linear, x = nn.Linear(24, 16), randn(2, 5, 24)
    linear.weight = nn.Parameter(thinned(16, 24).to_sparse_csr())
    model = nn.Sequential(linear, nn.GELU())
    traced = TracedModel(model, x, free=[(0, 1)])
    assert traced.steps() == steps_of(model, x) == ["spmm[bias,gelu]"]
    assert layers(traced.graph())[0].op == layers(graph_of(model, x))[0].op
    assert "weight 0.weight: sparse float32[16, 24]" in graph_lines(traced.graph())
    assert_close(traced.run(traced.graph()), [F.gelu(F.linear(x, linear.weight.to_dense(), linear.bias))])


@pytest.mark.parametrize(
    ("function", "steps"),
    [
        (lambda s, x: s * (x @ x.T), ["sddmm"]),
        (lambda s, x: (x @ x.T / 2) * s, ["sddmm", "sparse.div"]),
        (lambda s, x: torch.sparse.softmax(s * (x @ x.T), 1) @ x, ["sddmm", "sparse.softmax", "spmm"]),
        (lambda s, x: (s * (product := x @ x.T), product), ["group[mm]", "sparse_multiply"]),
    ],
)
def test_a_sampled_product_is_an_sddmm_unless_the_dense_product_is_needed(function, steps):
    assert steps_of(function, thinned(12, 12), randn(12, 6)) == steps


def test_a_batch_of_sampled_products_is_one_sddmm():
    assert steps_of(lambda s, q, k: s * (q @ k.mT), thinned(2, 3, 8, 8), *randn(2, 2, 3, 8, 4)) == ["sddmm"]


def test_a_transpose_is_part_of_the_product():
    (layer,) = layers(graph := graph_of(lambda a, x: a.t() @ x, thinned(12, 10), randn(12, 6)))
    assert layer.op.transpose and len(graph.steps) == 1


def test_what_has_no_sparse_form_reads_one_dense_copy_and_is_fused():
    assert steps_of(lambda a: (a + 1) * a.exp(), thinned(12, 12)) == ["sparse.to_dense", "group[add,exp,mul]"]
