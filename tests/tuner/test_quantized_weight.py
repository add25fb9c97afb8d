import math

import pytest
import torch

import tilewright as tw
from tilewright.search_space.weight_formats import CODE_TYPES

Weight = tw.QuantizedWeight


def words(rows, bits):
    """Each row of codes as signed 32-bit words, by way of one long Python integer."""
    streams = [sum(code << bits * i for i, code in enumerate(row)) for row in rows.tolist()]
    count = math.ceil(rows.shape[1] * bits / 32)
    return torch.tensor([[stream >> 32 * i & 0xFFFFFFFF for i in range(count)] for stream in streams]).int()


def signed(*values):
    return torch.tensor([values]).int()


def gptq(bits=4, version=1, k=160, n=32, group_size=64, shuffled=False):
    """A layer's tensors, and its weight."""
    groups, generator = math.ceil(k / group_size), torch.Generator().manual_seed(bits)
    codes = torch.randint(2**bits, (n, k), generator=generator)
    zeros = torch.randint(1, 2**bits, (groups, n), generator=generator)
    scales = torch.rand(groups, n, generator=generator).half()
    g_idx = (torch.randperm(k, generator=generator) if shuffled else torch.arange(k)) // group_size
    tensors = {
        "qweight": words(codes, bits).T,
        "qzeros": words(zeros - (2 - version), bits),
        "scales": scales,
        "g_idx": g_idx.int(),
    }
    return tensors, (codes - zeros[g_idx].T) * scales[g_idx].T.float()


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq(bits, version, shuffled):
    tensors, expected = gptq(bits, version, shuffled=shuffled)
    weight = Weight.from_gptq(**tensors, bits=bits, version=version)
    assert weight.format == tw.WeightFormat(f"uint{bits}", 64, scale_dtype="float16", act_order=shuffled)
    assert torch.equal(weight.dequantize(), expected)


def with_zeros(word, **options):
    """Eight channels that each hold the codes 0 to 7, with this word of zero points."""
    return Weight.from_gptq(signed(*[0x76543210] * 8), signed(word), torch.ones(1, 8), **options)


@pytest.mark.parametrize(("word", "version", "misread"), [(0x77777777, 1, 7), (0x88888888, 2, 9)])
def test_symmetric_zero_points_of_the_other_version_are_refused(word, version, misread):
    codes = torch.arange(8.0).expand(8, 8)
    assert torch.equal(with_zeros(word, version=version).dequantize(), codes - 8)
    with pytest.raises(tw.InputError, match=f"symmetric version {version} .* Pass version={version}"):
        with_zeros(word, version=3 - version)
    assert torch.equal(with_zeros(word, version=3 - version, asymmetric=True).dequantize(), codes - misread)


def test_a_word_that_autogptq_may_have_damaged_needs_its_writer():
    for word, zeros in ((0x777773F2, [3, 0, 5, 8, 8, 8, 8, 8]), (0xF7777777, [8, 8, 8, 8, 8, 8, 8, 0])):
        assert with_zeros(word).zeros.flatten().tolist() == zeros
    for writer in (None, "autogptq"):
        with pytest.raises(tw.InputError, match=r"1 of 1 words that end in all ones\. If AutoGPTQ"):
            with_zeros(0xFFFFFFF2, writer=writer)
    assert with_zeros(0xFFFFFFF2, writer="gptqmodel").zeros.flatten().tolist() == [3, 0, 1, 1, 1, 1, 1, 1]


@pytest.mark.parametrize("dtype", [torch.int32, torch.uint32])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_version_1_zero_points_as_gptqmodel_writes_them(bits, dtype):
    tensors, _ = gptq(bits)
    zeros = torch.tensor([0, 0, 1, 2, 2**bits - 1])[torch.randint(5, (3, 32), generator=torch.manual_seed(0))]
    stored = words((zeros - 1) % 8, 3) if bits == 3 else words(zeros, bits) - words(torch.ones_like(zeros), bits)
    weight = Weight.from_gptq(**{**tensors, "qzeros": stored.view(dtype)}, bits=bits, writer="gptqmodel")
    assert weight.zeros.T.tolist() == zeros.tolist()


