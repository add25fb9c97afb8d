"""This module converts a quantised weight from its portable layout to `CodeTiles`, which GPU kernels read."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.ops.weights.bits import bytes_of, pack_bits, unpack_bits
from tilewright.search_space.cuda.code_tiles import CHANNELS, CHUNK, CodeTiles
from tilewright.search_space.cuda.device import WARP


def pack(weight: QuantizedWeight, tiles: CodeTiles) -> torch.Tensor:
    """Pack a weight into one vector of bytes. search_space/cuda/code_tiles.py describes the layout."""
    op, rows, length = tiles.op, tiles.tiles * CHANNELS, tiles.chunks * CHUNK
    codes = unpack_bits(weight.codes, op.weight.codes.bits, op.k)
    if tiles.unit != op.block:
        codes = F.pad(F.pad(codes, (0, -op.k % op.block)).unflatten(1, (-1, op.block)), (0, tiles.unit - op.block))
    codes = F.pad(codes.flatten(1), (0, length - codes[0].numel(), 0, rows - op.n))
    # From (tile, half, g, chunk, step, t, position) to (tile, chunk, g, t, step, half, position).
    lanes = codes.view(tiles.tiles, 2, 8, tiles.chunks, 4, 4, 8).permute(0, 3, 2, 5, 4, 1, 6).reshape(-1, 64)
    planes, bits_done = [], 0
    for bits in tiles.planes:
        fields = (lanes >> bits_done & 2**bits - 1).view(len(lanes), 2 * bits, -1, tiles.spread).mT
        planes.append(pack_bits(fields.reshape(-1, 64), bits))
        bits_done += bits
    words = torch.cat(planes, dim=1).view(tiles.tiles, tiles.chunks, WARP, -1)
    stream = [vector.flatten(2) for vector in words.split([4 * count for count in tiles.vectors], dim=3)]
    parameters = _scales_and_zeros(weight, tiles)
    trailer = []
    if tiles.grouped:
        stream.append(parameters.view(tiles.tiles, tiles.chunks, -1))
    else:
        trailer.append(parameters)
    if weight.order is not None:
        trailer.append(bytes_of(weight.order))
    return torch.cat([part.flatten() for part in (torch.cat(stream, dim=2), *trailer)])


def _scales_and_zeros(weight: QuantizedWeight, tiles: CodeTiles) -> torch.Tensor:
    """Return the scales and zeros as bytes, by tile, block and pair of channels."""
    op, blocks = tiles.op, tiles.blocks if tiles.grouped else 1
    groups = (torch.arange(blocks, device="cpu") * op.block).clamp(max=op.k - 1) // (op.weight.group_size or op.k)
    packed = torch.zeros(tiles.tiles, blocks, 8, 4 * tiles.note_words, dtype=torch.uint8, device="cpu")
    start = 0
    for name, dtype in tiles.notes.items():
        values = weight.tensors[name].expand(op.n, -1)[:, groups].to(getattr(torch, dtype))
        pairs = bytes_of(F.pad(values, (0, 0, 0, -op.n % CHANNELS)).view(tiles.tiles, 2, 8, blocks).permute(0, 3, 2, 1))
        packed[..., start : start + pairs.shape[3]] = pairs
        start += pairs.shape[3]
    return packed
