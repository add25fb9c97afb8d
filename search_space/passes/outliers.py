"""This module finds the tiles of a Winograd convolution that must be summed directly.

Winograd's transforms add up pixels from all over a tile, and rely on them to cancel again. So each output's rounding
error follows the size of the whole tile, where a direct sum's follows that of its own 3 × 3 window, and a NaN or an
infinity reaches every output. A tile is transformed safely if it is finite, and no window is far smaller than it.

Size is measured as energy: the sum of the squared pixels over all channels, each channel times its gain, which is the
sum of its squared weights. The zeros that a ReLU leaves in some channels then do not matter, nor does a channel's scale
if its weights make up for it. Weights that are not finite make every tile's energy so.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence

from tilewright.search_space.ir.expressions import Expr, apply, select
from tilewright.search_space.ir.nests import fold, slot

# By the side of a tile's outputs: the input rows that each half of the outputs has in all its windows, and likewise the
# columns. So each quarter of the outputs shares a core of 2 × 2 pixels, whose energy is at most that of their windows.
# The cores do not overlap, so one large pixel cannot lift them all.
_CORES = {4: ((1, 2), (3, 4)), 2: ((0, 2), (1, 3))}
# The most energy that a tile may have, in units of its weakest core's. Errors grow with the root of this ratio. An even
# tile of 6 × 6 has 9, and the activations of ResNet-50 reach about 50 on photographs.
_MOST_ENERGY = 256.0


def energies(tile: int, pixels: Sequence[Expr], gain: Expr) -> list[Expr]:
    """Return folds over the channels: the energy of each core, and then of the other pixels.

    `pixels` are one channel's, row by row.
    """
    side, halves = tile + 2, _CORES[tile]
    cores = [[row * side + column for row in rows for column in columns] for rows in halves for columns in halves]
    others = [pixel for pixel in range(side**2) if not any(pixel in core for core in cores)]
    groups = [*cores, others] if others else cores
    return [
        fold(number, "sum", _total(pixels[pixel] * pixels[pixel] for pixel in group) * gain)
        for number, group in enumerate(groups)
    ]


def is_uneven(tile: int, is_inside: Callable[[int, int], Expr]) -> Expr:
    """Return whether a tile must be summed directly, from the slots that `energies` filled.

    `is_inside` says whether the output at a row and a column of the tile lies within the image.
    """
    corners = list(itertools.product((0, tile // 2), repeat=2))
    # The tile has pixels outside the cores, with a slot of their own, unless the 2 × 2 cores cover it.
    groups = len(corners) + 1 if (tile + 2) ** 2 > 4 * len(corners) else len(corners)
    first, *rest = (slot(number, "float32") for number in range(groups))
    # At the image's corner only the first core may count. It must not then outweigh the rest of the tile either.
    weakest = apply("min", first, _total(rest))
    for corner, energy in zip(corners[1:], rest, strict=False):
        weakest = select(is_inside(*corner), apply("min", weakest, energy), weakest)
    whole = first + _total(rest)
    return ~((whole <= weakest * _MOST_ENERGY) & (whole < math.inf))  # a NaN fails both


def _total(terms: Iterable[Expr]) -> Expr:
    return functools.reduce(operator.add, terms)
