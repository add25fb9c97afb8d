"""A repeated block is traced once, and that changes neither the graph nor the results."""

import copy

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn, randn
from torch.testing import assert_close

from tilewright.capture import fake_layouts, repeated_blocks
from tilewright.dynamo import served
from tilewright.graph.facts import module_of, value


@pytest.fixture
def captured(monkeypatch, in_torch):
    """Run `use` on a compiled copy. Return its result, the ATen graphs' lines, and the count of pasted blocks."""
    run_passes, pasted = served.run_passes, repeated_blocks._pasted

    def capture(model, use, once=True):
        def note(graph):
            lines.extend(described(graph.fx))
            return run_passes(graph)

        lines, blocks = [], []
        torch._dynamo.reset()
        with monkeypatch.context() as patch:
            patch.setattr(served, "run_passes", note)
            patch.setattr(repeated_blocks, "_pasted", lambda *args: blocks.append(args) or pasted(*args))
            patch.setattr(repeated_blocks, "_FEWEST_SAVED_NODES", 1 if once else 10**9)
            return use(in_torch(copy.deepcopy(model))), lines, len(blocks)

    return capture


def described(graph):
    """Each node, with sizes by their values, since any node that computes one will do."""
    nodes = [node for node in graph.nodes if not isinstance(value(node), torch.SymInt)]
    names = {node: place for place, node in enumerate(nodes)}
    for node in nodes:
        arguments = torch.fx.node.map_arg((node.args, node.kwargs), lambda x: [names[x]] if x in names else value(x))
        target = node.target if node.op == "call_function" else node.op
        yield str((target, arguments, fake_layouts.layout_of(value(node), grads=False), module_of(node)))


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 4, "num_key_value_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, num_hidden_layers=3, **sizes)).eval()


def test_a_language_model_has_the_same_graphs(captured):
    def generate(model):
        options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
        return model.generate(torch.arange(3, 8)[None], **options).logits

    model = llama()
    (logits, lines, blocks), (_, plain, none) = captured(model, generate), captured(model, generate, once=False)
    assert lines == plain and blocks >= 4 and not none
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


@pytest.mark.parametrize(
    ("body", "is_pasted"),
    [
        *((body, True) for body in (plain, by_index, with_cache, with_constant, with_sizes)),
        *((body, False) for body in (through_a_view, reshaped_in_place, under_autocast, with_attention)),
    ],
)
def test_blocks_that_differ_or_have_effects(captured, body, is_pasted):
    def use(model):
        inputs = [x.clone() for x in examples]
        return [model(x) for x in inputs], inputs, list(model.buffers())

    model, examples = nn.Sequential(*(Block(body, index) for index in range(4))), [randn(5, 8), randn(7, 8)]
    (results, lines, blocks), (_, plain_lines, _) = captured(model, use), captured(model, use, once=False)
    assert_close(results, use(model), atol=0.05 if body is under_autocast else 1e-5, rtol=1e-4)
    assert lines == plain_lines and (blocks >= 2 or not is_pasted)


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
    result, _, blocks = captured(model, use)
    assert blocks == 3
    assert_close(result, use(model))
