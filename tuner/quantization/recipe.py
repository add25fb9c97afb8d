"""The description of how a model is quantised. It loads no torch, so the command line can check one at once."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from tilewright.errors import InputError
from tilewright.search_space.weight_formats import WeightFormat


@dataclass(frozen=True)
class Recipe:
    """A recipe says how a float model is quantised.

    Attributes:
        weights: The format of the layers' weights.
        activations: The type that the layers round their inputs to, as for `tilewright.ops.quantized_linear`.
        embeddings: The format of the token embeddings and of a head that is tied to them, or None to keep floats.
        skip: Patterns of the names of layers that stay as they are.
        calibrated: The layers are fitted to real inputs.
        max_error: The largest relative change of the model's output. Layers stay in wider formats to keep within it.
    """

    weights: WeightFormat
    activations: str | None = None
    embeddings: WeightFormat | None = None
    skip: tuple[str, ...] = ()
    calibrated: bool = False
    max_error: float | None = None

    def __post_init__(self) -> None:
        if self.max_error is None:
            return
        if not self.calibrated:
            raise InputError("max_error needs calibration inputs to measure the error on")
        is_number = isinstance(self.max_error, numbers.Real) and not isinstance(self.max_error, bool)
        if not (is_number and 0 < self.max_error < math.inf):
            raise InputError(f"max_error must be a positive number, such as 0.02 for 2%, not {self.max_error!r}")

    @classmethod
    def of(
        cls,
        dtype: str | WeightFormat,
        group_size: int | None = None,
        *,
        activations: str | None = None,
        embeddings: str | WeightFormat | None = None,
        skip: Iterable[str] = (),
        calibrated: bool = False,
        max_error: float | None = None,
    ) -> Recipe:
        """Make a recipe from the arguments of `tilewright.quantize`."""
        weights = WeightFormat.of(dtype, group_size)
        if not isinstance(embeddings, WeightFormat | None):
            embeddings = in_same_groups(embeddings, weights)
        patterns = (skip,) if isinstance(skip, str) else tuple(skip)
        return cls(weights, activations, embeddings, patterns, calibrated, max_error)

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Recipe:
        """Read what `to_dict` wrote. A missing key has its default."""
        formats = {name: WeightFormat(**data[name]) for name in ("weights", "embeddings") if data.get(name)}
        return cls(**{**data, **formats, "skip": tuple(data.get("skip", ()))})

    def to_dict(self) -> dict[str, object]:
        embeddings = self.embeddings.to_dict() if self.embeddings else None
        return vars(self) | {"weights": self.weights.to_dict(), "embeddings": embeddings, "skip": list(self.skip)}

    @property
    def is_all_int8(self) -> bool:
        """The weights and the activations are both int8, with fixed steps or not."""
        return self.weights.dtype == self.activations == "int8"

    @property
    def has_fixed_steps(self) -> bool:
        """Calibration fixes the activations' steps, and convolutions are quantised too.

        Under any other recipe, only linear layers are quantised, and int8 activations are scaled anew in each call.
        """
        return self.calibrated and self.is_all_int8 and self.weights == WeightFormat("int8")


# This is the recipe of any model that has int8 layers with fixed steps.
FIXED_STEPS = Recipe(WeightFormat("int8"), "int8", calibrated=True)


def in_same_groups(dtype: str, like: WeightFormat) -> WeightFormat:
    """Return the format with codes of `dtype`, and the groups and the type of scales of another format."""
    return WeightFormat(dtype, like.group_size, scale_dtype=like.scale_dtype)
