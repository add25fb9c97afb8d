"""What follows a product: a scale, a bias, and steps such as an activation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilewright.errors import InputError
from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import Expr, rewrite, symbol, variable, wide
from tilewright.search_space.ir.library import IR, Library
from tilewright.search_space.ir.nests import read, slot, write
from tilewright.search_space.operators.base import one_of
from tilewright.search_space.passes.inlining import Inliner

EPILOGUES = ("relu", "gelu", "gelu_tanh", "silu", "relu6", "hardswish", "residual")


class WithEpilogue:
    """`epilogue` is the argument as users give it, and as keys hold it. All other code reads `steps`."""

    epilogue: str | None
    bias = False
    alpha = beta = 1.0

    @property
    def steps(self) -> tuple[str, ...]:
        return _steps(self.epilogue) if self.epilogue else ()

    def finish(self, lib: Library, sums: Any, dtype: str, bias: Any, residual: Any, bias_axis: int = -1) -> Any:
        value = lib.biased(lib.scaled(sums, self.alpha), bias, bias_axis, self.beta)
        return lib.finished(value, self.steps, residual, dtype)

    def epilogue_effect(self, dtype: str) -> Expr:
        """The write of one sum, from slot 0 to the variable "place" of the output. Its bias is at "column"."""
        sums, bias, residual = (
            tensors.placeholder(name, [symbol("size")], own, [1])
            for name, own in (("sums", wide(dtype)), ("bias", dtype), ("residual", dtype))
        )
        place, result = variable("place"), self.finish(IR, sums, dtype, bias if self.bias else None, residual)
        own = {
            read("sums", place, sums.dtype): slot(0, sums.dtype),
            read("bias", place, dtype): read("bias", variable("column"), dtype),
        }
        return write("out", place, rewrite(Inliner({}, lambda _: 2).element(result, [place]), lambda node: node, own))


def canonical_epilogue(value: Any, integers: bool = False) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise InputError(f"epilogue must be a name such as 'relu' or 'residual+relu', not {value!r}")
    steps = [one_of("an epilogue step", step.strip(), EPILOGUES) for step in _steps(value)]
    if len(set(steps)) < len(steps):
        raise InputError(f"the epilogue {value!r} names a step twice")
    if integers and (wrong := set(steps) - {"relu", "residual"}):
        raise InputError(f"an int32 result allows the epilogues relu and residual, not {wrong.pop()}")
    return spelled(steps)


def spelled(steps: Sequence[str]) -> str:
    return "+".join(steps)


def _steps(epilogue: str) -> tuple[str, ...]:
    return tuple(epilogue.split("+"))
