"""This module makes an operator from the fields of a BitBLAS `MatmulConfig`, without importing BitBLAS."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from tilewright.errors import InputError
from tilewright.search_space.arguments import dtype_of, flag, one_of, whole_number
from tilewright.search_space.operators.linear import Linear
from tilewright.search_space.operators.quantized_linear import QuantizedLinear
from tilewright.search_space.specs import FLOATS, Dynamic
from tilewright.search_space.weight_formats import WeightFormat

_DEFAULTS: dict[str, Any] = {
    "M": (1, 16, 32, 64, 128, 256, 512, 1024),
    **dict.fromkeys(("N", "K")),
    **dict.fromkeys(("A_dtype", "W_dtype", "out_dtype"), "float16"),
    "layout": "nt",
    "group_size": -1,
    **dict.fromkeys(("with_bias", "with_scaling", "with_zeros"), False),
    "zeros_mode": "original",
}
# These say how a GPU kernel works, and not what it computes.
_IGNORED = ("accum_dtype", "storage_dtype", "fast_decoding", "propagate_a", "propagate_b", "optimize_stratety")
_INPUT_DTYPES = {"e4m3_float8": "float8_e4m3fn", "e5m2_float8": "float8_e5m2"}


def from_bitblas(
    config: object = None, /, *, activations: str | None = None, **fields: object
) -> QuantizedLinear | Linear:
    """Describe the operator of a BitBLAS `MatmulConfig`. Fields that are left out have BitBLAS's defaults.

    A float16, bfloat16 or float32 weight gives a dense `linear`, and any other a `quantized_linear`.

    Args:
        config: A mapping of the config's fields, or an object that has them as attributes.
        activations: The arithmetic, as in `quantized_linear`.
        fields: Further fields, which override those of `config`.
    """
    if config is not None and not isinstance(config, Mapping):
        config = {name: getattr(config, name) for name in _DEFAULTS if hasattr(config, name)}
    specified = {**(config or {}), **fields}
    if unknown := [name for name in specified if name not in _DEFAULTS and name not in _IGNORED]:
        raise InputError(f"{unknown[0]!r} is not a field of a MatmulConfig; it has {', '.join(_DEFAULTS)}")
    settings = _DEFAULTS | {name: value for name, value in specified.items() if value is not None}
    settings |= {name: dtype_of(settings[name]) for name in ("A_dtype", "W_dtype", "out_dtype")}
    m = Dynamic(*settings["M"]) if isinstance(settings["M"], list | tuple) else settings["M"]
    n, k = (whole_number(name, settings[name]) for name in "NK")
    scales, zeros, bias = (flag(name, settings[name]) for name in ("with_scaling", "with_zeros", "with_bias"))

    if settings["W_dtype"] in FLOATS:
        if (
            {settings["A_dtype"], settings["out_dtype"]} != {settings["W_dtype"]}
            or scales
            or zeros
            or activations == "int8"
        ):
            raise InputError(
                f"a {settings['W_dtype']} weight needs inputs and an output of that dtype, and no scales or zeros"
            )
        layout = {"nt": "nk", "nn": "kn"}[one_of("layout", settings["layout"], ("nt", "nn"))]
        return Linear(m, n, k, settings["W_dtype"], bias, weight_layout=layout)
    one_of("the layout of a quantised weight", settings["layout"], ["nt"])
    dtype = _INPUT_DTYPES.get(settings["A_dtype"], settings["A_dtype"])
    scale_dtype = dtype if dtype in FLOATS else "float32"
    form = WeightFormat.like_bitblas(
        settings["W_dtype"], settings["group_size"], scales, zeros, settings["zeros_mode"], scale_dtype
    )
    return QuantizedLinear(m, n, k, form, activations or "", dtype, settings["out_dtype"], bias)
