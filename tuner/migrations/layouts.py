"""Reads the layouts that a bundle or a pickled kernel stores, those of bundle format 1 included."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

from tilewright.search_space.ir import tensors
from tilewright.search_space.ir.expressions import Expr
from tilewright.search_space.layouts import serial
from tilewright.search_space.layouts.base import Fragments, Layout, Layouts, Parts, PitchedRows, Segments
from tilewright.search_space.layouts.code_panels import CodePanels
from tilewright.search_space.layouts.panels import Panels
from tilewright.search_space.operators.base import Operator


def stored_layouts(data: Mapping[str, Any], op: Operator) -> Layouts:
    """An entry of format 1 keeps its untagged layouts when a bundle is added to, so each entry is looked at alone."""
    tagged = all(isinstance(fields, dict) for fields in data.values())
    return serial.from_data(data) if tagged else _from_format_1(data, op)


def _from_format_1(data: Mapping[str, int], op: Any) -> Layouts:
    """Bundle format 1 has one flat dictionary of numbers for an operator, whose names tell its kind."""
    first = op.inputs[0].name if {"parts", "dense"} & set(data) else "weight"
    layout: Layout
    if "pairs" in data:
        n, k = (op.rows, op.columns) if "dense" in data else (op.n, op.k)
        strides = (1, n) if getattr(op, "weight_layout", "nk") == "kn" else (k, 1)
        source, packing = _view("weight", op.dtype, (n, k), strides), 1 + data["pairs"]
        layout = Panels(n, k, data["lanes"], data["vectors"], packing, packing, "dots", source)
    elif "run" in data:
        layout = CodePanels(op.n, op.k, op.weight, data["lanes"], data["vectors"], data["run"])
    elif "code_tiles" in data:
        layout = Fragments()
    elif "pitch" in data or "parts" in data:
        layout = (PitchedRows if "pitch" in data else Segments if "height" in data else Parts)(**data)
    else:
        return {spec.name: _padded_panels(data, spec) for spec in op.constants if f"{spec.name}.width" in data}
    return {first: layout}


def _padded_panels(data: Mapping[str, int], spec: Any) -> Panels:
    own = {key.removeprefix(f"{spec.name}."): value for key, value in data.items() if key.startswith(f"{spec.name}.")}
    rank, batch = sum(key.startswith("extent") for key in own), own["n_axis"]
    shape, strides = ([own[f"{field}{place}"] for place in range(rank)] for field in ("extent", "stride"))
    source = _view(spec.name, spec.dtype, shape, strides, own["offset"])
    return Panels(shape[batch], math.prod(shape[batch + 1 :]), own["width"], 1, 1, 1, "padded", source, batch)


def _view(name: str, dtype: str, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Expr:
    flat = tensors.flat_input(name, dtype)
    return tensors.compute(shape, lambda *i: flat[sum(map(operator.mul, i, strides), offset)])
