"""This module converts a quantised weight between its portable layout and `CodePanels`, which CPU kernels read."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch
import torch.nn.functional as F

from tilewright.ops.packing import memory
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.ops.reference.interpreter import STAGE_ELEMENTS, compute_span
from tilewright.ops.weights.bits import bytes_of, pack_bits, unpack_bits
from tilewright.search_space.layouts.code_panels import CodePanels

# The integer dtype that holds a run of this many bytes, so that a run is moved as one element.
_RUN_DTYPES = {1: torch.uint8, 2: torch.int16, 4: torch.int32}


def pack(tensors: Mapping[str, torch.Tensor], panels: CodePanels) -> torch.Tensor:
    """Pack the tensors of the portable layout into one vector of bytes."""
    n = panels.n
    codes, length = tensors["codes"], panels.units * panels.unit_bytes
    if _is_rearranged(panels):
        padded = codes.new_zeros(n, panels.units * panels.unit)
        padded[:, _input_positions(panels)] = unpack_bits(codes, panels.bits, panels.k)
        codes = pack_bits(padded, panels.bits)
    cells = F.pad(codes, (0, length - codes.shape[1])).reshape(n, panels.units, panels.run, panels.planes)
    sources = {name: tensor.expand(n, -1) for name, tensor in tensors.items() if name in ("scales", "zeros", "factors")}
    sources["codes"] = cells.mT.reshape(n, length).contiguous().view(_RUN_DTYPES[panels.run])

    packed = memory.allocate(panels.bytes, torch.uint8)
    for name, rows, view in _views(packed, panels):
        view.copy_(sources[name][rows].reshape(view.shape))
    if "order" in tensors:
        packed[panels.order_at :] = bytes_of(tensors["order"])
    return packed


def portable_tensors(flat: Mapping[str, torch.Tensor], panels: CodePanels) -> dict[str, torch.Tensor]:
    """Compute the portable layout's tensors for a weight that a user's function decodes from the constants `flat`."""
    step, tensors = max(STAGE_ELEMENTS // panels.k, 1), {}
    for name, stage in panels.sources:
        parts = (compute_span(stage, flat, 0, range(panels.n)[row : row + step]) for row in range(0, panels.n, step))
        tensors[name] = torch.cat([pack_bits(part, panels.bits) if name == "codes" else part for part in parts])
    return tensors


def unpack(packed: torch.Tensor, panels: CodePanels, chosen: torch.Tensor | None = None) -> QuantizedWeight:
    """Recover the portable weight from packed bytes: all its rows, or the `chosen` ones, which must ascend."""
    form, n, k = panels.weight, panels.n if chosen is None else len(chosen), panels.k
    parts: dict[str, list[torch.Tensor]] = {}
    for name, rows, view in _views(packed, panels):
        if chosen is not None:
            in_strip = chosen[(rows.start <= chosen) & (chosen < rows.stop)] - rows.start
            view = view[in_strip // view.shape[1], in_strip % view.shape[1]][None]
        parts.setdefault(name, []).append(view.flatten(0, 1).flatten(1))
    tensors = {name: torch.cat(pieces) for name, pieces in parts.items()}
    codes = bytes_of(tensors["codes"]).view(n, panels.units, panels.planes, panels.run).mT.reshape(n, -1)
    if _is_rearranged(panels):
        codes = pack_bits(
            unpack_bits(codes, panels.bits, panels.units * panels.unit)[:, _input_positions(panels)], panels.bits
        )
    tensors |= {"codes": codes, "order": packed[panels.order_at :].view(torch.int32)}
    unpadded = {name: tensors[name][tuple(map(slice, shape))] for name, (shape, _) in form.tensors(n, k).items()}
    return QuantizedWeight(
        form, (n, k), **{n: t.clone(memory_format=torch.contiguous_format) for n, t in unpadded.items()}
    )


def _is_rearranged(panels: CodePanels) -> bool:
    """Return whether the codes are stored in another order than that of the inputs, or with gaps between blocks."""
    return bool(panels.block % panels.unit and panels.blocks > 1) or panels.by_field


def _input_positions(panels: CodePanels) -> torch.Tensor:
    """Return the position of each input in a column's stream of codes, in which the blocks are padded."""
    k = torch.arange(panels.k, device="cpu")
    if panels.by_field:
        return k - k % panels.unit + k % panels.run * panels.fields + k % panels.unit // panels.run
    return k // panels.block * (panels.block_units * panels.unit) + k % panels.block


def _views(packed: torch.Tensor, panels: CodePanels) -> Iterator[tuple[str, slice, torch.Tensor]]:
    """Yield each tensor of each strip: its name, its rows of the weight, and a view of it in `packed`.

    A view's axes are the panel, the column, and one or two axes along K.
    """
    form, column_bytes = panels.weight, panels.units * panels.unit_bytes
    for strip in panels.strips:
        rows, width = slice(strip.column, strip.column + strip.count * strip.columns), strip.width
        codes = packed[strip.offset * column_bytes :][: strip.count * width * column_bytes]
        yield "codes", rows, codes.view(_RUN_DTYPES[panels.run]).view(strip.count, -1, width).mT[:, : strip.columns]

        column_group_bytes = panels.groups * panels.group_bytes
        groups = packed[panels.scales_at + strip.offset * column_group_bytes :][
            : strip.count * width * column_group_bytes
        ]
        groups, scales_end = (
            groups.view(strip.count, panels.groups, width * panels.group_bytes),
            width * panels.scale_bytes,
        )
        zeros_end = scales_end + width * panels.zero_bytes
        parts = {
            "scales": (groups[..., :scales_end], form.scale_dtype),
            "zeros": (groups[..., scales_end:zeros_end], form.zero_dtype),
        }
        for name, (part, dtype) in parts.items():
            if part.numel():
                yield name, rows, part.view(getattr(torch, dtype)).mT[:, : strip.columns]
        if form.subgroup_size:
            factors = groups[..., zeros_end:].view(getattr(torch, form.factor_dtype)).unflatten(-1, (-1, width))
            yield "factors", rows, factors.permute(0, 3, 1, 2)[:, : strip.columns]
