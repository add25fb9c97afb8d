"""What `save_model` captures, checks and refuses."""

import collections
import itertools
import numbers
import os
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw
from tilewright.search_space.hardware import detect


def agrees(served, model, *inputs, **options):
    assert_close(served(*(x.clone() for x in inputs)), model(*inputs), **{"atol": 1e-5, "rtol": 1e-4, **options})


def test_a_language_model_runs_at_any_length_with_left_padding(save):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=60, num_hidden_layers=1, **sizes)).eval()
    served = save(model, ids := torch.randint(60, (1, 6)), attention_mask=torch.ones_like(ids))
    for batch, length in ((1, 1), (3, 11)):
        ids, mask = torch.randint(60, (batch, length)), (torch.arange(length) >= torch.arange(batch)[:, None]).long()
        assert_close(served(ids, mask).logits[:, -1], model(ids, mask).logits[:, -1], atol=1e-5, rtol=1e-4)


def test_a_convolutional_model_takes_any_batch_and_size(save):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    served = save(model, randn(1, 3, 10, 10))
    assert model.training and model[1].num_batches_tracked == 0
    for shape in ((3, 3, 10, 10), (1, 3, 31, 7), (2, 3, 4, 40)):
        agrees(served, model.eval(), randn(shape))
    with pytest.raises(tw.InputError, match=r"input has shape \(1, 3, 2, 10\)"):
        served(randn(1, 3, 2, 10))


def test_a_model_for_one_size_of_image_names_another(save):
    model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten(), nn.Linear(8 * 8 * 8, 4))
    with pytest.raises(tw.InputError, match=r"input has shape \(1, 3, 12, 10\)"):
        save(model, randn(1, 3, 10, 10))(randn(1, 3, 12, 10))
    with pytest.raises(tw.InputError, match=r"dynamic names input.shape\[2\], but the model fails at other sizes"):
        save(model, randn(1, 3, 10, 10), dynamic={"input": [2]})


def test_indexing_operators_have_kernels(save):
    def function(scores, places):
        best, where = scores.cumsum(1).topk(2)
        return best, where, scores.gather(1, places), scores.scatter(1, places[:, :1], 0.0)

    served = save(function, randn(2, 9), torch.randint(9, (2, 3)))
    agrees(served, function, randn(4, 70), torch.randint(70, (4, 5)))


def test_a_branch_on_a_size_of_one_gets_its_own_graph(save):
    def function(x):
        return x + 1 if x.shape[1] > 1 else x - 1

    served = save(function, randn(2, 4))
    for shape in ((1, 1), (3, 1), (1, 5), (3, 5)):
        agrees(served, function, randn(shape))


def test_a_branch_that_was_not_captured_is_refused(save):
    served = save(lambda x: x + 1 if x.shape[1] < 100 else x - 1, randn(2, 4))
    with pytest.raises(tw.InputError, match=r"x has shape \(2, 100\), but the model was saved for x.shape\[1\] < 100"):
        served(randn(2, 100))


@pytest.mark.parametrize("kind", [int, numbers.Integral])
def test_a_branch_behind_a_test_for_an_integer_is_seen(save, kind):
    def function(x):
        return x + 1 if isinstance(x.shape[1] * 2, kind) and x.shape[1] == 37 else x - 1

    served = save(function, randn(2, 8))
    agrees(served, function, randn(3, 36))
    with pytest.raises(tw.InputError, match=r"saved for x.shape\[1\] != 37"):
        served(randn(2, 37))


@pytest.mark.parametrize("hidden", [lambda n: type(n) is int, lambda _: not torch.compiler.is_compiling()])
def test_a_far_branch_that_tracing_skips_is_refused(save, hidden):
    with pytest.raises(tw.Error, match=r"fails its check .* differs from eager"):
        save(lambda x: x + 1 if hidden(x.shape[1]) and x.shape[1] > 1000 else x - 1, randn(2, 8))


def test_an_odd_length_that_is_padded_runs_at_any_batch(save):
    def function(x):
        even = F.pad(x, (0, 0, 0, 1)) if x.shape[1] % 2 else x
        return even.reshape(x.shape[0], -1, 16) * 2

    served = save(function, randn(1, 12, 8))
    for batch, length in itertools.product((1, 2), (1, 2, 11, 40)):
        agrees(served, function, randn(batch, length, 8))


def test_a_pool_that_rounds_up_runs_at_odd_and_even_sizes(save):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.MaxPool2d(1, 2, ceil_mode=True))
    served = save(model, randn(1, 3, 16, 16))
    for batch, height, width in itertools.product((1, 2), (9, 20), (7, 16)):
        agrees(served, model, randn(batch, 3, height, width))


