"""From tuning a model to serving it, on real records."""

import collections
import dataclasses
import warnings

import pytest
import torch
import transformers
from torch import nn, randn
from torch.testing import assert_close

import tilewright as tw
from tilewright.records.store.store import Store
from tilewright.search import budget
from tilewright.search.session import TuningTask

NETWORK = """
def network(layers):
    torch.manual_seed(0)
    parts = (part for _ in range(layers) for part in (nn.Linear(64, 64), nn.GELU(), nn.LayerNorm(64)))
    return nn.Sequential(*parts).eval()
"""
exec(NETWORK, scope := {"torch": torch, "nn": nn})
network = scope["network"]


def copy_with(source, target, change):
    with Store(source) as old, Store(target, write=True) as new:
        new.add(change(record) for record in old.records())
    return target


def torch_is_slow(record):
    return dataclasses.replace(record, baseline_seconds=1.0)


@pytest.fixture(scope="module")
def tuned(tmp_path_factory):
    """A result, and its records as if torch had lost every time."""
    folder = tmp_path_factory.mktemp("tuned")
    result = tw.tune_model(network(32), (randn(1, 24, 64),), db=folder / "real.db", trials=2, progress=False)
    return result, copy_with(folder / "real.db", folder / "tuning.db", torch_is_slow)


def test_each_distinct_operator_is_tuned_once(tuned):
    result, _ = tuned
    assert sorted(each.op.family for each in result.results) == ["group", "linear"] and not result.skipped
    assert [sum(record.stage == "trial" for record in each.records) for each in result.results] == [2, 2]
    assert all(each.best.name.endswith("+31") for each in result.results)


@pytest.mark.parametrize("way", ["compile", "back end", "dynamic back end"])
def test_a_new_size_needs_no_new_kernel(tuned, monkeypatch, way):
    model, (_, db) = network(2), tuned
    monkeypatch.setattr("tilewright.measure.pool.processes", None)
    options = {"backend": "tilewright", "options": {"db": str(db)}, "dynamic": way == "dynamic back end" or None}
    fast = tw.compile(model, db) if way == "compile" else torch.compile(model, **options)
    for shape in ((1, 24), (1, 37), (5, 3), (1, 1), (2, 1)):
        assert_close(fast(x := randn(*shape, 64)), model(x), atol=1e-4, rtol=1e-4)
    explanation = tw.explain(fast)
    assert len(explanation.tuned) == 2 and not explanation.fallback
    assert sum(entry.share for entry in explanation.tuned) == pytest.approx(1)
    assert {entry.modules for entry in explanation.tuned} == {("0", "3"), ("2", "5")}


def test_torch_runs_what_it_ran_faster_and_what_was_not_tuned(tuned, db):
    def norms_lose(record):
        lost = dataclasses.replace(record, seconds=2.0, samples=(2.0,) * 3)
        return lost if record.operator["family"] == "group" else record

    model = nn.Sequential(*network(1), nn.Linear(64, 3), nn.LogSigmoid())
    fast = tw.compile(model, copy_with(tuned[1], db, norms_lose))
    assert_close(fast(x := randn(1, 9, 64)), model(x))
    explanation = tw.explain(fast)
    reasons = {entry.modules: entry.reason for entry in explanation.fallback}
    assert "torch was faster" in reasons["2",] and "has no kernel for it" in reasons["3",] and reasons["4",]
    assert "torch was faster" in str(explanation) and len(explanation.tuned) == 1


@pytest.mark.parametrize("way", ["compile", "back end"])
def test_there_is_a_warning_if_nothing_tuned_ran(tuned, db, way):
    def compiled(path):
        if way == "compile":
            return tw.compile(model, path)
        return torch.compile(model, backend="tilewright", options={"db": path})

    model, x = network(1), randn(2, 4, 64)
    with pytest.warns(match="no tuned kernel ran.*has nothing tuned"):
        assert_close(compiled(db)(x), model(x))
    assert not db.exists()
    with torch.enable_grad(), pytest.warns(match="need gradients"):
        (fast := compiled(tuned[1]))(x).square().sum().backward()
    assert model[0].weight.grad.any() and any("gradients" in entry.reason for entry in tw.explain(fast).fallback)
    with warnings.catch_warnings(action="error"):
        fast(x)


def test_a_bundle_serves_with_no_compiler(tuned, tmp_path, python):
    tw.export(tw.compile(network(2), tuned[1]), tmp_path / "kernels")
    source = f"""
import sys
sys.modules.update(tvm=None, xgboost=None, rich=None, typer=None, platformdirs=None)
import torch, tilewright as tw
from torch import nn
{NETWORK}
model, x = network(2), torch.randn(3, 5, 64)
fast = tw.compile(model, bundle=sys.argv[1])
with torch.no_grad():
    torch.testing.assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)
print(len(tw.explain(fast).tuned), len(tw.explain(fast).fallback))
"""
    environment = {"CC": "missing", "PATH": "", "TILEWRIGHT_CACHE": str(tmp_path / "cache")}
    assert python(source, tmp_path / "kernels", **environment).split() == ["2", "0"]


