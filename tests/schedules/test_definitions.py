"""Every family's definition in TE, built by TVM with no schedule, against its tuned kernel."""

import pytest
import released_cases
import torch
import tvm

import tilewright as tw
from tilewright.ops import codes, registry
from tilewright.ops.sparse.reader import is_sparse
from tilewright.quantization.checkpoints.gguf.blocks import TYPES
from tilewright.schedules.te import library
from tilewright.search_space.ir.library import STORED
from tilewright.search_space.operators.int8 import Int8Conv2d, Int8Linear
from tilewright.search_space.operators.quantized_embedding import QuantizedEmbedding

numbers, quantized = released_cases.numbers, released_cases.quantized


def low_bit(form, x, **options):
    op = tw.ops.quantized_linear(3, 5, 70, form, **options)
    rest = (numbers(*spec.shape_at(3)).to(getattr(torch, spec.dtype)) for spec in op.inputs[2:])
    return op, (x, quantized(form, 5, 70), *rest)


def dense(op):
    inputs = (numbers(*spec.shape_at(op.sizes[0]), salt=salt) for salt, spec in enumerate(op.inputs))
    scaled = zip(inputs, op.inputs, strict=True)
    return op, [(x * 64 if "int" in spec.dtype else x).to(getattr(torch, spec.dtype)) for x, spec in scaled]


def calibrated(op):
    constants, cases = registry.tensor_side(op).cases(op.sizes[0], torch.Generator().manual_seed(0))
    return op, [{**constants, **cases[0].variables}[spec.name] for spec in op.inputs]


def grouped():
    op, inputs, _ = released_cases.operators()["norm"]
    return registry.part(registry.FAMILIES["group"].operator)(op.digest, op.text, op.program), inputs


CASES = {name: lambda case=case: case[:2] for name, case in released_cases.operators().items()} | {
    "group": grouped,
    "scaled": lambda: dense(tw.ops.linear(3, 5, 7, bias=True, epilogue="residual+gelu_tanh", alpha=0.5, beta=2)),
    "rounded x": lambda: low_bit(
        tw.WeightFormat("uint3", 32), numbers(3, 70).sin(), activations="int8", epilogue="silu"
    ),
    "table": lambda: low_bit(tw.WeightFormat("nf4", 16, zeros="rescale", act_order=True), numbers(3, 70)),
    "subgroups": lambda: calibrated(tw.ops.quantized_linear(3, 5, 256, TYPES["Q5_K"].format)),
    "rows": lambda: calibrated(QuantizedEmbedding(3, 5, 256, TYPES["Q2_K"].format)),
    "integers": lambda: low_bit(
        tw.WeightFormat("int2", scales="none"), (numbers(3, 35) * 64).char(), dtype="int4", epilogue="residual"
    ),
    "int8 filters": lambda: dense(tw.ops.conv2d(1, 8, 7, 9, 6, (3, 2), dilation=2, groups=2, dtype="int8", bias=True)),
    "saturating": lambda: calibrated(Int8Linear(3, 5, 70, "uint8", "residual+relu", "uint8")),
    "calibrated": lambda: calibrated(Int8Linear(3, 5, 70, "codes", "residual+relu6", "codes", x_dtype="codes")),
    "calibrated filters": lambda: calibrated(
        Int8Conv2d(1, 8, 7, 9, 6, 3, padding=1, epilogue="hardswish", x_dtype="codes")
    ),
    "masked heads": lambda: dense(tw.ops.attention(2, 4, 5, 7, 8, kv_heads=2, mask="bool")),
}


def unscheduled(op, inputs, like):
    tensors, arguments, portable = registry.definition(op), [], []
    for value in inputs:
        if isinstance(value, tw.QuantizedWeight):
            portable = value.tensors.values()
        elif is_sparse(value):
            listed = value.to_sparse_coo().coalesce()
            arguments += [torch.arange(value.numel()).view(value.shape)[tuple(listed.indices())], listed.values()]
        else:
            arguments.append(codes.plain(value))
    out = torch.zeros(like.shape, dtype=like.dtype)
    function = tvm.tirx.build(tvm.te.create_prim_func(tensors), "llvm")
    given = [*(x.clone(memory_format=torch.contiguous_format) for x in (*arguments, *portable)), out]
    function(*(x[:, None] if x.ndim < len(tensor.shape) else x for x, tensor in zip(given, tensors, strict=True)))
    return out


@pytest.mark.parametrize("name", CASES)
def test_a_tuned_kernel_computes_its_definition(db, name):
    op, inputs = CASES[name]()
    tw.tune(op, db, trials=1, progress=False)
    actual = codes.plain(tw.load(op, db)(*inputs).to_dense())
    assert actual.count_nonzero()
    loose = {"atol": 1e-4, "rtol": 1e-4} if actual.dtype == torch.float32 else {}
    torch.testing.assert_close(actual, unscheduled(op, inputs, actual), **loose)


def test_every_family_has_a_case():
    assert {make()[0].family for make in CASES.values()} == set(registry.FAMILIES)


def test_the_stored_library_is_what_the_te_reads_as():
    assert STORED.read_text() == library.stored_form(), "run python -m tilewright.schedules.te.library"