def test_a_convolution_with_no_padding_needs_no_torch(save):
    served = save(model := nn.Conv2d(3, 16, 3), randn(1, 3, 16, 16))
    agrees(served, model, randn(2, 3, 3, 12))
    assert not tw.explain(served).fallback


def test_keys_may_come_in_any_order_unless_the_result_depends_on_it(save):
    def function(named, listed):
        return named["a"] - named["b"] + list(listed.values())[1]

    zeros = torch.zeros(4, 3)
    served = save(function, dict.fromkeys("ab", zeros), dict.fromkeys("xyz", zeros.long()), dynamic={})
    named, listed = {key: randn(4, 3) for key in "ba"}, {key: torch.randint(9, (4, 3)) for key in "xyz"}
    assert_close(served(named, listed), function(named, listed))
    with pytest.raises(tw.InputError, match="listed must have its keys in the order x, y, z"):
        served(named, {key: listed[key] for key in "yxz"})


FILTER = torch.ones(1, 2, 1)


@pytest.mark.parametrize(
    ("function", "example", "others"),
    [
        (lambda x: x[:, 4] * 2, (3, 16), [(2, 4), (2, 5)]),
        (lambda x: x[:, :8] * 2 + (1 if x.shape[1] < 8 else 0), (3, 4), [(3, 7), (3, 8)]),
        (lambda x: F.conv1d(x, FILTER) + (1 if x.shape[0] >= 16 else 0), (3, 2, 6), [(15, 2, 6), (17, 2, 6)]),
        (lambda x: (x[:, 2:] * 2).squeeze(1), (3, 8), [(3, 3), (3, 4)]),
        (lambda x: x + (1 if x.shape[0] * x.shape[1] > 64 else 0), (8, 128), [(1, 40), (1, 65)]),
        (lambda x: x.flatten()[:4] * 2, (3, 8), [(1, 3), (1, 5)]),
        (lambda x: x.relu() if x.shape[1] > 1 else x * 1, (2, 8), [(2, 1), (2, 3)]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*at some small sizes")
def test_a_size_at_the_edge_of_a_graph_is_right_or_refused(save, function, example, others):
    served, answers = save(function, torch.ones(example)), 0
    for shape in others:
        try:
            found = served(x := randn(shape))
        except tw.InputError as error:
            assert "x has shape" in str(error)
        else:
            assert_close(found, function(x))
            answers += 1
    assert answers


def test_an_argument_may_be_left_out_only_at_its_default(save):
    served = save(lambda x, scale=1.0, shift=0: x * scale + shift, x := randn(2, 3), scale=5.0, shift=0)
    assert_close(served(x, 5.0), x * 5)
    with pytest.raises(tw.InputError, match="scale is missing"):
        served(x)


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_module_may_keep_what_it_derives_from_its_weights(save):
    model = nn.utils.weight_norm(nn.Linear(4, 3))
    agrees(save(model, randn(2, 4)), model, randn(5, 4))


def test_an_assignment_to_a_slice_needs_no_torch(save):
    def write(cache, x):
        cache[:, 4] = x
        return x * 2

    served, cache = save(write, torch.zeros(2, 7), randn(2)), torch.zeros(3, 6)
    served(cache, x := randn(3))
    assert torch.equal(cache[:, 4], x) and cache.count_nonzero() == 3
    with pytest.raises(tw.InputError, match="expanded view"):
        served(torch.zeros(6).expand(3, 6), x)


def test_an_input_is_updated_in_place_unless_the_call_fails(save):
    def step(cache, places, keys):
        cache.index_copy_(1, places, keys)
        return cache.sum(1)

    served = save(step, torch.zeros(2, 8, 4), torch.tensor([0, 1]), randn(2, 2, 4))
    cache, twin = np.zeros((2, 8, 4), np.float32), torch.zeros(2, 8, 4)
    for places in ([0, 1, 2], [3]):
        places, keys = torch.tensor(places), randn(2, len(places), 4)
        assert_close(torch.from_numpy(served(cache, places.numpy(), keys.numpy())), step(twin, places, keys))
    with pytest.raises(tw.InputError, match="out of range"):
        served(cache, np.array([8]), keys.numpy())
    with pytest.raises(tw.InputError, match="must not share memory with keys"):
        served(cache[:1], np.array([0]), cache[:1, :1])
    assert np.array_equal(cache, twin.numpy())
    cache.flags.writeable = False
    with pytest.raises(tw.InputError, match="updates cache in place, so it must be writable"):
        served(cache, places.numpy(), keys.numpy())


Pair = collections.namedtuple("Pair", "first second")


class Structured(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(randn(3))

    def forward(self, features, mode="sum"):
        a, (b,) = features["a"], features["rest"]
        return {"pair": Pair(a + b, None), "same": [a, self.table * 2], "rows": a.shape[0], "mode": mode}


def test_structures_are_kept_and_results_are_the_callers_own(save):
    served = save(model := Structured(), {"a": randn(2, 3), "rest": [randn(2, 3)]}, mode="sum")
    a = np.ones((4, 3), np.float32)
    out = served({"a": a, "rest": [a]})
    assert (out["pair"].first == 2).all() and out["pair"][1] is None and (out["rows"], out["mode"]) == (4, "sum")
    out["same"][0][:] = out["same"][1][:] = 0
    assert a.all() and np.array_equal(served({"a": a, "rest": [a]})["same"][1], model.table.detach().numpy() * 2)
    with pytest.raises(tw.InputError, match="mode is 'mean', but the model was saved for 'sum'"):
        served({"a": a, "rest": [a]}, "mean")
    with pytest.raises(tw.InputError, match="features must be a dictionary of a, rest"):
        served({"a": a})


def test_a_step_that_needs_torch_is_named_and_runs(tmp_path):
    def function(x):
        return torch.linalg.det(x + 1).exp()

    with pytest.warns(UserWarning, match="needs torch, for aten.*det"):
        tw.save_model(function, tmp_path / "m", randn(2, 3, 3), db=tmp_path / "none.db")
    served, x = tw.load_model(tmp_path / "m"), randn(4, 3, 3) / 4
    np.testing.assert_allclose(served(x.numpy()), function(x).numpy(), rtol=1e-4)
    assert "det" in tw.explain(served).fallback[0].operator


def test_low_bit_and_bfloat16_models(save):
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU())
    tw.quantize(model, "uint4", group_size=32)
    with pytest.warns(UserWarning, match="default schedule"):
        agrees(save(model, randn(3, 64)), model, randn(5, 64), atol=1e-4)
    table = nn.Embedding(9, 4).bfloat16()
    assert np.array_equal(save(table, torch.tensor([1, 2]))(np.array([8])), table.weight[8:].float().numpy())


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_weights(save):
    model = nn.Linear(24, 16)
    dense = model.weight * (torch.rand(16, 24) < 0.2)
    model.weight = nn.Parameter(dense.to_sparse_csr(), requires_grad=False)
    served = save(model, randn(4, 24))
    agrees(served, lambda x: F.linear(x, dense, model.bias), randn(7, 24))
    assert [step.operator.partition("(")[0] for step in tw.explain(served).tuned] == ["spmm"]


@pytest.mark.filterwarnings("ignore:Sparse")
def test_work_on_sparse_weights_alone_is_done_once_and_other_sparse_work_is_refused(save):
    dense, table = randn(16, 24) * (torch.rand(16, 24) < 0.2), randn(24, 24)
    weight = dense.to_sparse()

    def model(x, weight=weight):
        return x @ (weight.t() * 2) + (weight @ table).sum(1) + weight.to_dense()[:, 0]

    served = save(model, randn(4, 24))
    agrees(served, lambda x: model(x, dense), randn(7, 24), atol=1e-4)
    with pytest.raises(tw.InputError, match="passes a sparse tensor to mul"):
        save(lambda x: (weight * x[0]).to_dense(), randn(4, 24))


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        return x + self.total.add_(1)


class Remembering(nn.Module):
    last = None

    def forward(self, x):
        self.last = x + 1 if self.last is None else self.last + x
        return self.last


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "depends on a tensor's values"),
        (lambda x: x[x > 0], "depends on"),
        (lambda x: (x, object()), r"the result\[1\] is a object"),
        (lambda x: x.view(7), "fails on its example inputs"),
        (Counter(), "changes its own tensor total"),
        (Remembering(), "keeps state"),
    ],
)
def test_what_cannot_be_saved_is_refused(save, tmp_path, model, message):
    with pytest.raises(tw.InputError, match=message):
        save(model, randn(2, 3), path=tmp_path / "m")
    assert not list(tmp_path.iterdir()) and not getattr(model, "total", 0)


