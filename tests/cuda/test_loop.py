"""Tuning, serving and models with target="cuda". The emulator stands in for the GPU."""

import pytest
import torch
from torch.testing import assert_close

import tilewright as tw
from tilewright.benchmark import gpu_peers
from tilewright.ops import registry

OP = tw.ops.linear(tw.Dynamic(4), 24, 512, dtype="float16", bias=True)


def test_tune_load_export_and_inspect(emulated, cli, db, tmp_path):
    best = tw.tune(OP, db, trials=3, target="cuda", progress=False).best
    assert (best.hardware["isa"], best.threads, best.cold, best.peak_flops) == ("sm_90", 1, True, None)
    with pytest.raises(tw.NotTuned):
        tw.load(OP, db)
    tw.export(OP, tmp_path / "kernels", db, target="cuda")
    with pytest.raises(tw.NotTuned, match="this CPU lacks sm_90"):
        tw.load(OP, bundle=tmp_path / "kernels")
    weight, bias, x = torch.randn(24, 512).half(), torch.randn(24).half(), torch.randn(2, 3, 512).half()
    layer = tw.load(OP, bundle=tmp_path / "kernels", target="cuda").bind(weight, bias)
    assert_close(layer(x), (x.float() @ weight.float().T + bias).half())
    assert "tw_mma_float16" in tw.kernel_source(best, "asm") and "blockIdx.x" in tw.kernel_source(best)
    assert not tw.check_records(db)
    commands = (("records", "show", "--reproduce"), ("records", "report", "-o", tmp_path / "report.html"))
    for command in (*commands, ("bench", "--target", "cuda", "--rounds", 2)):
        assert cli(*command, "--db", db)[0] == 0


def test_tune_model_finds_the_gpu(emulated, db):
    model = torch.nn.Sequential(torch.nn.Linear(16, 24), torch.nn.LayerNorm(24)).eval()
    tuned = tw.tune_model(model, torch.randn(4, 16), db=db, trials=1, progress=False)
    assert {(r.op.family, r.best.hardware["isa"]) for r in tuned.results} == {("linear", "sm_90"), ("group", "sm_90")}
    with torch.no_grad():
        assert_close(tw.jit(model, x := torch.randn(4, 16)), model(x))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_with_no_gpu_the_error_says_so(cli, db):
    status, _, errors = cli("tune", "linear", "--m", 1, "--n", 8, "--k", 8, "--target", "cuda", "--db", db)
    assert (status, "needs an NVIDIA GPU" in errors, db.exists()) == (1, True, False)
    with pytest.raises(tw.Error, match="needs an NVIDIA GPU"):
        tw.load(OP, db, target="cuda")


@pytest.mark.parametrize(
    ("op", "target", "message"),
    [(tw.ops.conv2d(1, 8, 8, 8, 8, 3), "cuda:sm_80", "no CUDA schedule"), (OP, "cuda:sm_75", "target must be one of")],
)
def test_what_has_no_gpu_kernel_is_named(tmp_path, op, target, message):
    with pytest.raises(tw.InputError, match=message):
        tw.write_pack(op, tmp_path / "pack", tmp_path / "none.db", target=target)
    assert not (tmp_path / "pack").exists()


@pytest.mark.parametrize(("weight", "zeros"), [("uint4", "quantized"), ("uint4", "rescale"), ("int4", "none")])
def test_torchs_int4_kernel_gets_the_same_weight(weight, zeros):
    op = tw.ops.quantized_linear(1, 16, 256, tw.WeightFormat(weight, 64, zeros=zeros))
    constants = registry.tensor_side(op).showcase(1, torch.Generator().manual_seed(0))[0]
    codes, notes = gpu_peers.int4_operands(op, constants)
    theirs = torch._weight_int4pack_mm_for_cpu(
        torch.eye(256).bfloat16(), torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1), 64, notes.contiguous()
    )
    assert_close(theirs.T.float(), constants["weight"].dequantize(), atol=3e-3, rtol=0)
