"""Each distinct call is traced once, and that changes neither the graph nor the results."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn, randn
from torch.testing import assert_close

from tilewright import torch_compat
from tilewright.capture import ahead_of_time
from tilewright.capture.examples import Example
from tilewright.capture.repeated_calls import RepeatedCalls
from tilewright.eager.calls import evaluating
from tilewright.graph.facts import module_of, value
from tilewright.graph.model_graph import ModelGraph


@pytest.fixture
def watched(monkeypatch):
    """Run `use`. Return its result, the lines of the graphs that reached the passes, and the count of repeats."""
    copy_graph, repeat = ModelGraph.copy, RepeatedCalls._repeat

    def watch(use, once=True):
        lines, repeats = [], []
        torch._dynamo.reset()
        with monkeypatch.context() as patch:
            patch.setattr(ModelGraph, "copy", lambda graph: lines.extend(described(graph.fx)) or copy_graph(graph))
            patch.setattr(RepeatedCalls, "_repeat", lambda *args: repeats.append(1) or repeat(*args))
            if not once:
                patch.setattr(torch_compat, "torch_function_name", lambda _: None)
            return use(), lines, len(repeats)

    return watch


@pytest.fixture
def captured(watched, in_torch):
    """Like `watched`, for a function that uses a compiled copy of the model."""
    return lambda model, use, once=True: watched(lambda: use(in_torch(copy.deepcopy(model))), once)


def described(graph):
    """Yield each node, with sizes by their values, since any node that computes one will do."""
    nodes = [node for node in graph.nodes if not isinstance(value(node), torch.SymInt)]
    names = {node: index for index, node in enumerate(nodes)}
    for node in nodes:
        arguments = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: [names[x]] if x in names else value(x))
        target = node.target if node.op == "call_function" else node.op
        result = value(node)
        layout = torch.is_tensor(result) and (result.dtype, result.shape, result.stride(), result.storage_offset())
        yield str((target, arguments, layout, module_of(node)))


def ahead_of_time_graph(model, x):
    with evaluating(model):
        return ahead_of_time.capture(Example(model, x, None), [x], {(0, 0)})


def llama(layers=3):
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=layers, **sizes)
    return transformers.LlamaForCausalLM(config).eval()


def test_a_language_model_has_the_same_graphs(captured):
    def generate(model):
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(torch.arange(3, 8)[None], **options).logits

    model = llama()
    (logits, lines, repeats), (_, plain, none) = captured(model, generate), captured(model, generate, once=False)
    assert lines == plain and repeats >= 200 and not none
    assert_close(logits, generate(model))


class Block(nn.Module):
    def __init__(self, body, index):
        super().__init__()
        self.body, self.index, self.layer, self.cache = body, index, nn.Linear(8, 8), nn.Buffer(torch.zeros(4, 8))

    def forward(self, x):
        return self.body(self, x)


def plain(self, x):
    return self.layer(x).tanh().mul(2).relu_().add(x)


def by_index(self, x):
    return plain(self, x) * (1, 1.5, 1, -1)[self.index] + (x.sin() if self.index == 3 else x.cos())


def with_cache(self, x):
    self.cache[self.index] = (y := plain(self, x)).sum(0)
    return plain(self, y + self.cache.add_(1).sum(0))


def through_a_view(self, x):
    x[:, :4].mul_(0.5)
    return plain(self, x)


def reshaped_in_place(self, x):
    y = plain(self, x.t_().t())
    x.t_()
    return y


def with_constant(self, x):
    return plain(self, x) * torch.tensor([1.0, 2, 3, 4, 5, 6, 7, 8]).cos()


def with_sizes(self, x):
    return plain(self, x).repeat(2, 1).reshape(x.shape[0] * 4, 4)[: x.shape[0] * 2].reshape(-1, 8) / x.shape[0]


def under_autocast(self, x):
    with torch.autocast("cpu", enabled=self.index > 1):
        return plain(self, x).float()


def with_attention(self, x):
    backend = (nn.attention.SDPBackend.FLASH_ATTENTION, nn.attention.SDPBackend.MATH)[self.index > 1]
    with nn.attention.sdpa_kernel(backend):
        return F.scaled_dot_product_attention(*[plain(self, x)[None, None]] * 3)[0, 0]


def through_an_earlier_view(self, x):
    y = self.layer(x)
    left, right = y.t().chunk(2)
    if self.index >= 2:  # by then the views are repeats
        (y if self.index == 2 else left).mul_(3)
    return torch.cat((left, right)).t() + y


def by_identity(self, x):
    y = x.sin()
    z = y.contiguous()
    z = z.clone() if z is y else z
    return z.add_(1) * y


def by_equal_operands(self, x):
    y = x.sin()
    return y * (y if self.index % 2 else x.cos()) + (0.0, -0.0, 1, True)[self.index]


def with_a_list_that_changes(self, x):
    y, axes = plain(self, x).sin(), [1, 0]
    view = y.permute(axes)
    axes.reverse()
    view[0].mul_(2)
    return y


def around_inference_mode(self, x):
    y = plain(self, x).sin()
    view = y[0]
    with torch.inference_mode():
        z = y * (self.index + 2)
    view.add_(1)
    return y + z


SCALES = [1.0]
LIBRARY = torch.library.Library("repeats", "DEF")
LIBRARY.define("scaled(Tensor x) -> Tensor")
LIBRARY.impl("scaled", lambda x: x * SCALES[0], "CompositeImplicitAutograd")


def with_a_users_operator(self, x):
    SCALES[0] = self.index + 1.0
    return torch.ops.repeats.scaled(x)


def through_vmap(self, x):
    y = self.layer(x).sin()
    y.relu_()
    return torch.vmap(torch.cos)(y)


def through_torchscript(self, x):
    y = self.layer(x).sin()
    view = y[:2]
    torch.jit.CompilationUnit("def triple(x):\n    return x.mul_(3)\n").triple(y)
    return y + view.sum(0)


def with_hook(self, x):
    with self.layer.register_forward_hook(lambda _, __, y: y.neg() if self.index == 2 else None):
        return plain(self, x)


PURE = (plain, by_index, with_constant, with_sizes, under_autocast, with_attention)
PURE += (through_an_earlier_view, by_identity, by_equal_operands, with_a_list_that_changes)


@pytest.mark.parametrize("body", [*PURE, with_cache, through_a_view, reshaped_in_place])
def test_blocks_that_differ_or_have_effects(captured, body):
    def use(model):
        inputs = [x.clone() for x in examples]
        return [model(x) for x in inputs], inputs, list(model.buffers())

    model, examples = nn.Sequential(*(Block(body, index) for index in range(4))), [randn(5, 8), randn(7, 8)]
    (results, lines, repeats), (_, plain_lines, _) = captured(model, use), captured(model, use, once=False)
    assert_close(results, use(model), atol=0.05 if body is under_autocast else 1e-5, rtol=1e-4)
    assert lines == plain_lines
    assert repeats >= 3 or body is reshaped_in_place  # Dynamo breaks the graph there


@pytest.mark.parametrize("body", [*PURE, with_hook])
def test_blocks_that_differ_ahead_of_time(watched, body):
    model, x = nn.Sequential(*(Block(body, index) for index in range(4))), randn(5, 8)
    _, lines, repeats = watched(lambda: ahead_of_time_graph(model, x))
    _, plain_lines, _ = watched(lambda: ahead_of_time_graph(model, x), once=False)
    assert lines == plain_lines and lines and repeats >= 3


@pytest.mark.parametrize(
    "body", [with_a_list_that_changes, around_inference_mode, with_a_users_operator, through_vmap, through_torchscript]
)
def test_blocks_that_could_mislead_a_copy_compute_what_eager_does(body):
    model, x = nn.Sequential(*(Block(body, index) for index in range(3))), randn(5, 8)
    captured = ahead_of_time.capture(Example(model, x, None), [x], ())
    assert_close(captured.traced.fx.owning_module(x, *captured.constants)[0], model(x))


def test_a_deeper_model_traces_no_more_calls(monkeypatch):
    def traced_calls(layers):
        calls.clear()
        ahead_of_time_graph(llama(layers), torch.zeros(2, 5, dtype=torch.int64))
        return len(calls)

    calls, trace = [], RepeatedCalls._trace
    monkeypatch.setattr(RepeatedCalls, "_trace", lambda *args: calls.append(1) or trace(*args))
    assert traced_calls(2) == traced_calls(6)


@pytest.mark.parametrize(
    "ending", [lambda x, y: (y, y[0]), lambda x, y: (y, x[0]), lambda x, y: (y, y.sum(0).expand(3, 8))]
)
def test_results_that_share_memory_still_do(captured, ending):
    class Writing(nn.ModuleList):
        def forward(self, x):
            results = []
            for index, block in enumerate(self):
                y, view = block(x)
                view[0] = index
                results += [x := y * (index + 2), view]
            return results

    model, x = Writing(Block(lambda self, x: ending(x, plain(self, x)), index) for index in range(3)), randn(5, 8)
    assert_close(captured(model, lambda fast: fast(x.clone()))[0], model(x.clone()))


def test_each_copy_draws_its_own_random_numbers(captured):
    def use(model):
        torch.manual_seed(1)
        return model(torch.ones(5, 8))

    model = nn.Sequential(*(Block(lambda self, x: plain(self, x) + torch.rand_like(x), index) for index in range(3)))
    result, _, repeats = captured(model, use)
    assert repeats >= 6
    assert_close(result, use(model))
