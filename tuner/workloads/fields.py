"""This module builds an operator from named values, which may be text as a person or a spreadsheet wrote it.

A value that could mean two things is refused.
"""

from __future__ import annotations

import difflib
import re
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, NamedTuple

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

_DTYPE_ALIASES = {
    **dict.fromkeys(("fp32", "f32", "float", "single"), "float32"),
    **dict.fromkeys(("fp16", "f16", "half"), "float16"),
    "bf16": "bfloat16",
    **dict.fromkeys(("e4m3", "fp8_e4m3", "e4m3_float8"), "float8_e4m3fn"),
    **dict.fromkeys(("e5m2", "fp8_e5m2", "e5m2_float8"), "float8_e5m2"),
}
_BOOLEAN_WORDS = {
    **dict.fromkeys(("true", "t", "yes", "y", "on", "1", "1.0"), True),
    **dict.fromkeys(("false", "f", "no", "n", "off", "0", "0.0"), False),
}
_FIELD_ALIASES = {
    **dict.fromkeys(("operator", "family"), "op"),
    **dict.fromkeys(("notes", "comment", "comments", "remark", "remarks", "description"), "note"),
    "data_type": "dtype",
    "groupsize": "group_size",
    "weight_dtype": "weight",
}
_NO_VALUE_WORDS = ("none", "null", "-")


class _FamilyFields(NamedTuple):
    """These are the fields of one family of operators. Besides them, every family has an optional dtype."""

    required: tuple[str, ...]
    optional: tuple[str, ...]


_FAMILY_FIELDS = {
    "linear": _FamilyFields(
        ("m", "n", "k"), ("bias", "epilogue", "alpha", "beta", "weight_layout", "transpose_output")
    ),
    "quantized_linear": _FamilyFields(
        ("m", "n", "k"), ("bias", "epilogue", "weight", "activations", "out_dtype", *FORMAT_FIELDS)
    ),
    "batch_matmul": _FamilyFields(("batch", "m", "n", "k"), ("transpose_a", "transpose_b", "epilogue")),
    "conv2d": _FamilyFields(
        ("channels", "height", "width", "filters", "kernel"),
        ("batch", "stride", "padding", "dilation", "groups", "layout", "bias", "epilogue"),
    ),
    "attention": _FamilyFields(("heads", "queries", "keys", "depth"), ("batch", "kv_heads", "causal", "mask", "scale")),
    "spmm": _FamilyFields(("matrix", "n"), ("side", "transpose", "bias", "epilogue")),
    "spmv": _FamilyFields(("matrix",), ("transpose",)),
    "sddmm": _FamilyFields(("matrix", "k"), ()),
}
NAMED_FAMILIES = tuple(_FAMILY_FIELDS)
# In a file that mixes families, a row may fill in another family's field, if the value changes nothing.
_NEUTRAL_VALUES = {**dict.fromkeys(("alpha", "beta", "batch", "groups"), 1), "weight_layout": "nk"}
# This matches numbers such as 1.000 and 4,096. One country's decimal mark is the next one's thousands mark.
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}([.,]\d{3})+", re.ASCII)


class FieldError(InputError):
    """This error reports bad input in one field, so that the caller can name the option or the column."""

    def __init__(self, field: str, message: str) -> None:
        super().__init__(message)
        self.field = field


def field_name(heading: str) -> str:
    """Normalise a heading, as in `Weight Layout` to `weight_layout`. The result need not be a known field."""
    name = re.sub(r"[\s_-]+", "_", heading.strip().lower())
    return _FIELD_ALIASES.get(name, name)


def known_field(heading: str) -> str:
    """Return the field that a heading names, or raise an error that suggests the closest one."""
    name = field_name(heading)
    if name not in _PARSERS:
        close = difflib.get_close_matches(name, _PARSERS, n=1)
        hint = f"did you mean {close[0]!r}?" if close else f"the known ones are {', '.join(_PARSERS)}"
        raise InputError(f"{heading.strip()!r} is not a field of an operator; {hint}")
    return name


def named_operator(values: Mapping[str, object]) -> tuple[str | None, Operator]:
    """Build the operator that the values describe, and return its name, if it has one, and the operator.

    Each key must be a known field. An empty value leaves its field at the default.
    """
    fields = _parse_fields(values)
    fields.pop("note", None)
    label, family = fields.pop("name", None), fields.pop("op", "linear")
    required, optional = _FAMILY_FIELDS[family]
    foreign_fields = [name for name in fields if name not in (*required, *optional, "dtype")]
    for name in foreign_fields:
        value = fields.pop(name)
        if value not in (None, False) and value != _NEUTRAL_VALUES.get(name):
            raise FieldError(name, f"{name} is not a field of {family}")
    for name in required:
        if name not in fields:
            raise FieldError(name, f"{name} is missing")
        if name in ("n", "k") and family not in ("batch_matmul", "spmm") and isinstance(fields[name], Dynamic):
            reason = ", since only m can be left to run time" if "m" in required else ""
            raise FieldError(name, f"{name} must be one number{reason}")

    is_sparse = "matrix" in required
    dense_dtypes = INPUT_DTYPES if family == "quantized_linear" else FLOATS
    dtypes = SPARSE_DTYPES if is_sparse else dense_dtypes
    if fields.get("dtype", "float32") not in dtypes:
        raise FieldError("dtype", f"dtype must be one of {', '.join(dtypes)}, not {fields['dtype']!r}")
    if is_sparse:
        from tilewright.workloads import matrix_files  # imported late, because it loads torch

        return label, matrix_files.operator(family, **fields)
    if "batch" in optional:
        fields.setdefault("batch", 1)
    if "kv_heads" in optional:
        fields.setdefault("kv_heads", fields["heads"])
    return label, registry.operator_from({"family": family, **fields})


