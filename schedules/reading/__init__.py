"""This package reads a user's TE or TIR as a program.

Everything that they can say is used, known not to matter, or refused by name.
"""

from tilewright.schedules.reading.exact_floats import kept_exact
from tilewright.schedules.reading.function import ReadFunction, read
from tilewright.schedules.reading.te_blocks import blocks_of
from tilewright.schedules.reading.te_loops import loops_of

__all__ = ["ReadFunction", "blocks_of", "kept_exact", "loops_of", "read"]
