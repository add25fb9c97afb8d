"""The contestants on a GPU. Each is timed by events, with its weights packed beforehand."""

from __future__ import annotations

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from tilewright import torch_compat
from tilewright.benchmark.passes import Pass, with_inductor
from tilewright.errors import TuningError
from tilewright.measure import bitblas
from tilewright.measure.process import Failure
from tilewright.ops import registry
from tilewright.ops.packing import memory
from tilewright.ops.tensors.base import Constants, Tensors
from tilewright.ops.weights.bits import unpack_bits
from tilewright.runtime import cache, gpu
from tilewright.runtime.kernel import Kernel
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.linear import Linear
from tilewright.search_space.operators.quantized_linear import QuantizedLinear

NAMES = ("torch_int4", "bitblas")
_BITBLAS_SECONDS = 1800


@dataclass(frozen=True)
class Contestant:
    """A contestant's result, and the function that times one call of it and returns the seconds."""

    time: Callable[[], float]
    result: object


@contextlib.contextmanager
def contestants(
    kernel: Kernel, size: int, constants: Constants, variables: Tensors, peers: Sequence[str], cold: bool
) -> Iterator[tuple[Contestant, dict[str, Contestant]]]:
    """Yield our contestant, and those of the `peers` that can run the operator. torch multiplies with cuBLAS."""
    op, clock, on_gpu = kernel.op, gpu.Clock(cold), memory.all_moved(variables, gpu.device())
    makers: dict[str, Callable[..., Pass | None]] = {"torch": _eager, "inductor": _inductor, "torch_int4": _torch_int4}

    def entered(call: Pass) -> Contestant:
        return Contestant(functools.partial(clock, call), call())

    others = {name: entered(call) for name in peers if name in makers and (call := makers[name](op, constants, on_gpu))}
    with contextlib.ExitStack() as stack:
        if "bitblas" in peers and (peer := _bitblas(stack, op, size, constants, variables, cold)):
            others["bitblas"] = peer
        yield entered(functools.partial(kernel.bind(**constants), *on_gpu.values())), others


def _eager(op: Operator, constants: Constants, variables: Tensors) -> functools.partial[object]:
    return registry.tensor_side(op, gpu.device()).eager_calls([constants], variables)[0]


def _inductor(op: Operator, constants: Constants, variables: Tensors) -> Pass:
    """Compile without CUDA graphs. They would only add copies, since no contestant's time includes launching."""
    return with_inductor(_eager(op, constants, variables), "max-autotune-no-cudagraphs")


def int4_operands(op: Operator, constants: Constants) -> tuple[torch.Tensor, torch.Tensor] | None:
    """Return the codes, and the scales and zeros for torch's int4 kernel, whose weight is (code − 8) · scale + zero."""
    if not (isinstance(op, QuantizedLinear) and _is_bare_product(op) and op.weight.dtype in ("uint4", "int4")):
        return None
    form, weight = op.weight, constants["weight"]
    if (
        form.group_size not in (32, 64, 128, 256)
        or form.scales == "none"
        or op.k % max(form.group_size, 128)
        or op.n % 8
    ):
        return None
    scales, zeros = weight.scales.float(), 0 if weight.zeros is None else weight.zeros.float()
    zeros = (8 - form.codes.offset) * scales - (zeros if form.zeros == "rescale" else zeros * scales)
    return unpack_bits(weight.codes, 4, op.k), torch.stack([scales.T, zeros.T], dim=2).bfloat16()


def _torch_int4(op: Operator, constants: Constants, variables: Tensors) -> Pass | None:
    """Run torch's int4 kernel. That takes only bfloat16, so x is converted beforehand."""
    if not isinstance(op, QuantizedLinear) or (operands := int4_operands(op, constants)) is None:
        return None
    codes, scales_and_zeros = (tensor.to(gpu.device()) for tensor in operands)
    packed = torch_compat.int4_pack((codes[:, ::2] << 4 | codes[:, 1::2]).contiguous(), 8)
    return functools.partial(
        torch_compat.int4_mm, variables["x"].bfloat16(), packed, op.weight.group_size, scales_and_zeros
    )


def _bitblas(
    stack: contextlib.ExitStack, op: Operator, size: int, constants: Constants, variables: Tensors, cold: bool
) -> Contestant | None:
    """Start BitBLAS in a process that `stack` stops, and have it tune the operator. Return None if it cannot."""
    if not isinstance(op, Linear | QuantizedLinear):
        return None
    config = bitblas.config_of(op, size)
    if not (config and bitblas.installed() and _is_bare_product(op) and op.dtype == config["A_dtype"]):
        return None
    weight, operands = constants["weight"], {"x": variables["x"]}
    if isinstance(op, Linear):
        operands["weight"] = weight
    elif op.weight.codes.integer and op.weight.dtype != "uint8" and op.weight.scales != "tensor":
        levels = unpack_bits(weight.codes, op.weight.codes.bits, op.k).int() - op.weight.codes.offset
        factors = {"scale": weight.scales, "zeros": weight.zeros}
        operands |= {"weight": levels.char(), **{name: t.half() for name, t in factors.items() if t is not None}}
    else:
        return None
    process, file = bitblas.process("Peer"), Path(stack.enter_context(cache.scratch()), "operands.pt")
    stack.callback(process.stop)
    torch.save(operands, file)
    try:
        process.call("prepare", timeout=_BITBLAS_SECONDS, config=config, file=str(file), cold=cold)
    except (Failure, TuningError) as error:
        warnings.warn(f"BitBLAS cannot run {op} here: {str(error).strip().splitlines()[-1]}", stacklevel=2)
        return None
    return Contestant(functools.partial(process.call, "time", timeout=60), torch.load(file, weights_only=True))


def _is_bare_product(op: Linear | QuantizedLinear) -> bool:
    """Tell whether the operator is a product and nothing more."""
    if isinstance(op, Linear):
        return op == Linear(op.m, op.n, op.k, op.dtype)
    return not (op.bias or op.epilogue or op.weight.act_order or op.dtype == "int4")