def test_a_graph_that_differs_from_eager_is_not_saved(save, tmp_path):
    with pytest.raises(tw.Error, match=r"fails its check .* differs from eager"):
        save(lambda x: x + (2 if torch.compiler.is_compiling() else 1), randn(2, 3), path=tmp_path / "m")
    assert not list(tmp_path.iterdir())


def test_saving_again_replaces_the_model_whole_and_keeps_other_files(save, tmp_path, monkeypatch):
    first, second, x, folder = nn.Linear(4, 3), nn.Linear(4, 3), randn(2, 4), tmp_path / "m"
    old = save(first, x, path=folder)
    (folder / "tokenizer.json").write_text("{}")
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", lambda _: (_ for _ in ()).throw(OSError("No space left on device")))
        with pytest.raises(tw.InputError, match="No space left"):
            save(second, x, path=folder)
    agrees(tw.load_model(folder), first, x)
    agrees(save(second, x, path=folder), second, x)
    agrees(old, first, x)
    assert len(list(folder.glob("weights-*"))) == 1 and (folder / "tokenizer.json").exists()


@pytest.mark.skipif(detect().isa not in ("avx2", "avx512"), reason="it needs a second instruction set")
def test_a_merged_database_gives_kernels_for_each_cpu(tmp_path, db, monkeypatch, recwarn):
    model, x = nn.Linear(16, 8), randn(4, 16)
    for isa in ("sse2", detect().isa):
        monkeypatch.setenv("TILEWRIGHT_ISA", isa)
        tw.tune_model(model, x, db=db, trials=1, progress=False)
    tw.save_model(model, tmp_path / "m", x, db=db)
    for isa in (detect().isa, "sse2"):
        monkeypatch.setenv("TILEWRIGHT_ISA", isa)
        agrees(served := tw.load_model(tmp_path / "m"), model, randn(9, 16))
        assert served.hardware.endswith(isa) and "default" not in repr(tw.explain(served))
    assert not [each for each in recwarn if "tuned" in str(each.message) or "default" in str(each.message)]