def test_an_exported_file_gives_the_same_operators(tuned, tmp_path, cli, db):
    program = torch.export.export(network(2), (randn(1, 24, 64),))
    torch.export.save(program, tmp_path / "model.pt2")
    status, out, _ = cli("tune-model", tmp_path / "model.pt2", "--db", db, "--trials", 1)
    assert status == 0 and "layer norm" in out
    fast = tw.compile(network(2), copy_with(db, tmp_path / "served.db", torch_is_slow))
    fast(randn(1, 24, 64))
    assert len(tw.explain(fast).tuned) == 2


def test_a_real_language_model_generates_the_same_tokens(db, tmp_path):
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, n_layer=2)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    result = tw.tune_model(
        model, kwargs=tokenizer("A tuner is a", return_tensors="pt"), db=db, trials=1, progress=False
    )
    fast = tw.compile(model, copy_with(db, tmp_path / "served.db", torch_is_slow))
    prompt = tokenizer("The fastest way to multiply two matrices is", return_tensors="pt")
    options = {"max_new_tokens": 12, "do_sample": False}
    assert torch.equal(fast.generate(**prompt, **options), model.generate(**prompt, **options))
    explanation = tw.explain(fast)
    assert all(entry.operator.startswith("aten.") for entry in explanation.fallback), explanation
    assert any("gelu_tanh" in entry.operator for entry in explanation.tuned)
    assert sum("attention" in each.op.to_dict().get("text", "") for each in result.results) >= 2  # prefill and decode


def test_the_budget_covers_everything_first_then_goes_where_the_time_is(record):
    class Session:
        rounds, best = [], collections.defaultdict(dict)

        def search(self, shares, shortest=0):
            self.rounds.append({job.name: share for job, share in shares.items()})
            for job in shares:
                self.best[job.op][job.size] = record(seconds={"dear": 1e-3, "cheap": 1e-4, "trifle": 1e-8}[job.name])

    names = ("cheap", "trifle", "dear")
    budget.spend(Session(), {TuningTask(tw.ops.linear(8, 64, len(name)), 8, name, "warm"): 10 for name in names})
    first, second = Session.rounds
    assert first == dict.fromkeys(names, 0)
    assert list(second) == ["dear", "cheap"] and second["dear"] > 2.5 * second["cheap"]


def test_tuning_leaves_the_model_and_its_inputs_as_they_were(db):
    class Adding(nn.Sequential):
        def forward(self, x):
            return super().forward(x.add_(1))

    model, x = Adding(nn.BatchNorm1d(8), nn.Dropout()), torch.zeros(4, 8)
    tw.tune_model(model, x, db=db, trials=1, progress=False)
    assert model.training and model[1].training and not x.any() and not model[0].running_mean.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda db: tw.compile("model", db), "torch module or a function"),
        (lambda db: tw.compile(network(1), db, bundle="kernels"), "not both"),
        (lambda db: tw.compile(network(1), bundle=db), "not a bundle"),
        (lambda db: tw.compile(network(1), db, threads=0), "threads must be"),
        (lambda db: tw.explain(network(1)), "from tilewright.compile"),
        (lambda db: tw.export(network(1), db), "from tilewright.compile"),
        (lambda db: tw.export(tw.compile(network(1), db), db.parent), "tune_model first"),
        (lambda db: tw.tune_model(network(1), randn(2, 5), db=db), "fails on its example inputs"),
        (lambda db: tw.tune_model(network(1), randn(64), db=db, length=4), "no length axis"),
        (lambda db: tw.tune_model(network(1), randn(2, 64), db=db, generate=True), "generate=True"),
        (lambda db: tw.tune_model(network(1), randn(2, 64), db=db, time_limit=0), "time_limit=0"),
    ],
)
def test_bad_input_is_named(db, call, message):
    with pytest.raises(tw.Error, match=message):
        call(db)


def test_the_command_names_bad_input(cli, tmp_path):
    (tmp_path / "model.pt2").write_text("text")
    for arguments, message in [
        ([tmp_path / "model.pt2"], "not a .pt2 file"),
        ([tmp_path / "none.pt2"], "no file"),
        ([tmp_path], "cannot load the model"),
        ([tmp_path, "--length", "long"], "--length must list"),
    ]:
        status, _, error = cli("tune-model", *arguments)
        assert status == 2 and message in error


def test_an_encoder_and_a_decoder_generate_as_in_eager(in_torch):
    sizes = {"vocab_size": 99, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
    model = transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0)).eval()
    options = {"inputs": torch.randint(2, 99, (2, 7)), "max_new_tokens": 1, "return_dict_in_generate": True}
    ours, eager = (each.generate(**options, output_logits=True).logits for each in (in_torch(model), model))
    torch.testing.assert_close(ours, eager)