@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_a_refusal_comes_exactly_where_autogptq_has_lost_zero_points(bits):
    tensors, _ = gptq(bits)
    for place in range(32):
        zeros = torch.full((3, 32), 3)
        zeros[0, place] = 0
        stored, (word, bit) = words((zeros - 1) % 2**bits, bits), divmod(place * bits, 32)
        stored[0, word] |= -1 << bit
        layer = {**tensors, "qzeros": stored, "bits": bits}
        if Weight.from_gptq(**layer, writer="gptqmodel").zeros.T.tolist() == zeros.tolist():
            assert Weight.from_gptq(**layer).zeros.T.tolist() == zeros.tolist()
        else:
            with pytest.raises(tw.InputError, match="quantised again"):
                Weight.from_gptq(**layer)


def test_a_group_size_is_inferred_only_where_the_shapes_leave_no_doubt():
    tensors, expected = gptq(k=576, group_size=128)
    assert torch.equal(Weight.from_gptq(**{**tensors, "g_idx": None}).dequantize(), expected)
    tensors, expected = gptq(k=192, group_size=128)
    with pytest.raises(tw.InputError, match="pass group_size"):
        Weight.from_gptq(**{**tensors, "g_idx": None})
    assert torch.equal(Weight.from_gptq(**{**tensors, "g_idx": None}, group_size=128).dequantize(), expected)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"qzeros": torch.zeros(3, 32).half()}, r"qzeros must be int32.* \(3, 4\), not float16 of shape \(3, 32\)"),
        ({"qweight": torch.zeros(32, 20).int()}, r"qweight must be int32.* \(20, 32\), not int32 of shape \(32, 20\)"),
        ({"scales": None}, r"scales must be float32.* \(groups, n\), not None"),
        ({"scales": torch.full((3, 32), math.nan)}, "scales must be finite"),
        ({"g_idx": torch.arange(160).int()}, "g_idx must be from 0 to 2"),
        ({"g_idx": torch.arange(160).clamp(max=2).int()}, "every group but the last one size"),
        ({"bits": 5}, "bits must be 2, 3, 4 or 8"),
        ({"bits": 8}, r"qweight must be .* \(40, 32\)"),
        ({"version": 3}, "version must be from 1 to 2"),
        ({"writer": "exllama"}, "writer must be one of gptqmodel, autogptq"),
        ({"group_size": 32}, "g_idx has groups of 64"),
    ],
)
def test_inconsistent_gptq_tensors_are_named(change, message):
    with pytest.raises(tw.InputError, match=message):
        Weight.from_gptq(**{**gptq()[0], **change})


def test_awq_gemm():
    weight = Weight.from_awq(signed(0x75316420).expand(4, 1), signed(0), torch.ones(1, 8))
    assert torch.equal(weight.dequantize(), torch.arange(8.0)[:, None].expand(8, 4))

    codes, zeros, scales = torch.randint(16, (576, 24)), torch.randint(16, (5, 24)), torch.rand(5, 24).half()
    columns = [start + i for start in (0, 8, 16) for i in (0, 2, 4, 6, 1, 3, 5, 7)]
    weight, group = (
        Weight.from_awq(words(codes[:, columns], 4), words(zeros[:, columns], 4), scales),
        torch.arange(576) // 128,
    )
    assert torch.equal(weight.dequantize().T, (codes - zeros[group]) * scales[group].float())


@pytest.mark.parametrize(("group_size", "padded"), [(128, 8), (64, 16), (32, 32)])
def test_awq_gemv(group_size, padded):
    codes, zeros, scales = torch.randint(16, (3, 384)), torch.randint(16, (3, padded)), torch.rand(3, padded).half()
    weight = Weight.from_awq(words(codes, 4), words(zeros, 4), scales, group_size=group_size, version="GEMV")
    group = torch.arange(384) // group_size
    assert torch.equal(weight.dequantize(), (codes - zeros[:, group]) * scales[:, group].float())


def test_bitblas_zeros_modes_and_signed_codes():
    codes, scales, zeros = torch.randint(16, (8, 64)), torch.rand(8, 2), torch.randint(16, (8, 2))
    packed, group = words(codes, 4).view(torch.int8), torch.arange(64) // 32
    scale, zero = scales[:, group], zeros[:, group]

    def read(*tensors, **options):
        return Weight.from_bitblas(
            packed, *tensors, **{"dtype": "uint4", "fast_decoding": False, **options}
        ).dequantize()

    assert torch.equal(read(dtype="int4"), codes - 8.0)
    assert torch.equal(read(scales, zeros.float()), (codes - zero) * scale)
    assert torch.equal(read(scales, zeros.float(), zeros_mode="rescale"), codes * scale - zero)
    assert torch.equal(read(scales, words(zeros.T, 4).view(torch.int8), zeros_mode="quantized"), (codes - zero) * scale)
    with pytest.raises(tw.InputError, match=r"zeros must be int8 or uint8 of shape \(2, 4\), not float32"):
        read(scales, zeros.float(), zeros_mode="quantized")
    with pytest.raises(tw.InputError, match=r"zeros must be float32 of shape \(8, 2\), not int8"):
        read(scales, words(zeros.T, 4).view(torch.int8))
    assert Weight.from_bitblas(torch.tensor([[-128, 127]]).char(), dtype="int8").dequantize().tolist() == [[-128, 127]]


