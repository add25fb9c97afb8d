"""Computes a constant stage, and lays it out in the panels of a dense contraction."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from tilewright.ops.packing import memory
from tilewright.ops.reference.interpreter import STAGE_ELEMENTS, computed
from tilewright.search_space.ir.expressions import fixed
from tilewright.search_space.layouts.panels import Panels


def pack(flat: Mapping[str, torch.Tensor], panels: Panels) -> torch.Tensor:
    stage = panels.source
    assert stage is not None
    batch, packing = fixed(math.prod(stage.shape[: panels.batch])), panels.packing
    whole = memory.allocate(panels.ends[-1], getattr(torch, panels.dtype))
    packed, *tables = whole.tensor_split(panels.ends[:-1])
    for table, stored in zip(panels.tables, tables, strict=True):
        shape = list(map(fixed, table.shape))
        stored.view(shape).copy_(computed(table, flat, 0, range(shape[0])))
    for strip in panels.strips if packed.numel() else ():
        depth, step = panels.depth(strip), max(STAGE_ELEMENTS // (batch * strip.columns * panels.k), 1)
        places = packed.view(batch, -1)[:, strip.offset :][:, : strip.count * strip.width * depth]
        for number, target in enumerate(places.unflatten(1, (strip.count, -1)).split(step, 1)):
            first, count = strip.column + number * step * strip.columns, target.shape[1]
            source = computed(stage, flat, panels.batch, range(first, first + count * strip.columns))
            source = source.reshape(batch, count, strip.columns, panels.k)
            if strip.along_k:
                target.unflatten(2, (strip.width, depth))[..., : panels.k] = source
                continue
            for phase in range(packing):
                part = source[..., phase::packing].mT
                target.unflatten(2, (-1, strip.width, packing))[:, :, : part.shape[2], : strip.columns, phase] = part
    return whole
