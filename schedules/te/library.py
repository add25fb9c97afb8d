"""The library that operators are composed from, on TE tensors, and the stored form of its functions.

python -m tilewright.schedules.te.library    # after a change to dense.py, writes the stored form again
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence

from tvm import te, tirx

from tilewright.schedules import reading
from tilewright.schedules.te import dense
from tilewright.schedules.te.programs import converted
from tilewright.search_space.ir import library
from tilewright.search_space.ir.expressions import Size
from tilewright.search_space.specs import Dynamic

# The shape of each argument, with a letter for each extent. One in parentheses is a size, and not a tensor.
_SIGNATURES = {
    "matmul": "bmk bkn",
    "conv2d": "bchw fiyx (g) (o) (s) (t) (p) (q) (d) (e)",
    "framed": "bchw c (p) (q)",
    **dict.fromkeys(("add", "multiply", "at_least", "at_most"), "b b"),
    "saturate": "b b b",
    **dict.fromkeys(("mask_bias", "relu", "gelu", "gelu_coarse", "gelu_tanh", "silu", "relu6", "hardswish"), "b"),
}


class TeLibrary(library.Library[te.Tensor]):
    """The library over TE's tensors. It calls the functions of dense.py directly."""

    def call(self, name: str, *arguments: te.Tensor | tirx.Expr) -> te.Tensor:
        return getattr(dense, name)(*arguments)

    def attention(
        self,
        q: te.Tensor,
        k: te.Tensor,
        v: te.Tensor,
        bias: te.Tensor | None,
        causal: int,
        scale: float,
        *,
        narrow: bool,
    ) -> te.Tensor:
        return dense.attention(q, k, v, bias, causal, scale)

    def compute(self, shape: Sequence[Size], element: Callable[..., tirx.Expr]) -> te.Tensor:
        return te.compute(tuple(shape), lambda *i: element(*i), "moved")

    def convert(self, value: tirx.Expr, dtype: str) -> tirx.Expr:
        return tirx.const(value, dtype) if isinstance(value, int | float) else converted(value, dtype)

    def shape(self, x: te.Tensor) -> Sequence[Size]:
        return [int(extent) if isinstance(extent, tirx.IntImm) else extent for extent in x.shape]

    def placeholders(self, operands: Mapping[str, tuple[Sequence[Size], str]]) -> dict[str, te.Tensor]:
        """Return a placeholder for each operand, given its shape and dtype."""
        return {name: te.placeholder(list(shape), dtype, name) for name, (shape, dtype) in operands.items()}


TE = TeLibrary()


def stored_form() -> str:
    """Return the text of library.json: each function at symbolic sizes, read as a user's TE would be."""
    lines = (f"{json.dumps(name)}: {json.dumps(_read(name), separators=(',', ':'))}" for name in _SIGNATURES)
    return "{\n" + ",\n".join(lines) + "\n}\n"


def _read(name: str) -> Sequence[object]:
    """Return one function of dense.py as a program's data.

    A size is passed as the extent of a tensor that nothing reads.
    """
    words, dtype = _SIGNATURES[name].split(), "bool" if name == "mask_bias" else library.ANY_DTYPE
    sizes = {letter: te.var(letter, "int64") for letter in _SIGNATURES[name] if letter.isalpha()}
    inputs = [te.placeholder([sizes[letter] for letter in word.strip("()")], dtype) for word in words]
    arguments = (tensor if word.isalpha() else tensor.shape[0] for tensor, word in zip(inputs, words, strict=True))
    function = te.create_prim_func([*inputs, getattr(dense, name)(*arguments)])
    return reading.read(function, dict.fromkeys(sizes, Dynamic(2))).program.to_data()


if __name__ == "__main__":
    library.STORED.resolve().write_text(stored_form())
