"""The low-bit linear layer. It needs the extra bench, and takes about an hour on two cores."""

import warnings

import tilewright as tw
from benchmarks.operator_cases import from_file, in_format, low_bit_layers
from benchmarks.operators import Contestant, beside_peers, speed_over, tuned
from benchmarks.runner import Benchmark
from tilewright.measure.conditions import is_cold
from tilewright.ops.packing.constants import pack
from tilewright.records import text
from tilewright.search_space.weight_formats import CODE_TYPES

TRIALS = 32
ONE_ROW = {name: make() for name, make in from_file("lowbit.csv").items() if make().m == 1}


def row_beside(kernel, other):
    """Return a kernel's figures at m=1 on cold weights, with its speed over that of another `Contestant`."""
    ours = Contestant(kernel, 1, cold=True)
    speed, seconds = speed_over(ours.call, other.call, seconds=1, most=200)
    packed_bytes = sum(tensor.nbytes for tensor in pack(kernel.op, ours.constants, kernel.code.layouts))
    return {
        "dot": kernel.knobs[1]["dot"],
        "time": text.duration(seconds / ours.layers),
        "speed-up": speed * ours.layers / other.layers,
        "error": f"{(ours.call() - ours.expected).abs().max():.1e}",
        "bytes held": f"{packed_bytes / ours.constants['weight'].nbytes:.3f}×",
    }


def two_bits_over_four(op, settings):
    two, four = (tuned(in_format(op, dtype), settings) for dtype in ("uint2", "uint4"))
    yield row_beside(two, Contestant(four, 1, cold=True))


def every_format(op, settings):
    """Time each format and kind of arithmetic, untuned, beside the tuned float32 kernel."""
    dense = Contestant(tuned(tw.ops.linear(1, op.n, op.k), settings), 1, cold=True)
    for dtype, codes in CODE_TYPES.items():
        for activations in ("float32", "int8") if codes.grid else ("float32",):
            with warnings.catch_warnings(action="ignore"):
                kernel = tw.load(in_format(op, dtype, activations), settings.folder / "none.db", fallback=True)
            yield {"weight": dtype, "activations": activations, **row_beside(kernel, dense)}


def beside(*peers):
    return beside_peers(peers, rounds=40, is_cold=lambda op: is_cold(op, op.m, "auto"))


EIGHT_BIT_PEERS = "onnxruntime", "onnxruntime_dynamic", "fbgemm"
BENCHMARKS = {
    "uint4": Benchmark(low_bit_layers("uint4"), beside("onnxruntime"), TRIALS),
    "int4": Benchmark(low_bit_layers("int4"), beside("onnxruntime"), TRIALS),
    "int8": Benchmark(low_bit_layers("int8"), beside(*EIGHT_BIT_PEERS), TRIALS),
    "int8_channel": Benchmark(low_bit_layers("int8", grouped=False), beside(*EIGHT_BIT_PEERS), TRIALS),
    "uint2": Benchmark(ONE_ROW, two_bits_over_four, TRIALS),
    "formats": Benchmark(ONE_ROW, every_format, TRIALS),
}
