"""The layout that `bind` gives a low-bit weight for a GPU. Every kernel of an operator reads this one layout.

A tile is 16 channels, and a chunk 128 positions along k. Each block of inputs that shares its scales is padded to
32, 64 or 128 positions. Lane 4g + t of a warp holds channels g and g + 8 at positions 8t to 8t + 7 of each 32. Those
64 codes are the A fragments of mma as they stand, since a sum may take its terms in any order.

The bytes are: for each tile and chunk, the lanes' codes and then, if there are groups, each block's notes (its scales
and zeros); with no groups, each tile's notes; and with act-order, the order as int32.
"""

from __future__ import annotations

from dataclasses import dataclass

from tilewright.search_space.cuda.device import VECTOR_BYTES, WARP
from tilewright.search_space.integers import ceil_div
from tilewright.search_space.operators.quantized_linear import QuantizedLinear
from tilewright.search_space.specs import DTYPE_BYTES

CHANNELS, CHUNK, STEP = 16, 128, 32


@dataclass(frozen=True)
class CodeTiles:
    """The sizes and offsets of one operator's packed weight."""

    op: QuantizedLinear

    @property
    def integers(self) -> bool:
        """True if codes are decoded to bytes, and False if to halves."""
        return self.op.activations == "int8"

    @property
    def centred(self) -> bool:
        """True if uint8 codes are decoded less 128 and the sums corrected, since an int8 cannot hold code − zero."""
        codes = self.op.weight.codes
        return self.integers and codes.unsigned and codes.bits == 8

    @property
    def tabled(self) -> bool:
        """True if the codes are decoded by a look-up table."""
        codes = self.op.weight.codes
        return not (codes.integer or codes.exponent_bits)

    @property
    def spread(self) -> int:
        """The number of fields in a word.

        Codes go to the fields in turn, so that one shift and one mask leave a register of neighbours. Codes that are
        looked up stay in their order, as `prmt` takes them.
        """
        if self.tabled:
            return 1
        return 4 if self.integers else 2

    @property
    def planes(self) -> tuple[int, ...]:
        """The groups of a code's bits that are stored together, the lowest first. A lane has two words for each bit."""
        bits = self.op.weight.codes.bits
        return (2, 1) if bits == 3 else (bits,)

    @property
    def vectors(self) -> list[int]:
        """The number of words in each of a lane's loads. All lanes' first load is stored first."""
        return [min(2 * bits, 4) for bits in self.planes for _ in range(ceil_div(bits, 2))]

    @property
    def unit(self) -> int:
        """The number of positions in a padded block."""
        return max(1 << (self.op.block - 1).bit_length(), STEP)

    @property
    def in_order(self) -> bool:
        """True if position i holds input i."""
        return not self.op.weight.act_order and (self.unit == self.op.block or self.op.k <= self.op.block)

    @property
    def tiles(self) -> int:
        return ceil_div(self.op.n, CHANNELS)

    @property
    def chunks(self) -> int:
        return ceil_div(ceil_div(self.op.k, self.op.block) * self.unit, CHUNK)

    @property
    def blocks(self) -> int:
        return self.chunks * CHUNK // self.unit

    @property
    def grouped(self) -> bool:
        return self.op.weight.group_size is not None

    @property
    def notes(self) -> dict[str, str]:
        """The dtype of the scales and of the zeros, where there are any. Each is a pair, for channels g and g + 8."""
        form = self.op.weight
        dtypes = {"scales": form.scale_dtype, "zeros": "int16" if form.zeros == "quantized" else form.scale_dtype}
        return {name: dtype for name, dtype in dtypes.items() if getattr(form, name) != "none"}

    @property
    def note_words(self) -> int:
        """The words of notes for one pair of channels and one block, rounded up to one load."""
        words = sum(DTYPE_BYTES[dtype] // 2 for dtype in self.notes.values())
        return 4 if words == 3 else words

    @property
    def note_bytes(self) -> int:
        return 4 * self.note_words * CHANNELS // 2

    @property
    def code_bytes(self) -> int:
        return 4 * WARP * sum(self.vectors)

    @property
    def chunk_bytes(self) -> int:
        return self.code_bytes + (CHUNK // self.unit * self.note_bytes if self.grouped else 0)

    @property
    def notes_start(self) -> int:
        return self.tiles * self.chunks * self.chunk_bytes

    @property
    def order_start(self) -> int:
        return self.notes_start + (0 if self.grouped else self.tiles * self.note_bytes)


@dataclass(frozen=True)
class InputTerms:
    """The form in which a kernel reads x.

    Attributes:
        dtype, terms: Each row of x becomes `terms` rows of `dtype`, which add up to it.
        prepared: True if a kernel of its own writes this form first.
        dealt: True if each step of x is permuted into the order in which wgmma meets the lanes' codes.
    """

    dtype: str
    terms: int
    prepared: bool
    dealt: bool

    @classmethod
    def of(cls, tiles: CodeTiles, tensor_cores: bool, dealt: bool) -> InputTerms:
        """Choose the form of x.

        Three bfloat16 hold a float32 exactly, and one float16 holds each of the narrow inputs.
        """
        op = tiles.op
        if tiles.integers:
            dtype, terms = "int8", 1
        elif op.dtype == "float32":
            dtype, terms = ("bfloat16", 3) if tensor_cores else ("float32", 1)
        else:
            dtype, terms = "bfloat16" if op.dtype == "bfloat16" else "float16", 1
        aligned = op.k % 8 == 0 and op.k * DTYPE_BYTES[dtype] % VECTOR_BYTES == 0
        return cls(dtype, terms, dealt or not (dtype == op.dtype and tiles.in_order and aligned), dealt)

    @property
    def itemsize(self) -> int:
        return DTYPE_BYTES[self.dtype]
