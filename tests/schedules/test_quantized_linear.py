import dataclasses
import math
import random
import re

import pytest
import torch
from magnitudes import ROUNDING_FORMATS, assert_rounds_any_magnitude
from random_formats import random_operator

import tilewright as tw
from tilewright.measure.check import check
from tilewright.ops import registry
from tilewright.ops.packing import code_panels
from tilewright.ops.weights.bits import pack_bits
from tilewright.quantization.checkpoints.gguf.blocks import TYPES
from tilewright.search_space.hardware import ISAS, Hardware, detect
from tilewright.search_space.operators.quantized_embedding import QuantizedEmbedding
from tilewright.search_space.space import Workload
from tilewright.search_space.weight_formats import CPU_CODE_TYPES as CODE_TYPES

# Each instruction set that runs here, bare and with the extensions that this CPU has.
MACHINES = list(
    dict.fromkeys(
        dataclasses.replace(detect(), isa=name, extensions=extensions)
        for name, isa in ISAS.items()
        if isa.flags <= detect().flags
        for extensions in ((), tuple(sorted(isa.extensions & detect().flags)))
    )
)
INTEGERS = [name for name, codes in CODE_TYPES.items() if codes.integer]
every_machine = pytest.mark.parametrize("hardware", MACHINES, ids=lambda h: "+".join((h.isa, *h.extensions)))


def space_of(op, hardware=None, threads=2):
    return registry.space_of(Workload(op, op.sizes[-1], hardware or detect(), threads))


def assert_correct(kernel):
    op = kernel.op
    constants, cases = registry.tensor_side(op).cases(op.sizes[-1], torch.Generator().manual_seed(1))
    check(kernel.bind(**constants), cases, getattr(torch, op.out_dtype))
    assert cases[-1].expected.isfinite().float().mean() > 0.5


def each_dot(space):
    return [space.nearest({"dot": dot}) for dot in space.knobs[1].choices(space.analytic_best)]


@pytest.mark.parametrize("seed", range(120))
def test_random_formats_and_knobs_match_the_reference(build, seed):
    rng = random.Random(seed)
    op = random_operator(rng)
    hardware = dataclasses.replace(rng.choice(MACHINES), l1=rng.choice([4, 32]) << 10, l2=rng.choice([32, 1024]) << 10)
    space = space_of(op, hardware, threads=rng.choice([1, 2, 3, 8]))
    assert_correct(build(space, space.sample(rng)))


@every_machine
@pytest.mark.parametrize("kind", [name for name in TYPES if name not in ("Q4_0", "Q4_1", "Q8_0")])
def test_the_formats_of_gguf_match_the_reference(build, kind, hardware):
    rng = random.Random(kind)
    for m, activations, decode in (
        (1, "int8", "registers"),
        (37, "int8", "tile"),
        (rng.choice([2, 29]), "float32", None),
    ):
        op = tw.ops.quantized_linear(m, rng.randint(20, 90), 512, TYPES[kind].format, activations=activations)
        space = space_of(op, hardware)
        assert_correct(build(space, space.nearest({**space.sample(rng), "decode": decode})))


