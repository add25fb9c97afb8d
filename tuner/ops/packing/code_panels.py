"""Between a quantised weight's portable layout and the one that a kernel reads."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F

from tilewright.ops.packing import memory
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.ops.reference.interpreter import STAGE_ELEMENTS, computed
from tilewright.ops.weights.bits import bytes_of, pack_bits, unpack_bits
from tilewright.search_space.layouts.code_panels import CodePanels

_RUNS = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def pack(tensors: Mapping[str, torch.Tensor], panels: CodePanels) -> torch.Tensor:
    """From the tensors of the portable layout."""
    n = panels.n
    codes, length = tensors["codes"], panels.units * panels.unit_bytes
    if panels.block % panels.unit and panels.blocks > 1:
        padded = codes.new_zeros(n, panels.units * panels.unit)
        padded[:, _places(panels)] = unpack_bits(codes, panels.bits, panels.k)
        codes = pack_bits(padded, panels.bits)
    cells = F.pad(codes, (0, length - codes.shape[1])).reshape(n, panels.units, panels.run, panels.planes)
    sources = {name: tensor.expand(n, -1) for name, tensor in tensors.items() if name in ("scales", "zeros")}
    sources["codes"] = cells.mT.reshape(n, length).contiguous().view(_RUNS[panels.run])

    packed = memory.allocate(panels.bytes, torch.uint8)
    for name, rows, place in _views(packed, panels):
        place.copy_(sources[name][rows].unflatten(0, place.shape[:2]))
    if "order" in tensors:
        packed[panels.order_at :] = bytes_of(tensors["order"])
    return packed


def staged(flat: Mapping[str, torch.Tensor], panels: CodePanels) -> dict[str, torch.Tensor]:
    """The portable tensors that a user's own decoding stands for."""
    step, tensors = max(STAGE_ELEMENTS // panels.k, 1), {}
    for name, stage in panels.sources:
        parts = (computed(stage, flat, 0, range(panels.n)[row : row + step]) for row in range(0, panels.n, step))
        tensors[name] = torch.cat([pack_bits(part, panels.bits) if name == "codes" else part for part in parts])
    return tensors


def unpack(packed: torch.Tensor, panels: CodePanels) -> QuantizedWeight:
    form, n, k = panels.weight, panels.n, panels.k
    parts: dict[str, list[torch.Tensor]] = {}
    for name, _, place in _views(packed, panels):
        parts.setdefault(name, []).append(place.flatten(0, 1))
    tensors = {name: torch.cat(pieces) for name, pieces in parts.items()}
    codes = bytes_of(tensors["codes"]).view(n, panels.units, panels.planes, panels.run).mT.reshape(n, -1)
    if panels.block % panels.unit and panels.blocks > 1:
        codes = pack_bits(unpack_bits(codes, panels.bits, panels.units * panels.unit)[:, _places(panels)], panels.bits)
    tensors |= {"codes": codes, "order": packed[panels.order_at :].view(torch.int32)}
    cut = {name: tensors[name][tuple(map(slice, shape))] for name, (shape, _) in form.tensors(n, k).items()}
    return QuantizedWeight(form, (n, k), **{n: t.clone(memory_format=torch.contiguous_format) for n, t in cut.items()})


def _places(panels: CodePanels) -> torch.Tensor:
    """Where each input lies once the blocks are padded."""
    k = torch.arange(panels.k, device="cpu")
    return k // panels.block * (panels.block_units * panels.unit) + k % panels.block


def _views(packed: torch.Tensor, panels: CodePanels) -> Iterator[tuple[str, slice, torch.Tensor]]:
    """Each strip's codes, scales and zeros: their rows of the weight, and their place as (panel, column, along K)."""
    form, column_bytes = panels.weight, panels.units * panels.unit_bytes
    for strip in panels.strips:
        rows, width = slice(strip.column, strip.column + strip.count * strip.columns), strip.width
        codes = packed[strip.offset * column_bytes :][: strip.count * width * column_bytes]
        yield "codes", rows, codes.view(_RUNS[panels.run]).view(strip.count, -1, width).mT[:, : strip.columns]

        size = panels.groups * panels.group_bytes
        groups = packed[panels.scales_at + strip.offset * size :][: strip.count * width * size]
        groups, split = groups.view(strip.count, panels.groups, width * panels.group_bytes), width * panels.scale_bytes
        parts = {"scales": (groups[..., :split], form.scale_dtype), "zeros": (groups[..., split:], form.zero_dtype)}
        for name, (part, dtype) in parts.items():
            if part.numel():
                yield name, rows, part.view(getattr(torch, dtype)).mT[:, : strip.columns]
