"""Chooses the layers that stay in a wider format, so that a model is as fast as it can be within an error."""

from __future__ import annotations

import bisect
import contextlib
import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import torch

from tilewright.errors import InputError
from tilewright.ops.reference.error_bounds import gap
from tilewright.quantization.batches import InputBatch, Sample
from tilewright.quantization.method import Alternative
from tilewright.quantization.swapping import Unit, swap

# Given the indices of the units that are narrow, it returns the relative change of the model's output.
ErrorOf = Callable[[Collection[int]], float]

_HELD_OUT = 4  # one batch in this many
# A unit's own error is measured on as many batches as give this many rows of output, but on no more than four.
_SENSITIVITY_ROWS, _SENSITIVITY_BATCHES = 64, 4
# Batches are checked until their outputs have this many elements. A language model's logits would fill the memory.
_CHECKED_ELEMENTS = 1 << 27
_MOST_RETRIES = 4  # how many widened units get a second chance to be narrow


class Widening(NamedTuple):
    """The units that must be widened.

    Attributes:
        errors: The error that each of these units causes alone, by its index.
        total_error: The error with no unit widened.
    """

    errors: dict[int, float]
    total_error: float


class ErrorBudget:
    """An error budget divides the calibration batches, and keeps a model's error on those held out within a limit.

    Attributes:
        max_error: The limit, or None if there is none.
        fitting_batches: The batches to fit the layers to.
        checks: The batches to measure the error on, with the float model's outputs. With a limit, they are held out.
    """

    def __init__(self, model: torch.nn.Module, batches: Sequence[InputBatch], max_error: float | None) -> None:
        if max_error is not None and len(batches) < 2:
            raise InputError("max_error needs at least 2 calibration batches, since some are held out to check it")
        self._model, self.max_error = model, max_error
        self.fitting_batches = [batch for index, batch in enumerate(batches) if max_error is None or index % _HELD_OUT]
        self.checks = self._samples(batches[::_HELD_OUT], torch.numel, _CHECKED_ELEMENTS)

    def units_to_widen(self, alternatives: Mapping[Unit, Alternative]) -> dict[Unit, str]:
        """Return the units that must give way to their alternatives, each with the reason.

        The model must hold none of the units, and is left so.
        """
        assert self.max_error is not None
        units = list(alternatives)

        def error(samples: Sequence[Sample], narrow: Collection[int]) -> float:
            chosen = [unit if index in narrow else alternatives[unit].unit for index, unit in enumerate(units)]
            with contextlib.ExitStack() as undo:
                swap(self._model, [unit for unit in chosen if unit is not None], undo)
                outputs = [sample.batch.run(self._model) for sample in samples]
            return relative_change([sample.output for sample in samples], outputs)

        widening = choose_widening(
            [alternatives[unit].saving for unit in units],
            lambda narrow: error(self.checks, narrow),
            lambda narrow: error(self._sensitivity_samples, narrow),
            self.max_error,
        )
        return {
            units[index]: _reason(alternatives[units[index]], own_error, widening.total_error)
            for index, own_error in widening.errors.items()
        }

    @functools.cached_property
    def _sensitivity_samples(self) -> list[Sample]:
        batches = self.fitting_batches[:_SENSITIVITY_BATCHES]
        return self._samples(batches, lambda output: math.prod(output.shape[:-1]), _SENSITIVITY_ROWS)

    def _samples(self, batches: Sequence[InputBatch], size: Callable[[torch.Tensor], int], enough: int) -> list[Sample]:
        """Run the model on the first batches, until the sizes of its outputs add up to `enough`."""
        samples: list[Sample] = []
        for batch in batches:
            if sum(size(sample.output) for sample in samples) < enough:
                samples.append(Sample(batch, batch.run(self._model)))
        return samples


def choose_widening(savings: Sequence[float], checked_error: ErrorOf, quick_error: ErrorOf, limit: float) -> Widening:
    """Choose as few units to widen as keep `checked_error` within the limit.

    Errors add in squares. So the first to go are the units whose squared error, measured alone by `quick_error`, is
    largest for the time that they save.
    """
    units = range(len(savings))
    total_error = checked_error(units)
    if total_error <= limit:
        return Widening({}, total_error)
    errors = [quick_error([unit]) for unit in units]

    def harm(unit: int) -> float:
        return errors[unit] ** 2 / savings[unit]

    order = sorted(units, key=harm, reverse=True)
    count = bisect.bisect_left(units, True, lo=1, key=lambda count: checked_error(order[count:]) <= limit)
    widened = order[:count]
    # The last one may have made room for some that went before it.
    for unit in sorted(widened[:-1], key=harm)[:_MOST_RETRIES]:
        if checked_error([other for other in units if other == unit or other not in widened]) <= limit:
            widened.remove(unit)
    return Widening({unit: errors[unit] for unit in widened}, total_error)


def relative_change(before: Sequence[torch.Tensor], after: Sequence[torch.Tensor]) -> float:
    """Return the norm of the change over the norm of the outputs. An infinity, as of a masked score, must stay one."""
    change = sum(float(gap(old, new).square_().sum()) for old, new in zip(before, after, strict=True))
    size = sum(float(old.double().nan_to_num(0, 0, 0).square_().sum()) for old in before)
    if not change:
        return 0.0
    return float((change / size) ** 0.5) if size else math.inf


def _reason(alternative: Alternative, own_error: float, total_error: float) -> str:
    reason = (
        f"narrow, it alone changes the output by {own_error:.2%}, to save {alternative.saving_text}; "
        f"all layers together change it by {total_error:.2%}"
    )
    return f"it is {alternative.label}; {reason}" if alternative.label else reason