@pytest.mark.parametrize("seed", range(24))
def test_an_embedding_reads_the_packed_weight_of_a_linear_layer(build, seed):
    rng = random.Random(seed)
    form = list(TYPES.values())[seed].format if seed < len(TYPES) else random_operator(rng).weight
    form, k = dataclasses.replace(form, act_order=False), 512 if form.subgroup_size else rng.randint(1, 300)
    op = QuantizedEmbedding(tw.Dynamic(5), rng.randint(1, 200), k, form, rng.choice(["float32", "bfloat16"]))
    hardware = rng.choice(MACHINES)
    space, head = space_of(op, hardware), space_of(tw.ops.quantized_linear(tw.Dynamic(1, 16), op.n, k, form), hardware)
    assert space.layouts({}) == head.layouts(head.sample(rng))
    assert_correct(kernel := build(space, space.analytic_best))
    weight, panels = registry.tensor_side(op).sample(1, torch.Generator())["weight"], space.panels
    chosen = torch.tensor(sorted({0, op.n // 2, op.n - 1}))
    rows = code_panels.unpack(code_panels.pack(weight.tensors, panels), panels, chosen)
    assert torch.equal(rows.dequantize(), weight.dequantize()[chosen])
    for wrong in (-1, op.n):
        with pytest.raises(tw.InputError, match="out of range"):
            kernel(torch.tensor([0, wrong]), weight)


@pytest.mark.parametrize("seed", range(60))
def test_unpacking_gives_back_the_portable_tensors(seed):
    rng = random.Random(seed)
    space = space_of(
        random_operator(rng), Hardware("test", rng.choice([name for name, isa in ISAS.items() if not isa.gpu]))
    )
    weight = registry.tensor_side(space.op).cases(1, torch.Generator().manual_seed(0))[0]["weight"]
    panels = space.layouts(space.sample(rng))["weight"]
    again = code_panels.unpack(code_panels.pack(weight.tensors, panels), panels)
    assert again.format == weight.format
    assert torch.equal(again.dequantize(), weight.dequantize())


@pytest.mark.parametrize("activations", ["float32", "int8"])
@pytest.mark.parametrize(("k", "group_size"), [(4304, 32), (576, 128)])
def test_a_short_last_group(build, k, group_size, activations):
    weight, x = tw.QuantizedWeight.from_float(torch.randn(40, k), "uint4", group_size), torch.randn(3, k)
    space = space_of(tw.ops.quantized_linear(3, 40, k, weight.format, activations=activations))
    kernel, exact = build(space, space.analytic_best), x @ weight.dequantize().T
    assert_correct(kernel)
    assert (kernel(x, weight) - exact).norm() / exact.norm() < (1e-2 if activations == "int8" else 1e-5)


@every_machine
@pytest.mark.parametrize("dtype", CODE_TYPES)
def test_every_code_decodes_to_its_level_at_every_position(build, dtype, hardware):
    form, k = tw.WeightFormat(dtype, scales="none"), 32
    valid = torch.tensor([code for code, level in enumerate(form.codes.levels) if not math.isnan(level)])
    codes = valid[(torch.arange(len(valid))[:, None] + torch.arange(k)) % len(valid)]
    weight = tw.QuantizedWeight(form, codes.shape, pack_bits(codes.byte(), form.codes.bits))
    space = space_of(tw.ops.quantized_linear(k, len(valid), k, form), hardware)
    y = build(space, space.nearest({"rows": 1}))(torch.eye(k), weight)
    assert torch.equal(y.T, torch.tensor(form.codes.levels)[codes])


@every_machine
@pytest.mark.parametrize("dtype", INTEGERS)
def test_single_bits_and_extreme_codes_come_out_exact(build, dtype, hardware):
    form, k = tw.WeightFormat(dtype, scales="none"), 256
    bits, largest = form.codes.bits, form.codes.grid[-1]
    single_bits = [torch.eye(k)[:64] * 2**bit for bit in range(bits)]
    codes = torch.cat([*single_bits, torch.full((1, k), largest), torch.zeros(1, k)]).byte()
    weight = tw.QuantizedWeight(form, codes.shape, pack_bits(codes, bits))
    x = torch.stack([torch.full((k,), 127), torch.full((k,), -127), torch.full((k,), -128), torch.arange(k) - 128])
    space = space_of(tw.ops.quantized_linear(4, len(codes), k, form, dtype="int8"), hardware)
    for knobs in each_dot(space):
        y = build(space, knobs)(x.to(torch.int8), weight)
        assert y.dtype == torch.int32
        assert torch.equal(y.long(), x @ (codes.long() - form.codes.offset).T), knobs


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_every_8_bit_input_widens_as_in_torch(build, dtype):
    x = torch.arange(256, dtype=torch.uint8).view(getattr(torch, dtype))[:, None]
    weight = tw.QuantizedWeight.from_float(torch.ones(1, 1), "fp8_e4m3", scales="none")
    space = space_of(tw.ops.quantized_linear(256, 1, 1, weight.format, dtype=dtype))
    torch.testing.assert_close(build(space, space.analytic_best)(x, weight), x.float(), rtol=0, atol=0, equal_nan=True)


def test_int4_inputs_are_twos_complement_with_the_low_nibble_first(build):
    weight = tw.QuantizedWeight.from_float(torch.eye(4), "int4", scales="none")
    space = space_of(tw.ops.quantized_linear(1, 4, 4, weight.format, dtype="int4"))
    x = torch.tensor([[0x87, 0x1F]], dtype=torch.uint8).view(torch.int8)
    assert build(space, space.analytic_best)(x, weight).tolist() == [[7, -8, -1, 1]]


@pytest.mark.parametrize("form", ROUNDING_FORMATS, ids=str)
def test_rounding_x_keeps_nans_in_their_rows_and_copes_with_any_magnitude(build, form):
    def kernel_of(op):
        return build(space := space_of(op), space.analytic_best)

    assert_rounds_any_magnitude(kernel_of, form)


@pytest.mark.parametrize("dtype", CODE_TYPES)
@pytest.mark.parametrize(("n", "k", "group_size"), [(1536, 576, 128), (1000, 4304, 32), (4096, 4096, None)])
def test_a_packed_weight_takes_little_more_than_its_codes_scales_and_zeros(dtype, n, k, group_size):
    op = tw.ops.quantized_linear(1, n, k, dtype, group_size=group_size, activations="int8" * (dtype in INTEGERS))
    space = space_of(op, Hardware("test", "avx512"))
    assert all(space.layouts(knobs)["weight"].bytes <= 1.1 * op.constants[0].bytes_at(1) for knobs in each_dot(space))


@pytest.mark.parametrize(
    ("isa", "extension", "dtype", "dot", "instruction"),
    [
        ("avx512", "avx512_vnni", "uint4", "vnni", "vpdpbusd.*zmm"),
        ("avx2", "avx_vnni", "int8", "vnni", "vpdpbusd.*ymm"),
        ("avx2", None, "uint4", "maddubs", "vpmaddubsw.*ymm"),
        ("avx2", None, "int8", "portable", "vpmaddwd.*ymm"),
        ("avx2", None, "uint2", "lookup", "vpshufb.*ymm"),
        ("sse2", None, "uint4", "portable", "pmaddwd"),
        ("neon", "asimddp", "uint4", "sdot", "sdot"),
        ("neon", None, "uint1", "lookup", "tbl"),
    ],
)
def test_each_instruction_set_gets_its_integer_instruction(compiled, isa, extension, dtype, dot, instruction):
    op = tw.ops.quantized_linear(1, 256, 256, dtype, group_size=64, activations="int8")
    space = space_of(op, Hardware("test", isa, (extension,) if extension else ()))
    knobs = space.nearest({"dot": dot})
    assert knobs["dot"] == dot and space.flags(knobs) == space.workload.hardware.flags
    assert len(re.findall(instruction, compiled(space, knobs).inspect_source("asm"))) >= knobs["vectors"]
