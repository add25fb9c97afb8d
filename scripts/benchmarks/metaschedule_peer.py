"""Tunes one operator with TVM's MetaSchedule, for the suite `tuning`.

    python scripts/benchmarks/metaschedule_peer.py NAME FOLDER

It gets this CPU's own target, a weight whose layout it may choose, and a builder that works: the stock one spends a
minute importing TVM's tensor intrinsics in every worker. The one such import in this process is not counted.
"""

import json
import os
import sys
import time
from pathlib import Path

THREADS = 2
TRIALS = 512


def gemm(m, n, k):
    from tvm import te

    x, w, r = te.placeholder((m, k), name="x"), te.placeholder((n, k), name="w"), te.reduce_axis((0, k))
    y = te.compute((m, n), lambda i, j: te.sum(x[i, r] * w[j, r], r), "y", attrs={"layout_free_placeholders": [w]})
    return [x, w, y]


def convolution(side, channels):
    """3×3, padded, channels last."""
    from tvm import te, topi

    x, w = te.placeholder((1, side, side, channels), name="x"), te.placeholder((3, 3, channels, channels), name="w")
    padded = topi.nn.pad(x, (0, 1, 1, 0))
    dy, dx, c = (te.reduce_axis((0, extent)) for extent in (3, 3, channels))

    def element(b, row, column, f):
        return te.sum(padded[b, row + dy, column + dx, c] * w[dy, dx, c, f], [dy, dx, c])

    return [x, w, te.compute(x.shape, element, "y", attrs={"layout_free_placeholders": [w]})]


def softmax(*shape):
    from tvm import te, topi

    x = te.placeholder(shape, name="x")
    return [x, topi.nn.softmax(x)]


DEFINITIONS = {
    "gemm 128×1536×384": lambda: gemm(128, 1536, 384),
    "gemm 384×768×768": lambda: gemm(384, 768, 768),
    "convolution 56×56×64": lambda: convolution(56, 64),
    "softmax 12×384×384": lambda: softmax(12, 384, 384),
}


def without_packing(module):
    from tvm.s_tir.transform import RemoveWeightLayoutRewriteBlock

    return RemoveWeightLayoutRewriteBlock(skip_tensor_rewrite=True)(module)


def build(module, target, _):
    from tvm.driver import build

    return build(without_packing(module), target=target)


def main(name, folder):
    os.environ["TVM_NUM_THREADS"] = str(THREADS)
    sys.modules["torch"] = None  # or tvm-ffi imports it
    import tvm
    import tvm.s_tir.tensor_intrin
    from tvm.s_tir import meta_schedule as ms

    cpu = str(tvm.get_global_func("target.llvm_get_system_cpu")())
    target = tvm.target.Target({"kind": "llvm", "mcpu": cpu, "num-cores": THREADS})
    function, start = tvm.te.create_prim_func(DEFINITIONS[name]()), time.monotonic()
    builder = ms.builder.LocalBuilder(max_workers=THREADS, f_build=build)
    database = ms.tune_tir(function, target, folder, TRIALS, builder=builder, num_tuning_cores=THREADS, seed=0)
    wall = time.monotonic() - start
    module = ms.tir_integration.compile_tir(database, function, target).mod
    build(module, target, None).export_library(f"{folder}/winner.so")
    times = [float(record.run_secs[0]) for record in database.get_all_tuning_records() if record.run_secs]
    shapes = [[int(extent) for extent in buffer.shape] for buffer in without_packing(module)["main"].params]
    good = sum(seconds < 1e9 for seconds in times)
    summary = {"cpu": cpu, "wall": wall, "working trials": good, "its own best": min(times), "shapes": shapes}
    Path(folder, "winner.json").write_text(json.dumps(summary))


if __name__ == "__main__":
    main(*sys.argv[1:])
