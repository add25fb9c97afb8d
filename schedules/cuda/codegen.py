"""This module prints a candidate's kernels as one .cu file, through TVM's CUDA back end.

The file needs no header but CUDA's own.
"""

from __future__ import annotations

import math
import struct
from pathlib import Path

import tvm
import tvm_ffi
from tvm import tirx

from tilewright.schedules.cuda.emit import TirExpr, log2, pure, word
from tilewright.schedules.cuda.launches import FAILURE, Launch, Launches
from tilewright.search_space.ir.expressions import (
    Expr,
    Size,
    terms_of,
)

_DEVICE_KERNEL = 2  # TVM's number for that calling convention
_SCRATCH_ALIGNMENT = 256


def source_of(candidate: Launches, arch: str) -> str:
    """Return the whole .cu file of a candidate: the headers, its kernels, and its entry point."""
    names = ["device.cuh", "host.cuh"]
    if any(launch.maps for launch in candidate.launches):
        names.append("hopper.cuh")
    headers = (Path(__file__).with_name(name).read_text() for name in names)
    kernels = (_kernel(candidate, launch, arch) for launch in candidate.launches)
    return "\n".join([*headers, *kernels, _entry_point(candidate, arch)])


def _starts_early(candidate: Launches, launch: Launch, arch: str) -> bool:
    """Return whether a kernel is launched while the one before it runs, and waits for it on the card, as sm_90 can."""
    return arch != "sm_80" and launch is not candidate.launches[0]


def _kernel(candidate: Launches, launch: Launch, arch: str) -> str:
    """Return the source of one kernel."""
    text = printed(launch, {"kind": "cuda", "arch": arch})
    # TVM's preamble goes, and with it the names that two libraries in one process would share.
    head, body = text[text.rindex('extern "C" __global__') :].replace('extern "C"', "static", 1).split("\n", 1)
    first = []
    if launch.maps:
        head = head.replace(f") {launch.name}(", f", 1) {launch.name}(const __grid_constant__ tw_Maps tw_maps, ")
    if _starts_early(candidate, launch, arch):
        first.append("  tw_follow();")
        # What is declared never to change could be read before that wait.
        for name in set(candidate.buffers).difference(candidate.inputs):
            head = head.replace(f"__restrict__ {candidate.names[name]}", candidate.names[name])
    if _starts_early(candidate, candidate.launches[-1], arch) and launch is not candidate.launches[-1]:
        first.append("  tw_lead();")
    return "\n".join(filter(None, [launch.instruction, head, *first, body]))


def printed(launch: Launch, target: dict[str, str]) -> str:
    """Return one kernel as TVM prints it for a target.

    The kernels arrive flat and unrolled, so none of TVM's passes has work to do. They divide nothing negative.
    """
    rules = [
        (tirx.FloorDiv, lambda e: tirx.Div(e.a, e.b) if (bits := log2(e.b)) is None else e.a >> bits),
        (tirx.FloorMod, lambda e: tirx.Mod(e.a, e.b) if log2(e.b) is None else e.a & e.b - 1),
        (tirx.Select, lambda e: pure("tw_select", str(e.ty.dtype), e.condition, e.true_value, e.false_value)),
        (tirx.FloatImm, _exactly),
    ]
    function, where = launch.function, tvm.target.Target(target)
    attributes = {"global_symbol": launch.name, "calling_conv": _DEVICE_KERNEL, "target": where, "tirx.noalias": True}
    function = function.with_body(tvm_ffi.structural_map(function.body, rules)).with_attr(attributes)
    module = tvm.get_global_func(f"target.build.{target['kind']}")(tvm.IRModule({launch.name: function}), where)
    return str(module.inspect_source())


def _exactly(constant: tirx.FloatImm) -> TirExpr:
    """Spell a constant by its bits if TVM would round it to six digits, or need a header because it is not finite."""
    value = float(constant.value)
    if math.isfinite(value) and float(f"{value:e}") == value and str(value) != "-0.0":
        return constant
    if str(constant.ty.dtype) == "float32":
        return pure("tw_float", "float32", word(*struct.unpack("I", struct.pack("f", value))))
    return pure("tw_double", "float64", tirx.const(*struct.unpack("q", struct.pack("d", value)), "int64"))


def _entry_point(candidate: Launches, arch: str) -> str:
    """Return the host function that reads the sizes, lays out the scratch memory, and launches the kernels."""
    names, operands = candidate.names, candidate.operands

    def spelled(size: Size) -> str:
        """Return a size as a C++ expression."""

        def atom(node: Expr) -> str:
            named = node.op == "sym"
            return names[f"${node.name}"] if named else f"tw_{node.op}({', '.join(map(spelled, node.args))})"

        terms = (" * ".join([f"{factor}LL", *map(atom, atoms)]) for atoms, factor in terms_of(size).items())
        return " + ".join(terms) or "0"

    lines = ["tw_Call call(stream, arguments, count);", "int64_t scratch = 0;"]
    for symbol, origin in candidate.symbols.items():
        value = "arguments[0].value"
        if origin:
            operand, field, axis, factor, constant = origin
            value = f"(call.tensor({operands.index(operand)}).{field}[{axis}] - ({constant})) / {factor}"
        lines.append(f"int64_t {names[f'${symbol}']} = {value};")
    lines += [f"uchar *{names[name]} = call.data({number});" for number, name in enumerate(operands)]
    for number, size in enumerate(candidate.scratch.values()):
        lines.append(f"int64_t start{number} = scratch;")
        lines.append(f"scratch += (tw_most({spelled(size)}, 1) + {_SCRATCH_ALIGNMENT - 1}) & -{_SCRATCH_ALIGNMENT};")
    lines.append(f"if (scratch > call.bytes({len(operands)})) return call.answer(result, scratch);")
    lines += [
        f"uchar *{names[name]} = call.data({len(operands)}) + start{i};" for i, name in enumerate(candidate.scratch)
    ]
    lines += [f"call.clear({names[FAILURE]});"] if FAILURE in operands else []
    for launch in candidate.launches:
        manner = (launch.persistent, _starts_early(candidate, launch, arch))
        shape = ", ".join([spelled(launch.blocks), *(str(int(n)) for n in (launch.threads, launch.shared, *manner))])
        maps = (
            f"tw_map(call, {names[tensor_map.buffer]}, {tensor_map.itemsize}, "
            f"{', '.join(map(spelled, (tensor_map.batch, tensor_map.rows, tensor_map.columns, tensor_map.box_rows)))})"
            for tensor_map in launch.maps
        )
        values = list(names.values())
        if launch.maps:
            values.insert(0, f"tw_Maps{{{', '.join(maps)}}}")
        lines.append(f"call.launch<{launch.name}>({{{shape}}}, {', '.join(values)});")
    head = 'extern "C" int __tvm_ffi_main(void *stream, tw_Any *arguments, int32_t count, tw_Any *result) {'
    return "\n  ".join([head, *lines, "return call.answer(result, 0);"]) + "\n}\n"
