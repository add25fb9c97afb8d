"""The epilogue is what follows a product: a scale, a bias, and steps such as an activation."""

from __future__ import annotations

from collections.abc import Sequence

from tilewright.errors import InputError
from tilewright.search_space.arguments import one_of
from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import Expr, compute_dtype, rewrite, symbol, variable
from tilewright.search_space.ir.library import IR, Library, Tensor
from tilewright.search_space.ir.nests import read, slot, write
from tilewright.search_space.passes.inlining import Inliner

EPILOGUES = ("relu", "gelu", "gelu_tanh", "silu", "relu6", "hardswish", "residual")


class WithEpilogue:
    """A mixin for operators with an epilogue.

    `epilogue` is the argument as users give it, and as keys hold it. All other code reads `steps`.
    """

    epilogue: str | None
    bias = False
    alpha = beta = 1.0

    @property
    def steps(self) -> tuple[str, ...]:
        return _steps(self.epilogue) if self.epilogue else ()

    def finish(
        self,
        lib: Library[Tensor],
        sums: Tensor,
        dtype: str,
        bias: Tensor | None,
        residual: Tensor | None,
        bias_axis: int = -1,
    ) -> Tensor:
        """Return epilogue(alpha · sums + beta · bias) in `dtype`."""
        value = lib.biased(lib.scaled(sums, self.alpha), bias, bias_axis, self.beta)
        return lib.finished(value, self.steps, residual, dtype)

    def epilogue_effect(self, dtype: str) -> Expr:
        """Return the effect that finishes the sum in slot 0 and writes it to the output.

        The output's offset is the variable "place", and the bias's is the variable "column".
        """
        sums, bias, residual = (
            tensors.placeholder(name, [symbol("size")], operand_dtype, [1])
            for name, operand_dtype in (("sums", compute_dtype(dtype)), ("bias", dtype), ("residual", dtype))
        )
        offset, result = variable("place"), self.finish(IR, sums, dtype, bias if self.bias else None, residual)
        replaced = {
            read("sums", offset, sums.dtype): slot(0, sums.dtype),
            read("bias", offset, dtype): read("bias", variable("column"), dtype),
        }
        element = Inliner({}, lambda _: 2).element(result, [offset])
        return write("out", offset, rewrite(element, lambda node: node, replaced))


def canonical_epilogue(value: object, integers: bool = False) -> str | None:
    """Check a user's epilogue and return its one spelling. With `integers`, it must suit an int32 result."""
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
