"""One operator from named values, which may be text. A value that could mean two things is refused."""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any

from tilewright.errors import InputError
from tilewright.ops import registry
from tilewright.search_space.arguments import MAX_EXTENT, one_of, whole_number
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.epilogue import canonical_epilogue
from tilewright.search_space.operators.linear import WEIGHT_LAYOUTS, float32_factor
from tilewright.search_space.operators.quantized_linear import ACTIVATIONS, FORMAT_FIELDS, INPUT_DTYPES, OUTPUT_DTYPES
from tilewright.search_space.operators.sparse import DTYPES as SPARSE_DTYPES
from tilewright.search_space.specs import FLOATS, Dynamic
from tilewright.search_space.weight_formats import SCALES, ZEROS, code_type_name

_DTYPES = {
    **dict.fromkeys(("fp32", "f32", "float", "single"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
    **dict.fromkeys(("e4m3", "fp8_e4m3", "e4m3_float8"), "float8_e4m3fn"),
    **dict.fromkeys(("e5m2", "fp8_e5m2", "e5m2_float8"), "float8_e5m2"),
}
_FLAGS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0", "0.0"), False),
}
_ALIASES = {
    **dict.fromkeys(("operator", "family"), "op"),
    **dict.fromkeys(("notes", "comment", "comments", "remark", "remarks", "description"), "note"),
    "data_type": "dtype",
    "groupsize": "group_size",
    "weight_dtype": "weight",
}
# The fields that each family needs, and its others. Every family has a dtype.
_FAMILY_FIELDS = {
    "linear": (("m", "n", "k"), ("bias", "epilogue", "alpha", "beta", "weight_layout", "transpose_output")),
    "quantized_linear": (("m", "n", "k"), ("bias", "epilogue", "weight", "activations", "out_dtype", *FORMAT_FIELDS)),
    "batch_matmul": (("batch", "m", "n", "k"), ("transpose_a", "transpose_b", "epilogue")),
    "conv2d": (
        ("channels", "height", "width", "filters", "kernel"),
        ("batch", "stride", "padding", "dilation", "groups", "layout", "bias", "epilogue"),
    ),
    "attention": (("heads", "queries", "keys", "depth"), ("batch", "kv_heads", "causal", "mask", "scale")),
    "spmm": (("matrix", "n"), ("side", "transpose", "bias", "epilogue")),
    "spmv": (("matrix",), ("transpose",)),
    "sddmm": (("matrix", "k"), ()),
}
NAMED_FAMILIES = tuple(_FAMILY_FIELDS)
# In a file of several families, a row may give another's field the value that changes nothing.
_NEUTRAL = {**dict.fromkeys(("alpha", "beta", "batch", "groups"), 1), "weight_layout": "nk"}
# 1.000 and 4,096: a decimal mark in one country is a thousands mark in the next.
_GROUPED = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+", re.ASCII)


class FieldError(InputError):
    """Bad input that belongs to one field."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


def field_name(heading: str) -> str:
    """`Weight Layout` as `weight_layout`. The result need not be a known field."""
    name = re.sub(r"[\s_-]+", "_", heading.strip().lower())
    return _ALIASES.get(name, name)


def known_field(heading: str) -> str:
    name = field_name(heading)
    if name not in _PARSERS:
        close = difflib.get_close_matches(name, _PARSERS, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"the known ones are {', '.join(_PARSERS)}"
        raise InputError(f"{heading.strip()!r} is not a field of an operator; {hint}")
    return name


def named_operator(values: Mapping[str, Any]) -> tuple[str | None, Operator]:
    """`values` is keyed by known fields. Empty ones take their defaults."""
    fields = {}
    for name, value in values.items():
        if (value := value.strip() if isinstance(value, str) else value) not in (None, ""):
            try:
                fields[name] = _PARSERS[name](name, value)
            except InputError as error:
                raise FieldError(name, str(error)) from None
            except ValueError:  # Python refuses to print such a number
                raise FieldError(name, f"{name} has too many digits") from None
    fields.pop("note", None)
    label, family = fields.pop("name", None), fields.pop("op", "linear")
    needed, others = _FAMILY_FIELDS[family]
    for name in [name for name in fields if name not in (*needed, *others, "dtype")]:
        if (value := fields.pop(name)) not in (None, False) and value != _NEUTRAL.get(name):
            raise FieldError(name, f"{name} is not a field of {family}")
    for name in needed:
        if name not in fields:
            raise FieldError(name, f"{name} is missing")
        if name in "nk" and family not in ("batch_matmul", "spmm") and isinstance(fields[name], Dynamic):
            why = ", since only m can be left to run time" * ("m" in needed)
            raise FieldError(name, f"{name} must be one number{why}")
    dtypes = SPARSE_DTYPES if "matrix" in needed else INPUT_DTYPES if family == "quantized_linear" else FLOATS
    if fields.get("dtype", "float32") not in dtypes:
        raise FieldError("dtype", f"dtype must be one of {', '.join(dtypes)}, not {fields['dtype']!r}")
    if "matrix" in needed:
        from tilewright.workloads import matrix_files  # it loads torch

        return label, matrix_files.operator(family, **fields)
    defaults = {name: value for name, value in (("batch", 1), ("kv_heads", fields.get("heads"))) if name in others}
    return label, registry.operator_from({"family": family, **defaults, **fields})


def dtype_name(value: Any) -> str:
    word = _word(value).removeprefix("torch.")
    return _DTYPES.get(word, word)


def _word(value: Any) -> str:
    return str(value).strip().lower()


def _label(name: str, value: Any) -> str:
    if isinstance(value, list | dict):
        raise InputError(f"{name} must be text, not a {type(value).__name__}")
    return str(value).encode(errors="replace").decode().replace("\xa0", " ")


def _integer(name: str, value: Any) -> int:
    if isinstance(value, str):
        text = value.strip()
        if _GROUPED.fullmatch(text):
            plain = re.sub("[.,]", "", text)
            raise InputError(f"{name} is {text!r}, which is ambiguous; if you mean {plain}, write that")
        if re.fullmatch(r"0\d\d", text):
            raise InputError(f"{name} has {text!r}, which looks like the end of a number with a thousands mark")
        if re.fullmatch(r"\d{1,3}([\s'_\u2019]\d{3})+", text):
            text = re.sub(r"\D", "", text)
        if re.fullmatch(r"[+-]?\d+([.,]\d*)?([eE][+-]?\d{1,6})?", text):
            number = Decimal(text.replace(",", "."))
            if number.copy_abs() > MAX_EXTENT:  # whatever else is wrong with it; converting a long one takes minutes
                return whole_number(name, int(min(number.copy_abs(), Decimal(10**40)).copy_sign(number)))
            if int(number.as_tuple().exponent) > 0:
                raise InputError(f"{name} is {text!r}, which a spreadsheet may have rounded; write all its digits")
            value = int(number) if number == int(number) else text
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    return whole_number(name, value)


def _extent(name: str, value: Any) -> int | Dynamic:
    if isinstance(value, str):
        if listed := re.fullmatch(r"(?:dynamic)?\s*[\[(](.*)[\])]", value, re.IGNORECASE):
            value = re.split(r"[\s,;|]+", listed[1].strip())
        elif "|" in value:
            value = value.split("|")
        elif re.fullmatch(r"\d+([ ,;] ?[1-9]\d*)+", value, re.ASCII):
            raise InputError(f"{name} is {value!r}, which is ambiguous; write one plain number, or [{value}] for sizes")
    if isinstance(value, list):
        return Dynamic(*(_integer(name, size) for size in value))
    return _integer(name, value)


def _pair(name: str, value: Any) -> tuple[int, ...]:
    """One number, or two as in 3x1."""
    parts = re.split(r"[x×|]|, ", value.lower().strip("[]()")) if isinstance(value, str) else value
    return tuple(_integer(name, part) for part in (parts if isinstance(parts, list) else [parts]))


def _sizes(name: str, value: Any) -> int | Dynamic:
    """For an extent that is seldom a list, so that 4,096 and 4 096 are judged as numbers."""
    listed = isinstance(value, list) or (isinstance(value, str) and bool(re.search(r"[|\[(]", value)))
    return _extent(name, value) if listed else _integer(name, value)


def _optional_word(_: str, value: Any) -> str | None:
    return None if _word(value) in ("none", "null", "-") else _word(value)


def _group_size(name: str, value: Any) -> int | None:
    if _word(value).replace("\u2212", "-") in ("-1", "-1.0", "none", "null", "-"):
        return None
    return whole_number(name, _integer(name, value), lowest=1)


def _flag(name: str, value: Any) -> bool:
    if _word(value) not in _FLAGS:
        raise InputError(f"{name} must be true or false, not {value!r}")
    return _FLAGS[_word(value)]


def _factor(name: str, value: Any) -> float:
    if isinstance(value, str):
        if "," in value and _GROUPED.fullmatch(value.lstrip("+-")):
            raise InputError(f"{name} is {value!r}, which is ambiguous; write it with a decimal point or as an integer")
        if re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", text := value.replace("\u2212", "-")):
            value = float(text.replace(",", "."))
    return float32_factor(name, value)


def _epilogue(_: str, value: Any) -> str | None:
    word = re.sub(r"(?<=\w)[ -](?=tanh)", "_", _word(value))
    return None if word in ("none", "null", "-") else canonical_epilogue(word)


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "name": _label,
    "note": _label,
    "matrix": lambda _, value: str(value),
    "side": lambda name, value: one_of(name, _word(value), ("left", "right")),
    "op": lambda name, value: one_of(name, re.sub(r"[ -]", "_", _word(value)), NAMED_FAMILIES),
    "m": _extent,
    **dict.fromkeys(("n", "k", "batch", "height", "width", "queries", "keys"), _sizes),
    **dict.fromkeys(("channels", "filters", "groups", "heads", "kv_heads", "depth"), _integer),
    **dict.fromkeys(("kernel", "stride", "padding", "dilation"), _pair),
    **dict.fromkeys(("transpose", "transpose_a", "transpose_b", "causal"), _flag),
    "layout": lambda _, value: re.sub(r"[ -]", "_", _word(value)),
    "mask": _optional_word,
    "scale": _factor,
    "dtype": lambda name, value: one_of(name, dtype_name(value), dict.fromkeys((*INPUT_DTYPES, *SPARSE_DTYPES))),
    "bias": _flag,
    "epilogue": _epilogue,
    "alpha": _factor,
    "beta": _factor,
    "weight_layout": lambda name, value: one_of(name, _word(value), WEIGHT_LAYOUTS),
    "transpose_output": _flag,
    "weight": lambda _, value: code_type_name(_word(value)),
    "group_size": _group_size,
    "scales": lambda name, value: one_of(name, _word(value), SCALES),
    "zeros": lambda name, value: one_of(name, _word(value), ZEROS),
    "scale_dtype": lambda name, value: one_of(name, dtype_name(value), FLOATS),
    "act_order": _flag,
    "subgroup_size": _integer,
    "activations": lambda name, value: one_of(name, dtype_name(value), ACTIVATIONS),
    "out_dtype": lambda name, value: one_of(name, dtype_name(value), OUTPUT_DTYPES),
}
FIELDS = tuple(_PARSERS)
