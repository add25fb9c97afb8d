"""Bound kernels and low-bit layers under torch.compile and torch.export, and in other processes."""

import copy
import gc
import pickle

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import tilewright as tw
from tilewright.graph.low_bit import operators as low_bit_operators
from tilewright.quantization import quantized_linear

pytestmark = pytest.mark.filterwarnings("ignore:.*(default schedule|deprecated|beta state)")
K = 48
ROWS = tw.Dynamic(8)
NO_COMPILER = {"CC": "none", "TILEWRIGHT_CACHE": "/dev/null/none"}


class Calls(torch.nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x * 2)


def low_bit(**source):
    weight = tw.QuantizedWeight.from_float(torch.randn(20, K), "uint4", group_size=16)
    return tw.QuantizedLinear(weight, torch.randn(20), m=ROWS, activations="int8", **source)


def scored(x, weight, scale):
    return {"turned": (x @ weight * scale).T, "best": x.argmax(1)[::2], "name": "fixed"}


@pytest.fixture(scope="module")
def models(tuned_once, operators):
    """Each makes a model of one kernel, which takes any number of rows."""

    def load(op):
        return tw.load(op, tuned_once, fallback=True)

    matrix, x = (torch.randn(30, K) * (torch.rand(30, K) < 0.2)).to_sparse_csr(), torch.randn(8, K)
    program = load(tw.ops.from_function(scored, (x, torch.randn(K, 16), 2.0), dynamic={0: {0: ROWS}}, constants=[1]))
    fused = load(tw.ops.from_function(lambda x: (x.relu(), x.sum(1)), x, dynamic={0: {0: ROWS}}))
    sparse = load(tw.ops.spmm(matrix, tw.Dynamic(1, 8)))
    return {
        "linear": lambda: Calls(
            load(operators["dynamic"]).bind(torch.randn(70, K)), lambda f, x: f(x, residual=x[:, :1].expand(-1, 70)) + 1
        ),
        "program": lambda: Calls(program.bind(torch.randn(K, 16)), lambda f, x: f(x, 0.5)["turned"].flatten()),
        "fused": lambda: Calls(fused, lambda f, x: f(x)),
        "sparse": lambda: Calls(sparse.bind(matrix), lambda f, x: f(x.T)),
        "low-bit": lambda: Calls(low_bit(db=tuned_once, fallback=True), lambda f, x: f(x)),
    }


KINDS = pytest.mark.parametrize("kind", ["linear", "program", "fused", "sparse", "low-bit"])


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def agree(run, model):
    for rows in (5, 8, 33):
        x = torch.randn(rows, K)
        torch.testing.assert_close(run(x), model(x), rtol=0, atol=0)


def exported(model, strict=False):
    return torch.export.export(
        model, (torch.randn(6, K),), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}], strict=strict
    )


@KINDS
@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_one_graph_serves_all_sizes_and_constants(models, kind, backend):
    first, second = models[kind](), models[kind]()
    second.call = first.call
    run = torch.compile(lambda model, x: model(x), backend=backend, fullgraph=True, dynamic=True)
    run(first, torch.randn(7, K))
    with torch.compiler.set_stance("fail_on_recompile"):
        agree(lambda x: run(first, x), first)
        agree(lambda x: run(second, x), second)


@KINDS
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_outlives_its_model(models, kind, strict):
    model, x = models[kind](), torch.randn(11, K)
    run = exported(model, strict).run_decompositions().module()
    agree(run, model)
    expected = model(x)
    del model
    gc.collect()
    torch.testing.assert_close(run(x), expected, rtol=0, atol=0)


def test_a_fake_result_is_laid_out_as_the_real_one(models):
    layer, x = models["program"]().layer, torch.randn(9, K)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fake = layer(mode.from_tensor(x), 3)
    real = layer(x, 3)
    assert fake.pop("name") == "fixed"
    assert all(
        (y.shape, y.stride(), y.dtype) == (real[n].shape, real[n].stride(), real[n].dtype) for n, y in fake.items()
    )


def test_out_is_filled_and_no_gradient_is_promised(models):
    layer, x, total = models["linear"]().layer, torch.randn(3, K, requires_grad=True), torch.randn(3, 70)
    expected = layer(x, total)
    result = torch.compile(lambda: layer(x, residual=total, out=total), backend="aot_eager", fullgraph=True)()
    assert result is total and torch.equal(total, expected) and not result.requires_grad


