"""Layouts as JSON data, for bundles and for the runner."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from tilewright.search_space.ir import serial
from tilewright.search_space.ir.expressions import Expr
from tilewright.search_space.layouts.base import Fragments, Layouts, Omitted, Parts, PitchedRows, Segments
from tilewright.search_space.layouts.code_panels import CodePanels
from tilewright.search_space.layouts.panels import Panels
from tilewright.search_space.weight_formats import WeightFormat

_KINDS = {kind.tag: kind for kind in (Panels, CodePanels, Omitted, PitchedRows, Fragments, Parts, Segments)}


def to_data(layouts: Layouts) -> dict[str, Any]:
    def encoded(value: object) -> object:
        if isinstance(value, WeightFormat):
            return value.to_dict()
        return serial.to_data((value,)) if isinstance(value, Expr | tuple) else value

    return {
        name: {
            "tag": layout.tag,
            **{field.name: encoded(getattr(layout, field.name)) for field in dataclasses.fields(layout)},
        }
        for name, layout in layouts.items()
    }


def from_data(data: Mapping[str, Any]) -> Layouts:
    def decoded(value: object) -> Any:
        if isinstance(value, dict):
            return WeightFormat(**value)
        return serial.from_data(value)[0] if isinstance(value, list) else value

    return {
        name: _KINDS[fields["tag"]](**{field: decoded(value) for field, value in fields.items() if field != "tag"})
        for name, fields in data.items()
    }
