"""This module computes a constant stage, and lays it out in the panels of a dense contraction."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch

from tilewright.ops.packing import memory
from tilewright.ops.reference.interpreter import STAGE_ELEMENTS, compute_span
from tilewright.search_space.ir.expressions import fixed
from tilewright.search_space.layouts.panels import Panels


def pack(flat: Mapping[str, torch.Tensor], panels: Panels) -> torch.Tensor:
    """Return the panels, followed by the layout's tables, in one vector. `flat` has the constants that they read.

    The stage is computed a few panels at a time, so that it never exists whole beside its packed copy.
    """
    stage = panels.source
    assert stage is not None
    batch, packing = fixed(math.prod(stage.shape[: panels.batch])), panels.packing
    storage = memory.allocate(panels.ends[-1], getattr(torch, panels.dtype))
    packed, *tables = storage.tensor_split(panels.ends[:-1])
    for table, stored in zip(panels.tables, tables, strict=True):
        shape = list(map(fixed, table.shape))
        stored.view(shape).copy_(compute_span(table, flat, 0, range(shape[0])))
    for strip in panels.strips if packed.numel() else ():
        depth, step = panels.depth(strip), max(STAGE_ELEMENTS // (batch * strip.columns * panels.k), 1)
        strip_memory = packed.view(batch, -1)[:, strip.offset :][:, : strip.count * strip.width * depth]
        for number, target in enumerate(strip_memory.unflatten(1, (strip.count, -1)).split(step, 1)):
            first, count = strip.column + number * step * strip.columns, target.shape[1]
            source = compute_span(stage, flat, panels.batch, range(first, first + count * strip.columns))
            source = source.reshape(batch, count, strip.columns, panels.k)
            if strip.along_k:
                target.unflatten(2, (strip.width, depth))[..., : panels.k] = source
                continue
            for phase in range(packing):
                part = source[..., phase::packing].mT
                target.unflatten(2, (-1, strip.width, packing))[:, :, : part.shape[2], : strip.columns, phase] = part
    return storage
