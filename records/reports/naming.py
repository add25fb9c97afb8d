"""Describes operators in words, for people. `record.describe` gives their exact fields."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from tilewright.records import text
from tilewright.records.record import describe

# The fields of a stored operator, as JSON data. Which fields there are depends on the family and on the release.
Fields = Mapping[str, Any]

_WORDS = {
    **dict.fromkeys(("eq", "ge", "gt", "le", "lt", "ne"), "compare"),
    "addmm": "matrix product",
    "bmm": "batched matrix product",
    "cat": "concatenate",
    "clone": "copy",
    "div": "divide",
    "gelu": "GELU",
    "gelu_tanh": "tanh GELU",
    "mm": "matrix product",
    "mul": "multiply",
    "neg": "negate",
    "pow": "power",
    "relu": "ReLU",
    "relu6": "ReLU6",
    "scaled_dot_product_flash_attention": "attention",
    "silu": "SiLU",
    "sub": "subtract",
    "t": "transpose",
    "to_copy": "convert",
    "var_mean": "variance",
}
_DECORATION = re.compile(r"^_*(native_)?|_with_indices$|_no_training$|_for_cpu$")
# Views compute nothing, so they are named only in a program that has no other steps.
_VIEWS = {
    "alias",
    "expand",
    "getitem",
    "permute",
    "select",
    "slice",
    "squeeze",
    "t",
    "unsafe_view",
    "unsqueeze",
    "view",
}
_MOST_STEPS = 6
_FLAGS = {
    "transpose": "transposed",
    "transpose_a": "A transposed",
    "transpose_b": "B transposed",
    "transpose_output": "output transposed",
    "act_order": "reordered",
    "mask": "masked",
}


class _Description(NamedTuple):
    """An operator's name, to which its epilogue is appended, and the details that follow. Empty details are skipped."""

    head: str
    details: list[str | None]


def in_words(operator: Fields, size: int) -> str:
    """Describe an operator at one of its sizes, as in "linear 384→1536 + bias + GELU, 128 rows".

    Operators that differ only in a detail may get the same description.
    """
    # The fields may come from a later release, or have been edited. They are then listed as they are.
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):
        fields = _at_size(operator, size)
        head, details = _FAMILIES[fields["family"]](fields)
        epilogue = ["bias"] if fields.get("bias") else []
        epilogue += (fields.get("epilogue") or "").split("+")
        details += [words for name, words in _FLAGS.items() if fields.get(name)]
        if fields.get("dtype") != "float32":
            details.append(fields.get("dtype"))
        title = " + ".join([head, *map(_word, filter(None, epilogue))])
        return ", ".join([title, *filter(None, details)])
    return describe({name: value for name, value in operator.items() if name not in ("digest", "layouts")}, size)


def step_in_words(step: str) -> str:
    """Describe a step that stays in torch, such as "aten.embedding.default" or the fused "group(add,mul)"."""
    if match := re.fullmatch(r"aten\.(\w+)(?:\.\w+)?|group\(([\w,]+)\)", step):
        return _steps(match[1] or match[2])
    return step


def modules_in_words(modules: Sequence[str]) -> str | None:
    """Return the first module's name and the number of further modules, as in "layers.0.up +11"."""
    if not any(modules):
        return None
    first = modules[0] or "the model itself"
    return f"{first} +{len(modules) - 1}" if len(modules) > 1 else first


def _at_size(operator: Fields, size: int) -> Fields:
    """Return the operator's fields with each dynamic extent replaced by its value at this size.

    A dynamic extent is a list of values. The lists advance together, a shorter one stays at its last value, and the
    size is the product of the current values.
    """
    dynamic = {name: value for name, value in operator.items() if isinstance(value, list) and name != "definition"}
    for index in range(max(map(len, dynamic.values()), default=1)):
        extents = {name: int(values[min(index, len(values) - 1)]) for name, values in dynamic.items()}
        if not extents or math.prod(extents.values()) == size:
            return {**operator, **extents}
    raise ValueError(size)


def _word(name: str) -> str:
    """Return the everyday name of an ATen operator or an epilogue step."""
    plain = _DECORATION.sub("", name)
    return _WORDS.get(plain) or re.sub(r"(?<=[a-z])(?=\dd$)", " ", plain).replace("_", " ")


def _steps(names: str) -> str:
    """Describe a comma-separated list of ATen operators, as in "add + layer norm"."""
    steps = [name for name in names.split(",") if name.lstrip("_") not in _VIEWS] or names.split(",")
    words = list(dict.fromkeys(map(_word, steps)))
    if len(words) > _MOST_STEPS:
        words[_MOST_STEPS - 1 :] = [f"{len(words) - _MOST_STEPS + 1} more"]
    return " + ".join(words)