def test_build_and_bench_model_from_a_folder(cli, tmp_path, db, monkeypatch):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    (model := transformers.ResNetModel(config).eval()).save_pretrained(tmp_path / "original")
    monkeypatch.setenv("COLUMNS", "80")
    status, out, err = cli(
        "build", tmp_path / "original", "-o", tmp_path / "m", "--db", db, "--trials", 1, "--image-size", 16
    )
    assert status == 0 and "end to end:" in out and "default schedules" not in err
    assert max(map(len, out.splitlines())) <= 80
    x = randn(2, 3, 16, 16)
    assert_close(tw.load_model(tmp_path / "m")(x).pooler_output, model(x).pooler_output, atol=1e-4, rtol=1e-4)
    assert "conv" in cli("records", "best", "--db", db, "--model", "original")[1]

    status, out, _ = cli("bench-model", tmp_path / "m", "--peers", "eager", "--seconds", 0, "--format", "csv")
    header, ours, eager = (line.split(",") for line in out.splitlines())
    ours = dict(zip(header, ours, strict=True))
    assert (status, eager[0]) == (0, "eager") and float(ours["error"]) < 1e-4 and int(ours["peak_bytes"]) > 0
    assert int(eager[header.index("peak_bytes")]) > 0
    shutil.rmtree(tmp_path / "original")
    assert cli("bench-model", tmp_path / "m")[0] == 2


def test_build_from_an_exported_program(cli, tmp_path, db):
    model = nn.Sequential(nn.Linear(8, 4), nn.ReLU())
    program = torch.export.export(model, (randn(3, 8),), dynamic_shapes=({0: torch.export.Dim("batch")},))
    torch.export.save(program, tmp_path / "model.pt2")
    assert cli("build", tmp_path / "model.pt2", "-o", tmp_path / "m", "--db", db, "--trials", 1)[0] == 0
    agrees(tw.load_model(tmp_path / "m"), model, randn(6, 8))
    status, _, err = cli("build", tmp_path / "model.pt2", "-o", tmp_path / "model.pt2")
    assert status == 2 and "is a file" in err


def test_positions_that_are_resized_to_the_image_are_computed_once(save):
    class Patches(nn.Module):
        def __init__(self):
            super().__init__()
            self.patches, self.positions = nn.Conv2d(3, 8, 4, 4), nn.Parameter(randn(1, 8, 7, 7))

        def forward(self, x):
            y = self.patches(x)
            return y + nn.functional.interpolate(self.positions, y.shape[2:], mode="bicubic")

    served = save(model := Patches(), randn(1, 3, 16, 16))
    agrees(served, model, randn(3, 3, 16, 16))
    assert served.inputs[0].shape == (None, 3, 16, 16) and len(served.entry_points["forward"].graphs) == 1
    assert not any("index" in entry.operator for entry in tw.explain(served).tuned)
