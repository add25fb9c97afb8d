"""This module reads the layouts that a bundle or a pickled kernel stores, including those of bundle format 1."""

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
from tilewright.search_space.specs import TensorSpec


def stored_layouts(data: Mapping[str, Any], op: Operator) -> Layouts:
    """Return the layouts of an operator's constants from their stored form.

    The form is told from the data and not from the bundle's version, because an entry of format 1 keeps its untagged
    layouts when the bundle is added to.
    """
    tagged = all(isinstance(fields, dict) for fields in data.values())
    return serial.from_data(data) if tagged else _from_format_1(data, op)


def _from_format_1(data: Mapping[str, int], op: Any) -> Layouts:
    """Convert the layouts of bundle format 1: one flat dictionary of numbers, whose keys tell the kind of layout.

    The keys also imply the class of `op`, and so which attributes it has.
    """
    operand_name = op.inputs[0].name if {"parts", "dense"} & set(data) else "weight"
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
    elif "pitch" in data:
        layout = PitchedRows(**data)
    elif "parts" in data:
        layout = Segments(**data) if "height" in data else Parts(**data)
    else:
        return {spec.name: _padded_panels(data, spec) for spec in op.constants if f"{spec.name}.width" in data}
    return {operand_name: layout}


def _padded_panels(data: Mapping[str, int], spec: TensorSpec) -> Panels:
    """Convert the layout of one constant of a program. Its keys in `data` start with the constant's name."""
    prefix = f"{spec.name}."
    fields = {key.removeprefix(prefix): value for key, value in data.items() if key.startswith(prefix)}
    rank = sum(key.startswith("extent") for key in fields)
    shape = [fields[f"extent{axis}"] for axis in range(rank)]
    strides = [fields[f"stride{axis}"] for axis in range(rank)]
    source = _view(spec.name, spec.dtype, shape, strides, fields["offset"])
    n_axis = fields["n_axis"]  # The axes before it are batch axes, and those after it make up k.
    return Panels(shape[n_axis], math.prod(shape[n_axis + 1 :]), fields["width"], 1, 1, 1, "padded", source, n_axis)


def _view(name: str, dtype: str, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Expr:
    """Return the tensor expression that reads a flat input at these strides."""
    flat = tensors.flat_input(name, dtype)
    return tensors.compute(shape, lambda *i: flat[sum(map(operator.mul, i, strides), offset)])