def _shape(shape: object) -> str:
    return str(shape).replace("x", "×")


def _batch(fields: Fields) -> str | None:
    return None if fields["batch"] == 1 else f"batch {fields['batch']}"


def _linear(fields: Fields) -> _Description:
    layout = "weights transposed" if fields.get("weight_layout") == "kn" else None
    return _Description(f"linear {fields['k']}→{fields['n']}", [text.count(fields["m"], "row"), layout])


def _quantized_linear(fields: Fields) -> _Description:
    head, details = _linear(fields)
    groups = fields.get("group_size") and f"groups of {fields['group_size']}"
    activations = None if fields["activations"] == fields["dtype"] else f"{fields['activations']} activations"
    return _Description(f"{fields['weight']} {head}", [*details, groups, activations])


def _quantized_embedding(fields: Fields) -> _Description:
    return _Description("{weight} embedding {n}×{k}".format_map(fields), [text.count(fields["m"], "row")])


def _batch_matmul(fields: Fields) -> _Description:
    return _Description("matrix product {m}×{k} by {k}×{n}".format_map(fields), [_batch(fields)])


def _conv2d(fields: Fields) -> _Description:
    groups = fields.get("groups", 1)
    if groups == 1:
        kind = "convolution"
    elif groups == fields["channels"]:
        kind = "depthwise convolution"
    else:
        kind = f"{groups}-group convolution"
    details = [
        f"{fields['height']}×{fields['width']}",
        *(f"{name} {_shape(fields[name])}" for name in ("stride", "dilation") if name in fields),
        _batch(fields),
        None if fields.get("layout") == "nhwc" else "channels first",
    ]
    return _Description(f"{_shape(fields['kernel'])} {kind} {fields['channels']}→{fields['filters']}", details)


def _int8(describe_float: Callable[[Fields], _Description], fields: Fields) -> _Description:
    head, details = describe_float(fields)
    return _Description(f"int8 {head}", details)


def _attention(fields: Fields) -> _Description:
    details = [
        f"{text.count(fields['heads'], 'head')} of {fields['depth']}",
        None if fields["kv_heads"] == fields["heads"] else text.count(fields["kv_heads"], "KV head"),
        f"{fields['queries']}×{fields['keys']} tokens",
        _batch(fields),
    ]
    return _Description("causal attention" if fields.get("causal") else "attention", details)


def _program(fields: Fields) -> _Description:
    """Describe a traced program by its steps and the shape of its largest input."""

    def with_values(extent: str) -> str:
        return re.sub(r"[a-zA-Z_]\w*", lambda name: str(fields.get(name[0], name[0])), extent)

    def elements(shape: list[str]) -> int:
        return math.prod(map(int, re.findall(r"\d+", " ".join(shape))))

    shapes = [list(map(with_values, shape.split(","))) for shape in re.findall(r"\[([^\]]+)\]", fields["inputs"])]
    largest = max(shapes, key=elements, default=[])
    shown = "×".join(extent if extent.isdigit() else f"({extent})" for extent in largest)
    return _Description(_steps(fields["text"]), [shown])


def _sparse(head: str, fields: Fields) -> _Description:
    stored = int(fields["structure"].partition("/")[0].removeprefix("nnz:"))
    details = [
        f"{_shape(fields['shape'])} with about {stored:,} elements",
        fields.get("other") and f"with {_shape(fields['other'])}",
        fields.get("n") and f"width {fields['n']}",
        fields.get("k") and f"depth {fields['k']}",
    ]
    return _Description(head, details)


_FAMILIES: dict[str, Callable[[Fields], _Description]] = {
    "linear": _linear,
    "quantized_linear": _quantized_linear,
    "quantized_embedding": _quantized_embedding,
    "batch_matmul": _batch_matmul,
    "conv2d": _conv2d,
    "int8_linear": partial(_int8, _linear),
    "int8_conv2d": partial(_int8, _conv2d),
    "attention": _attention,
    **dict.fromkeys(("function", "group", "te", "scheduled"), _program),
    "spmm": partial(_sparse, "sparse-dense product"),
    "spmv": partial(_sparse, "sparse matrix-vector product"),
    "sddmm": partial(_sparse, "sampled dense product"),
    "spgemm": partial(_sparse, "sparse-sparse product"),
    "sparse_add": partial(_sparse, "sparse add"),
    "sparse_multiply": partial(_sparse, "sparse multiply"),
    "sparse_sum": partial(_sparse, "sparse sum"),
}
