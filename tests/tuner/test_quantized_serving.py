import copy
import json
import pickle

import pytest
import torch

import tilewright as tw
from tilewright.ops import registry
from tilewright.search_space.hardware import detect
from tilewright.workloads import files

N, K = 70, 208
OPTIONS = {"m": tw.Dynamic(1, 24), "activations": "int8", "epilogue": "relu"}


def layer_of(seed=0, **source):
    generator = torch.Generator().manual_seed(seed)
    weight = tw.QuantizedWeight.from_float(torch.randn(N, K, generator=generator), "uint4", group_size=64)
    return tw.QuantizedLinear(weight, torch.randn(N, generator=generator), **OPTIONS, **source)


@pytest.fixture(scope="module")
def db(tmp_path_factory, private_cache):
    path, layer = tmp_path_factory.mktemp("quantized") / "tuning.db", layer_of()
    inputs = {"x": torch.randn(5, K), "weight": layer.weight, "bias": layer.bias}
    tw.tune(layer.op, path, trials=2, threads=2, inputs=inputs, progress=False)
    return path


def test_a_tuned_module_runs_at_any_m_from_a_database_and_from_a_bundle(db, tmp_path):
    layer = layer_of(db=db)
    bundled = layer_of(bundle=tw.export(layer.op, tmp_path / "kernels", db))
    for shape in ((K,), (0, K), (2, 9, K), (100, K)):
        x = torch.randn(shape)
        exact = torch.nn.functional.linear(x, layer.weight.dequantize(), layer.bias).relu()
        assert (layer(x) - exact).norm() <= 0.02 * exact.norm()
        assert torch.equal(bundled(x), layer(x))


def test_an_untuned_module_says_so(tmp_path):
    with pytest.raises(tw.NotTuned, match="no database"):
        layer_of(db=tmp_path / "none.db")(torch.randn(K))


def test_a_state_dict_is_portable_and_is_repacked_on_load(db):
    source, target, x = layer_of(1, db=db), torch.nn.Sequential(layer_of(2, db=db)), torch.randn(3, K)
    before = torch.nn.Sequential(source).state_dict()
    y = source(x)
    state = torch.nn.Sequential(source).state_dict()
    assert list(state) == ["0.format", "0.codes", "0.scales", "0.zeros", "0.bias"]
    assert all(torch.equal(state[name], before[name]) for name in state)
    assert not torch.equal(target(x), y)
    target.load_state_dict(state)
    state["0.codes"].zero_()
    assert torch.equal(target(x), y)
    assert torch.equal(copy.deepcopy(source)(x), y) and torch.equal(pickle.loads(pickle.dumps(source))(x), y)


@pytest.mark.skipif(detect().isa == "neon", reason="there is no narrower instruction set")
def test_a_layer_saved_under_one_tile_layout_loads_under_another(db, monkeypatch):
    source, x = layer_of(1, db=db), torch.randn(3, K)
    y, state = source(x), source.state_dict()
    monkeypatch.setenv("TILEWRIGHT_ISA", "sse2")
    target = layer_of(2, db=db, fallback=True)
    target.load_state_dict(state)
    with pytest.warns(UserWarning, match="default schedule"):
        torch.testing.assert_close(target(x), y, rtol=1e-5, atol=1e-4)
    assert target.low_bit_weight.kernel.code.layouts != source.low_bit_weight.kernel.code.layouts


def test_children_and_buffers_are_saved_and_loaded_too():
    layers = [layer_of(seed) for seed in (1, 2)]
    for number, layer in enumerate(layers):
        layer.adapter = torch.nn.Linear(2, 2)
        layer.register_buffer("smoothing", torch.tensor(number))
    layers[0].load_state_dict(layers[1].state_dict())
    assert layers[0].smoothing == 1 and torch.equal(layers[0].adapter.weight, layers[1].adapter.weight)