def test_what_bitblas_tensors_do_not_show_is_asked_for():
    codes = signed(0x76543210).view(torch.int8)
    with pytest.raises(tw.InputError, match="A_dtype as a_dtype, or fast_decoding=False"):
        Weight.from_bitblas(codes, dtype="uint4")
    with pytest.raises(tw.InputError, match=r"two meanings.*tw\.QuantizedWeight"):
        Weight.from_bitblas(codes, dtype="fp4_e2m1", a_dtype="float16")
    with pytest.raises(tw.InputError, match="propagated weights cannot be read"):
        Weight.from_bitblas(codes, dtype="uint4", a_dtype="float16", propagate_b=3)
    tiles = torch.ones(16, 16, dtype=torch.int8)
    with pytest.raises(tw.InputError, match="Pass its config's propagate_b"):
        Weight.from_bitblas(tiles, dtype="int8")
    assert torch.equal(Weight.from_bitblas(tiles, dtype="int8", propagate_b=False).dequantize(), tiles.float())
    assert Weight.from_bitblas(codes, dtype="uint4", fast_decoding=False).dequantize().tolist() == [list(range(8))]
    assert Weight.from_bitblas(codes, dtype="uint4", a_dtype="float16").dequantize().tolist() == [
        [0, 4, 1, 5, 2, 6, 3, 7]
    ]
    assert Weight.from_bitblas(signed(0xF821).view(torch.int8), dtype="int4", a_dtype="int4").dequantize()[
        0, :4
    ].tolist() == [1, 2, -8, -1]
    with pytest.raises(tw.InputError, match="for unsigned integer weights"):
        Weight.from_bitblas(codes, torch.ones(1, 1), torch.zeros(1, 1).char(), dtype="int8", zeros_mode="quantized")


def test_one_group_is_a_channel_and_a_short_group_of_near_equals_has_a_zero():
    weight = Weight.from_float(torch.randn(4, 128), "uint4", 128)
    assert (
        weight.format == tw.WeightFormat("uint4") == tw.ops.quantized_linear(1, 4, 128, "uint4", group_size=256).weight
    )
    floats = torch.tensor([[0.02, 0.020001]])
    weight = Weight.from_float(floats, "uint4", zeros="original", scale_dtype="float16")
    assert (weight.dequantize() - floats).abs().max() < 1e-3


@pytest.mark.parametrize(("name", "dtype"), [("fp8_e4m3", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)])
def test_8_bit_floats_mean_what_they_do_in_torch(name, dtype):
    values = torch.arange(256, dtype=torch.uint8).view(dtype)[None]
    finite = values[values.float().isfinite()][None]
    assert torch.equal(Weight.from_bitblas(finite, dtype=name).dequantize(), finite.float())
    with pytest.raises(tw.InputError, match=f"no finite {name} value"):
        Weight.from_bitblas(values, dtype=name)


def test_fp4_has_the_levels_of_e2m1():
    weight = Weight(tw.WeightFormat("fp4", scales="none"), (1, 16), words(torch.arange(16)[None], 4).view(torch.uint8))
    assert weight.dequantize().tolist() == [[0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6]]


@pytest.mark.parametrize(
    "options", [{"group_size": 32}, {}, {"scales": "tensor"}, {"scale_dtype": "bfloat16"}], ids=str
)
@pytest.mark.parametrize("dtype", CODE_TYPES)
def test_from_float_takes_the_nearest_level_and_is_close(dtype, options):
    floats = torch.randn(9, 77, generator=torch.Generator().manual_seed(0))
    weight = Weight.from_float(floats, dtype, **options)
    form, error = weight.format, (weight.dequantize() - floats).abs()
    assert weight.nbytes == tw.ops.quantized_linear(1, 9, 77, form).constants[0].bytes_at(1)
    limits = {1: 0.65, 2: 0.75, 3: 0.3, 4: 0.16, 8: 0.06 if form.codes.exponent_bits else 0.011}
    # One scale for the whole tensor has to reach its one outlier.
    assert error.norm() / floats.norm() < limits[form.codes.bits] * (1.25 if form.scales == "tensor" else 1)

    group = torch.arange(77) // (form.group_size or 77)
    scale, zero = (t[:, group, None].float() if t is not None else 0 for t in (weight.scales, weight.zeros))
    levels = torch.tensor([level for level in form.codes.levels if not math.isnan(level)])
    choices = levels * scale - zero if form.zeros == "rescale" else (levels - zero) * scale
    assert (error <= (choices - floats[..., None]).abs().amin(-1) + 1e-5).all()


