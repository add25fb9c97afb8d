"""Operators in words, for people. `record.describe` gives their exact fields."""

from __future__ import annotations

import contextlib
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilewright.records import text
from tilewright.records.record import describe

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
# They compute nothing, so they are named only where nothing else is.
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


def in_words(operator: Fields, size: int) -> str:
    """An operator at one of its sizes, such as "linear 384→1536 + bias + GELU, 128 rows". Operators that differ only
    in a detail may have the same words."""
    with contextlib.suppress(AttributeError, LookupError, TypeError, ValueError):  # a later release's, or an edited one
        fields = _at_size(operator, size)
        head, *details = _FAMILIES[fields["family"]](fields)
        after = ["bias"] * bool(fields.get("bias")) + (fields.get("epilogue") or "").split("+")
        details += [words for name, words in _FLAGS.items() if fields.get(name)]
        details.append(fields.get("dtype") != "float32" and fields.get("dtype"))
        return ", ".join([" + ".join([head, *map(_word, filter(None, after))]), *filter(None, details)])
    return describe({name: value for name, value in operator.items() if name not in ("digest", "layouts")}, size)


def step_in_words(step: str) -> str:
    """What stays in torch: an ATen operator, such as "aten.embedding.default", or a fused "group(add,mul)"."""
    if found := re.fullmatch(r"aten\.(\w+)(?:\.\w+)?|group\(([\w,]+)\)", step):
        return _steps(found[1] or found[2])
    return step


def modules_in_words(modules: Sequence[str]) -> str | None:
    if not any(modules):
        return None
    return (modules[0] or "the model itself") + f" +{len(modules) - 1}" * (len(modules) > 1)


def _at_size(operator: Fields, size: int) -> Fields:
    """Run-time extents advance together, each staying at its last value, and `size` is their product."""
    lists = {name: value for name, value in operator.items() if isinstance(value, list) and name != "definition"}
    for place in range(max(map(len, lists.values()), default=1)):
        point = {name: int(values[min(place, len(values) - 1)]) for name, values in lists.items()}
        if not point or math.prod(point.values()) == size:
            return {**operator, **point}
    raise ValueError(size)


def _word(name: str) -> str:
    plain = _DECORATION.sub("", name)
    return _WORDS.get(plain) or re.sub(r"(?<=[a-z])(?=\dd$)", " ", plain).replace("_", " ")


def _steps(names: str) -> str:
    steps = [name for name in names.split(",") if name.lstrip("_") not in _VIEWS] or names.split(",")
    words = list(dict.fromkeys(map(_word, steps)))
    if len(words) > _MOST_STEPS:
        words[_MOST_STEPS - 1 :] = [f"{len(words) - _MOST_STEPS + 1} more"]
    return " + ".join(words)


def _shape(shape: object) -> str:
    return str(shape).replace("x", "×")


def _batch(fields: Fields) -> str | None:
    return None if fields["batch"] == 1 else f"batch {fields['batch']}"


def _linear(fields: Fields) -> list[str | None]:
    layout = "weights transposed" if fields.get("weight_layout") == "kn" else None
    return [f"linear {fields['k']}→{fields['n']}", text.count(fields["m"], "row"), layout]


def _quantized_linear(fields: Fields) -> list[str | None]:
    head, *details = _linear(fields)
    groups = fields.get("group_size") and f"groups of {fields['group_size']}"
    activations = None if fields["activations"] == fields["dtype"] else f"{fields['activations']} activations"
    return [f"{fields['weight']} {head}", *details, groups, activations]


def _quantized_embedding(fields: Fields) -> list[str | None]:
    return ["{weight} embedding {n}×{k}".format_map(fields), text.count(fields["m"], "row")]


def _batch_matmul(fields: Fields) -> list[str | None]:
    return ["matrix product {m}×{k} by {k}×{n}".format_map(fields), _batch(fields)]


def _conv2d(fields: Fields) -> list[str | None]:
    groups = fields.get("groups", 1)
    kind = "" if groups == 1 else "depthwise " if groups == fields["channels"] else f"{groups}-group "
    return [
        f"{_shape(fields['kernel'])} {kind}convolution {fields['channels']}→{fields['filters']}",
        f"{fields['height']}×{fields['width']}",
        *(f"{name} {_shape(fields[name])}" for name in ("stride", "dilation") if name in fields),
        _batch(fields),
        None if fields.get("layout") == "nhwc" else "channels first",
    ]


def _int8(words: Callable[[Fields], list[str | None]]) -> Callable[[Fields], list[str | None]]:
    def named(fields: Fields) -> list[str | None]:
        head, *details = words(fields)
        return [f"int8 {head}", *details]

    return named


def _attention(fields: Fields) -> list[str | None]:
    return [
        "causal attention" if fields.get("causal") else "attention",
        f"{text.count(fields['heads'], 'head')} of {fields['depth']}",
        None if fields["kv_heads"] == fields["heads"] else text.count(fields["kv_heads"], "KV head"),
        f"{fields['queries']}×{fields['keys']} tokens",
        _batch(fields),
    ]


def _program(fields: Fields) -> list[str | None]:
    """Its steps, and the shape of its largest input."""
    shapes = [
        [re.sub(r"[a-zA-Z_]\w*", lambda name: str(fields.get(name[0], name[0])), extent) for extent in shape.split(",")]
        for shape in re.findall(r"\[([^\]]+)\]", fields["inputs"])
    ]
    largest = max(shapes, key=lambda shape: math.prod(map(int, re.findall(r"\d+", " ".join(shape)))), default=[])
    return [_steps(fields["text"]), "×".join(extent if extent.isdigit() else f"({extent})" for extent in largest)]


def _sparse(words: str) -> Callable[[Fields], list[str | None]]:
    def named(fields: Fields) -> list[str | None]:
        stored = int(fields["structure"].partition("/")[0].removeprefix("nnz:"))
        return [
            words,
            f"{_shape(fields['shape'])} with about {stored:,} elements",
            fields.get("other") and f"with {_shape(fields['other'])}",
            fields.get("n") and f"width {fields['n']}",
            fields.get("k") and f"depth {fields['k']}",
        ]

    return named


# Each gives a head, which the epilogue joins, and details.
_FAMILIES: dict[str, Callable[[Fields], list[Any]]] = {
    "linear": _linear,
    "quantized_linear": _quantized_linear,
    "quantized_embedding": _quantized_embedding,
    "batch_matmul": _batch_matmul,
    "conv2d": _conv2d,
    "int8_linear": _int8(_linear),
    "int8_conv2d": _int8(_conv2d),
    "attention": _attention,
    **dict.fromkeys(("function", "group", "te", "scheduled"), _program),
    "spmm": _sparse("sparse-dense product"),
    "spmv": _sparse("sparse matrix-vector product"),
    "sddmm": _sparse("sampled dense product"),
    "spgemm": _sparse("sparse-sparse product"),
    "sparse_add": _sparse("sparse add"),
    "sparse_multiply": _sparse("sparse multiply"),
    "sparse_sum": _sparse("sparse sum"),
}