def test_the_first_version_of_the_state_loads():
    form = {"dtype": "int2", "group_size": 4, "scales": "group", "zeros": "none", "scale_dtype": "float16"}
    described = json.dumps({"version": 1, "shape": [1, 6], **form, "act_order": True})
    layer = tw.QuantizedLinear(tw.QuantizedWeight.from_float(torch.ones(1, 6), "uint8"))
    state = {
        "format": torch.tensor(list(described.encode()), dtype=torch.uint8),
        "codes": torch.tensor([[0b11100100, 0b0011]], dtype=torch.uint8),
        "scales": torch.tensor([[1, 10]], dtype=torch.float16),
        "order": torch.tensor([5, 4, 3, 2, 1, 0], dtype=torch.int32),
    }
    layer.load_state_dict(state)
    assert layer.weight.dequantize().tolist() == [[-20, 10, 1, 0, -1, -2]]
    assert layer.op.weight.dtype == "int2"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"zeros": torch.zeros(N, 4)}, r"zeros must be uint8 of shape \(70, 4\), not float32"),
        ({"bias": torch.zeros(3)}, r"bias must be .* \(70,\)"),
        ({"order": torch.arange(K).int()}, "has order, and this layer has no place"),
        ({"scales": None}, "scales is missing"),
        ({"format": torch.zeros(9, dtype=torch.uint8)}, "does not describe a weight"),
        ({"format": torch.tensor(list(b'{"version":2,"shape":[1,1]}')).byte()}, "needs a newer Tilewright"),
    ],
)
def test_a_bad_state_changes_nothing(change, message):
    layer, state = layer_of(1), {**layer_of(2).state_dict(), **change}
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({name: value for name, value in state.items() if value is not None}, strict=False)
    assert torch.equal(layer.weight.codes, layer_of(1).weight.codes)


def test_bind_names_what_it_expected(db):
    layer = layer_of()
    kernel, floats = tw.load(layer.op, db), torch.randn(N, K)
    for weight, message in (
        (floats, "must be a tilewright.QuantizedWeight, not a Tensor"),
        (tw.QuantizedWeight.from_float(floats, "uint4", 32), "group_size=64.* not .*group_size=32"),
        (tw.QuantizedWeight.from_float(floats[:8], "uint4", 64), r"shape \(70, 208\), not \(8, 208\)"),
    ):
        with pytest.raises(tw.InputError, match=message):
            kernel.bind(weight, layer.bias)


def test_an_order_that_was_changed_after_its_check_never_reaches_a_kernel():
    form = tw.WeightFormat("int8", scales="none", act_order=True)
    weight = tw.QuantizedWeight(form, (1, 2), torch.zeros(1, 2).byte(), order=torch.tensor([1, 0]).int())
    weight.order[0] = 10**9
    with pytest.raises(tw.InputError, match="each of 0 to 1 once"):
        tw.QuantizedLinear(weight)


def test_the_command_line_tunes_and_benchmarks(cli, tmp_path):
    target = ["quantized_linear", "--m", 2, "--n", 64, "--k", 256, "--weight", "int8", "--group-size", 32]
    target += ["--activations", "int8", "--bias", "--db", tmp_path / "t.db"]
    assert cli("tune", *target, "--trials", 1)[0] == 0
    status, out, _ = cli("bench", *target, "--rounds", 2, "--format", "json")
    (row,) = json.loads(out)
    assert status == 0 and row["over_onnxruntime"] > 0 and row["over_onnxruntime_dynamic"] > 0
    assert max(row["error"], row["peer_error"]) < 0.2


def test_a_workload_file_mixes_families(tmp_path):
    path = tmp_path / "mixed.csv"
    header = "op;m;n;k;Weight;Group Size;activations;dtype;alpha\n"
    path.write_text(
        header + "linear;1;8;64;;;;;2\nQuantized Linear;1;8;64;NF4;32.0;FP32;e4m3;1\nquantized_linear;1;8;64;;-1"
    )
    operators = [op for _, op in files.read(path)]
    assert operators == [
        tw.ops.linear(1, 8, 64, alpha=2),
        tw.ops.quantized_linear(1, 8, 64, "nf4", group_size=32, dtype="float8_e4m3fn"),
        tw.ops.quantized_linear(1, 8, 64, "uint4"),
    ]
    assert [registry.operator_from(op.to_dict()) for op in operators] == operators
    path.write_text(header + "linear;1;8;64;int4")
    with pytest.raises(tw.InputError, match=r"row 2.*weight is not a field of linear"):
        files.read(path)


def test_naming_and_packing_load_no_compiler(python):
    source = """
import sys, torch, tilewright as tw
tw.QuantizedLinear(tw.QuantizedWeight.from_float(torch.ones(4, 4), "nf4")).state_dict()
tw.ops.from_bitblas(N=4, K=4, W_dtype="nf4")
print(sorted({"tvm", "xgboost", "bitblas"} & set(sys.modules)))
"""
    assert python(source).strip() == "[]"
