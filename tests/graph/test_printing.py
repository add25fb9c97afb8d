"""The text of a graph, and the command that prints it."""

import pytest
import tiny_sources
from graphs import TracedModel
from torch import nn, randn

from tilewright.graph.pipeline import PASSES
from tilewright.graph.printing import graph_lines


def test_a_node_has_one_line_with_its_type_operator_operands_and_module():
    model = nn.Sequential(nn.Conv1d(3, 4, 2, bias=False), nn.ReLU())
    lines = graph_lines(TracedModel(model, randn(2, 3, 9), free=[(0, 2)]).graph())
    assert lines == [
        "size s0 = input.shape[2]",
        "call input: float32[2, 3, s0]",
        "weight 0.weight: float32[4, 3, 2]",
        "unsqueeze_default: float32[2, 3, 1, s0] = aten.unsqueeze(input, 2)  # 0",
        "group: (float32[2, 3, 1, s0] order 0321) = group[clone](unsqueeze_default)  # 0",
        "getitem: float32[2, 3, 1, s0] order 0321 = group[0]  # 0",
        "layer_1: float32[2, 4, s0 - 1] order 021 = conv2d[relu](getitem, weight=0.weight)  # 0",
        "group_1: (float32[2, 4, s0 - 1]) = group[clone](layer_1)  # 0",
        "getitem_1: float32[2, 4, s0 - 1] = group_1[0]  # 0",
        "return getitem_1",
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_sources.bert(tmp_path_factory.mktemp("bert"))


def test_the_command_prints_the_graph_after_any_pass(cli, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, final, _ = cli("graph", folder)
    assert status == 0 and "call input_ids: int64[s0, s1]" in final
    assert "query.weight | " in final and "= group[native_layer_norm](" in final
    status, early, _ = cli("graph", folder, "--after", "match_layers")
    assert status == 0 and "= linear[bias](" in early
    assert "query.weight | " not in early and "group[" not in early
    assert not list(tmp_path.iterdir())


def test_an_unknown_pass_is_refused_with_the_list_before_the_model_loads(cli, tmp_path):
    status, printed, error = cli("graph", tmp_path / "absent", "--after", "fuse")
    assert (status, printed) == (2, "")
    assert "no pass 'fuse'" in error and ", ".join(["capture", *PASSES]) in error


def test_an_entry_point_that_the_model_lacks_is_refused(cli, folder):
    status, _, error = cli("graph", folder, "--entry-point", "step")
    assert status == 2 and "no entry point step: it is not a causal language model" in error