def _parse_fields(values: Mapping[str, object]) -> dict[str, Any]:
    """Parse each value by its field's parser, and leave out the empty ones."""
    fields = {}
    for name, raw_value in values.items():
        value = raw_value.strip() if isinstance(raw_value, str) else raw_value
        if value in (None, ""):
            continue
        try:
            fields[name] = _PARSERS[name](name, value)
        except InputError as error:
            raise FieldError(name, str(error)) from None
        except ValueError:  # Python refuses to convert an integer of thousands of digits to text
            raise FieldError(name, f"{name} has too many digits") from None
    return fields


def dtype_name(value: object) -> str:
    """Return torch's name for a dtype that may be spelled like `fp16` or `torch.half`. The name is not checked."""
    word = _word(value).removeprefix("torch.")
    return _DTYPE_ALIASES.get(word, word)


def _word(value: object) -> str:
    return str(value).strip().lower()


def _label(name: str, value: object) -> str:
    """Parse free text. A lone surrogate becomes a question mark, and a no-break space a plain one."""
    if isinstance(value, list | dict):
        raise InputError(f"{name} must be text, not a {type(value).__name__}")
    return str(value).encode(errors="replace").decode().replace("\xa0", " ")


def _integer(name: str, value: object) -> int:
    """Parse a whole number. It may be written like 4096, 4 096, 4096.0 or 4.096e3, but not ambiguously like 4,096."""
    if isinstance(value, str):
        text = value.strip()
        if _AMBIGUOUS_NUMBER.fullmatch(text):
            plain = re.sub("[.,]", "", text)
            raise InputError(f"{name} is {text!r}, which is ambiguous; if you mean {plain}, write that")
        if re.fullmatch(r"0\d\d", text):
            raise InputError(f"{name} has {text!r}, which looks like the end of a number with a thousands mark")
        if re.fullmatch(r"\d{1,3}([\s'_\u2019]\d{3})+", text):
            text = re.sub(r"\D", "", text)
        if re.fullmatch(r"[+-]?\d+([.,]\d*)?([eE][+-]?\d{1,6})?", text):
            number = Decimal(text.replace(",", "."))
            if number.copy_abs() > MAX_EXTENT:
                # This raises an error. The number is capped first, since converting a long one takes minutes.
                capped = min(number.copy_abs(), Decimal(10**40)).copy_sign(number)
                return whole_number(name, int(capped))
            if int(number.as_tuple().exponent) > 0:
                raise InputError(f"{name} is {text!r}, which a spreadsheet may have rounded; write all its digits")
            value = int(number) if number == int(number) else text
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    return whole_number(name, value)


def _extent_or_list(name: str, value: object) -> int | Dynamic:
    """Parse one extent, or the sizes of a run-time extent, as in `[1, 16]`, `Dynamic(1, 16)` or `1|16`."""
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


def _pair(name: str, value: object) -> tuple[int, ...]:
    """Parse one number, or two as in 3x1."""
    parts = re.split(r"[x×|]|, ", value.lower().strip("[]()")) if isinstance(value, str) else value
    return tuple(_integer(name, part) for part in (parts if isinstance(parts, list) else [parts]))


def _extent_or_marked_list(name: str, value: object) -> int | Dynamic:
    """Parse an extent that is seldom a list. Without brackets or bars, 4,096 and 4 096 are judged as one number."""
    listed = isinstance(value, list) or (isinstance(value, str) and bool(re.search(r"[|\[(]", value)))
    return _extent_or_list(name, value) if listed else _integer(name, value)


def _optional_word(_: str, value: object) -> str | None:
    return None if _word(value) in _NO_VALUE_WORDS else _word(value)


def _group_size(name: str, value: object) -> int | None:
    """Parse a group size. -1, which GPTQ and BitBLAS use for one group of all inputs, becomes None."""
    if _word(value).replace("\u2212", "-") in ("-1", "-1.0", *_NO_VALUE_WORDS):
        return None
    return whole_number(name, _integer(name, value), lowest=1)


def _flag(name: str, value: object) -> bool:
    if _word(value) not in _BOOLEAN_WORDS:
        raise InputError(f"{name} must be true or false, not {value!r}")
    return _BOOLEAN_WORDS[_word(value)]


def _factor(name: str, value: object) -> float:
    """Parse a real number, which may have a decimal comma."""
    if isinstance(value, str):
        if "," in value and _AMBIGUOUS_NUMBER.fullmatch(value.lstrip("+-")):
            raise InputError(f"{name} is {value!r}, which is ambiguous; write it with a decimal point or as an integer")
        text = value.replace("\u2212", "-")
        if re.fullmatch(r"[+-]?(\d+[.,]?\d*|[.,]\d+)([eE][+-]?\d+)?", text):
            value = float(text.replace(",", "."))
    return float32_factor(name, value)


def _epilogue(_: str, value: object) -> str | None:
    """Parse an epilogue, in which gelu_tanh may be spelled with a space or a hyphen."""
    word = re.sub(r"(?<=\w)[ -](?=tanh)", "_", _word(value))
    return None if word in _NO_VALUE_WORDS else canonical_epilogue(word)


# A parser takes a field's name, for its messages, and the raw value.
_PARSERS: dict[str, Callable[[str, object], object]] = {
    "name": _label,
    "note": _label,
    "matrix": lambda _, value: str(value),
    "side": lambda name, value: one_of(name, _word(value), ("left", "right")),
    "op": lambda name, value: one_of(name, re.sub(r"[ -]", "_", _word(value)), NAMED_FAMILIES),
    "m": _extent_or_list,
    **dict.fromkeys(("n", "k", "batch", "height", "width", "queries", "keys"), _extent_or_marked_list),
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
