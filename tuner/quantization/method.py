"""The interface between the flow of quantisation and the code for one kind of quantised layer."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from tilewright.quantization.batches import InputBatch
from tilewright.quantization.swapping import Unit

Observation = TypeVar("Observation")


@dataclass(frozen=True)
class Alternative:
    """A wider format that a unit can fall back to, if its error is too large.

    Attributes:
        unit: The layers in that format, or None for the model's float layers.
        saving: The time that the narrow unit saves over this one, in a measure that all of a method's units share.
        saving_text: The saving in words, for the report.
        label: The format's name for the report, or None if the method has no other alternative.
    """

    unit: Unit | None
    saving: float
    saving_text: str
    label: str | None = None


class QuantizationMethod(Protocol[Observation]):
    """A method makes the quantised layers of one kind for a model. It never changes the model."""

    @property
    def left_out(self) -> Mapping[str, str]:
        """The reason for each layer that `observe` left in floats, by the layer's name."""

    @property
    def fallbacks(self) -> Sequence[Callable[[Unit], Alternative]]:
        """The functions that give a unit's alternative in each wider format, the narrowest format first."""

    def observe(self, batches: Sequence[InputBatch]) -> Iterable[Observation]:
        """Run the model on the batches, which may be none, and return what `fit` needs to know of each unit."""

    def fit(self, observation: Observation) -> Unit:
        """Make the quantised layers of one unit."""