@pytest.mark.parametrize("zeros", ["quantized", "original", "rescale"])
def test_from_float_loses_at_most_half_a_step_even_on_odd_groups(zeros):
    floats = torch.stack([torch.zeros(32), torch.full((32,), -3.0), torch.rand(32) + 5, torch.randn(32) * 1e-20])
    weight = Weight.from_float(floats, "uint4", zeros=zeros)
    assert ((weight.dequantize() - floats).abs() <= 0.501 * floats.abs().amax(1, keepdim=True) * 2 / 15).all()


def test_weights_that_are_ternary_or_binary_already_are_kept():
    for dtype, floats in (("ternary", torch.randint(-1, 2, (4, 64)) * 0.25), ("uint1", torch.randn(4, 64).sign())):
        assert torch.equal(Weight.from_float(floats, dtype, 32).dequantize(), floats)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Weight.from_float(torch.ones(4), "int4"), r"shape \(n, k\), not float32 of shape \(4,\)"),
        (lambda: Weight.from_float(torch.full((2, 2), math.inf), "int4"), "NaN or an infinity"),
        (lambda: Weight.from_float(torch.ones(2, 2), "int7"), "must be one of int8"),
        (lambda: Weight.from_float(torch.ones(2, 2), "int4", 0), "group_size must be from 1"),
        (lambda: Weight.from_float(torch.ones(2, 2), "int4", zero="none"), "no option 'zero'"),
        (lambda: Weight.from_float(torch.ones(2, 2) * 9, "int4", scales="none"), "holds -8 to 7"),
        (lambda: Weight.from_float(-torch.ones(2, 2), "uint4", zeros="none"), "cannot hold negative"),
        (lambda: Weight.from_float(torch.ones(2, 2) * 1e9, "int4", scale_dtype="float16"), "too large for float16"),
        (lambda: tw.WeightFormat("nf4", zeros="quantized"), "for unsigned integer weights"),
        (lambda: tw.WeightFormat("int4", 32, scales="tensor"), "contradicts"),
        (lambda: Weight(tw.WeightFormat("ternary", scales="none"), (1, 4), torch.tensor([[3]]).byte()), "hold 0x3"),
        (lambda: tw.ops.quantized_linear(1, 8, 8, "nf4", activations="int8"), 'need activations="float32"'),
        (lambda: tw.ops.quantized_linear(1, 8, 8, "int4", dtype="int8", out_dtype="int32"), 'scales="none"'),
        (lambda: tw.ops.quantized_linear(1, 8, 70000, tw.WeightFormat("uint8", scales="none"), dtype="int8"), "65793"),
        (lambda: tw.ops.from_bitblas(N=8, K=8, W_dtype="uint4", with_scale=True), "'with_scale' is not a field"),
        (lambda: tw.ops.from_bitblas(N=8, K=8, W_dtype="uint4", layout="nn"), "must be one of nt"),
    ],
)
def test_bad_arguments_name_their_cause(make, message):
    with pytest.raises(tw.InputError, match=message):
        make()


def test_an_operator_from_the_fields_of_a_matmul_config():
    fields = {"N": 64, "K": 256, "W_dtype": "uint4", "group_size": 128, "with_scaling": True, "with_zeros": True}
    form = tw.WeightFormat("uint4", 128, zeros="original", scale_dtype="float16")
    expected = tw.ops.quantized_linear(tw.Dynamic(1, 16), 64, 256, form, dtype="float16", bias=True)
    assert tw.ops.from_bitblas(fields, M=[1, 16], with_bias=True, accum_dtype="float16") == expected
    integers = tw.ops.from_bitblas(M=1, N=64, K=256, A_dtype="int8", W_dtype="int2", out_dtype="int32")
    assert integers == tw.ops.quantized_linear(1, 64, 256, tw.WeightFormat("int2", scales="none"), dtype="int8")
    assert tw.ops.from_bitblas(M=4, N=8, K=16) == tw.ops.linear(4, 8, 16, dtype="float16")
