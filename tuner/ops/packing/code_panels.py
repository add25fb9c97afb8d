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
    if _is_rearranged(panels):
        padded = codes.new_zeros(n, panels.units * panels.unit)
        padded[:, _places(panels)] = unpack_bits(codes, panels.bits, panels.k)
        codes = pack_bits(padded, panels.bits)
    cells = F.pad(codes, (0, length - codes.shape[1])).reshape(n, panels.units, panels.run, panels.planes)
    sources = {name: tensor.expand(n, -1) for name, tensor in tensors.items() if name in ("scales", "zeros", "factors")}
    sources["codes"] = cells.mT.reshape(n, length).contiguous().view(_RUNS[panels.run])

    packed = memory.allocate(panels.bytes, torch.uint8)
    for name, rows, place in _views(packed, panels):
        place.copy_(sources[name][rows].reshape(place.shape))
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


def unpack(packed: torch.Tensor, panels: CodePanels, chosen: torch.Tensor | None = None) -> QuantizedWeight:
    """All rows, or the `chosen` ones, which must ascend."""
    form, n, k = panels.weight, panels.n if chosen is None else len(chosen), panels.k
    parts: dict[str, list[torch.Tensor]] = {}
    for name, rows, place in _views(packed, panels):
        if chosen is not None:
            own = chosen[(rows.start <= chosen) & (chosen < rows.stop)] - rows.start
            place = place[own // place.shape[1], own % place.shape[1]][None]
        parts.setdefault(name, []).append(place.flatten(0, 1).flatten(1))
    tensors = {name: torch.cat(pieces) for name, pieces in parts.items()}
    codes = bytes_of(tensors["codes"]).view(n, panels.units, panels.planes, panels.run).mT.reshape(n, -1)
    if _is_rearranged(panels):
        codes = pack_bits(unpack_bits(codes, panels.bits, panels.units * panels.unit)[:, _places(panels)], panels.bits)
    tensors |= {"codes": codes, "order": packed[panels.order_at :].view(torch.int32)}
    cut = {name: tensors[name][tuple(map(slice, shape))] for name, (shape, _) in form.tensors(n, k).items()}
    return QuantizedWeight(form, (n, k), **{n: t.clone(memory_format=torch.contiguous_format) for n, t in cut.items()})


def _is_rearranged(panels: CodePanels) -> bool:
    return bool(panels.block % panels.unit and panels.blocks > 1) or panels.by_field


def _places(panels: CodePanels) -> torch.Tensor:
    """Where each input lies in a column's stream, in which the blocks are padded."""
    k = torch.arange(panels.k, device="cpu")
    if panels.by_field:
        return k - k % panels.unit + k % panels.run * panels.fields + k % panels.unit // panels.run
    return k // panels.block * (panels.block_units * panels.unit) + k % panels.block


def _views(packed: torch.Tensor, panels: CodePanels) -> Iterator[tuple[str, slice, torch.Tensor]]:
    """Each strip's tensors: their rows of the weight, and their place as (panel, column, one or two axes along K)."""
    form, column_bytes = panels.weight, panels.units * panels.unit_bytes
    for strip in panels.strips:
        rows, width = slice(strip.column, strip.column + strip.count * strip.columns), strip.width
        codes = packed[strip.offset * column_bytes :][: strip.count * width * column_bytes]
        yield "codes", rows, codes.view(_RUNS[panels.run]).view(strip.count, -1, width).mT[:, : strip.columns]

        size = panels.groups * panels.group_bytes
        groups = packed[panels.scales_at + strip.offset * size :][: strip.count * width * size]
        groups, split = groups.view(strip.count, panels.groups, width * panels.group_bytes), width * panels.scale_bytes
        end = split + width * panels.zero_bytes
        parts = {"scales": (groups[..., :split], form.scale_dtype), "zeros": (groups[..., split:end], form.zero_dtype)}
        for name, (part, dtype) in parts.items():
            if part.numel():
                yield name, rows, part.view(getattr(torch, dtype)).mT[:, : strip.columns]
        if form.subgroup_size:
            factors = groups[..., end:].view(getattr(torch, form.factor_dtype)).unflatten(-1, (-1, width))
            yield "factors", rows, factors.permute(0, 3, 1, 2)[:, : strip.columns]