def test_packing_within_compiled_code_runs_outside_the_graph(tuned_once, operators):
    kernel, x, weight = tw.load(operators["decode"], tuned_once), torch.randn(1, 24), torch.randn(40, 24)
    run = torch.compile(lambda x: kernel(x + 0, weight) + kernel.bind(weight)(x), backend="eager", dynamic=True)
    assert torch.equal(run(x), 2 * kernel(x, weight))


def test_another_process_needs_no_database_and_no_compiler(models, python, tmp_path):
    x = torch.randn(9, K)
    for kind, make in models.items():
        model = make()
        torch.export.save(exported(model), tmp_path / f"{kind}.pt2")
        torch.save((x, model(x)), tmp_path / f"{kind}.pt")
    layers = {kind: models[kind]().layer for kind in ("linear", "program", "fused", "sparse")}
    inputs = {"linear": (x, torch.randn(9, 70)), "program": (x, 2.0), "fused": (x,), "sparse": (x.T,)}
    calls = [(layer, inputs[kind], layer(*inputs[kind])) for kind, layer in layers.items()]
    (tmp_path / "calls").write_bytes(pickle.dumps(calls))
    source = """
import pathlib, pickle, sys
sys.modules["tvm"] = None
import torch
from tilewright import load

folder = pathlib.Path(sys.argv[1])
for path in folder.glob("*.pt2"):
    x, expected = torch.load(path.with_suffix(".pt"))
    torch.testing.assert_close(torch.export.load(path).module()(x), expected)
    print("program")
for layer, inputs, expected in pickle.loads((folder / "calls").read_bytes()):
    assert repr(layer(*inputs)) == repr(expected)
    print("layer")
"""
    assert python(source, tmp_path, **NO_COMPILER).split() == ["program"] * 5 + ["layer"] * 4


def test_copies_give_the_same_results_also_where_they_are_sparse(models, tuned_once):
    layer, x = models["sparse"]().layer, torch.randn(K, 4)
    assert torch.equal(copy.deepcopy(layer)(x), layer(x))
    matrix, a, b = torch.eye(6).to_sparse_csc(), torch.randn(6, 8), torch.randn(8, 6)
    layer = tw.load(tw.ops.sddmm(matrix, 8), tuned_once, fallback=True).bind(matrix)
    torch.testing.assert_close(pickle.loads(pickle.dumps(layer))(a, b), layer(a, b))
    torch.testing.assert_close(torch.compile(lambda: layer(a + 0, b), backend="eager")(), layer(a, b))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda code, state, text: (code.roll(1), state, text), "damaged"),
        (lambda code, state, text: (code, [state[0].half()], text), "converted or replaced"),
        (lambda code, state, text: (code, state, text.replace('"version": 1', '"version": 2')), "newer Tilewright"),
        (lambda code, state, text: (code, state, text.replace('"flags": [', '"flags": ["new", ')), "lacks new"),
    ],
)
def test_a_saved_kernel_that_cannot_run_says_why(models, change, cause):
    layer = models["linear"]().layer
    arguments = change(layer._content, layer._state, layer._description)
    with pytest.raises(tw.Error, match=cause):
        torch.ops.tilewright.kernel([torch.randn(2, K), torch.randn(2, 70)], torch.tensor([0]), *arguments)


def test_a_low_bit_layer_is_traced_as_one_node_on_request(tmp_path):
    layer = low_bit(db=tmp_path / "none.db")
    with low_bit_operators.as_nodes():
        module = make_fx(layer, tracing_mode="fake", _allow_non_fake_inputs=True)(torch.randn(3, K))
    (call,) = module.graph.find_nodes(op="call_function", target=torch.ops.tilewright.quantized_linear.default)
    assert low_bit_operators.carried_by(getattr(module, call.args[1].target)) is layer.low_bit_weight


def test_an_uncompiled_layer_uses_an_offered_bundle_or_else_torch(tuned_once, operators, tmp_path):
    layer, x = low_bit(db=tmp_path / "none.db"), torch.randn(2, 3, K)
    other, bundle = copy.deepcopy(layer), tw.export(operators["decode"], tmp_path / "kernels", tuned_once)
    quantized_linear.offer_bundle([layer, other], bundle)
    with pytest.warns(UserWarning, match="slowly in torch"):
        in_torch = layer(x)
    tw.tune(other.op, tmp_path / "own.db", trials=1, progress=False)
    tw.export(other.op, bundle, tmp_path / "own.db")
    torch.testing.assert_close(other(x), in_torch, atol=1e-4, rtol=1e-4)
    assert other.low_bit_weight.kernel.fallback is None
