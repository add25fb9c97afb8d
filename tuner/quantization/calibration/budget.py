"""Chooses the layers that stay wide, so that a model is as fast as it can be within an error."""

from __future__ import annotations

import bisect
import contextlib
import functools
import math
from collections.abc import Callable, Collection, Sequence

import torch

from tilewright.errors import InputError
from tilewright.ops.reference.error_bounds import gap
from tilewright.quantization.calibration.batches import Batch

# Swaps the units at these places into the model, until the stack is closed.
Install = Callable[[Collection[int], contextlib.ExitStack], None]

_HELD_OUT = 4  # one batch in this many
# A layer's own error is measured on as many batches as give this many rows of output, but on no more than four.
_SENSITIVITY_ROWS, _SENSITIVITY_BATCHES = 64, 4
# Batches are checked until their outputs have this many elements. A language model's logits would fill the memory.
_CHECKED_ELEMENTS = 1 << 27


class Budget:
    """The model must be as it was whenever a method is called.

    Attributes:
        fitted: The batches to fit to.
        checks: Those to measure the error on. If there is a limit, they are none of the others.
    """

    def __init__(self, model: torch.nn.Module, batches: Sequence[Batch], most: float | None) -> None:
        if most is not None and len(batches) < 2:
            raise InputError("max_error needs at least 2 calibration batches, since some are held out to check it")
        self._model, self.most = model, most
        self.fitted = [batch for place, batch in enumerate(batches) if most is None or place % _HELD_OUT]
        self.checks = self._outputs(batches[::_HELD_OUT], torch.numel, _CHECKED_ELEMENTS)

    def error(self, install: Install, units: Collection[int], held_out: bool = True) -> float:
        """With just these units swapped in: on the checks, or else on a few of the others."""
        pairs = self.checks if held_out else self._few
        with contextlib.ExitStack() as undo:
            install(units, undo)
            found = [batch.run(self._model) for batch, _ in pairs]
        return relative_change([expected for _, expected in pairs], found)

    def widened(self, install: Install, savings: Sequence[float], text: Callable[[float], str]) -> dict[int, str]:
        """The units to leave out, by their places, each with the reason. `text` spells what one saves."""
        if self.most is None:
            return {}
        return widened(savings, functools.partial(self.error, install), self.most, text)

    @functools.cached_property
    def _few(self) -> list[tuple[Batch, torch.Tensor]]:
        return self._outputs(self.fitted[:_SENSITIVITY_BATCHES], lambda x: math.prod(x.shape[:-1]), _SENSITIVITY_ROWS)

    def _outputs(
        self, batches: Sequence[Batch], size: Callable[[torch.Tensor], int], enough: int
    ) -> list[tuple[Batch, torch.Tensor]]:
        found: list[tuple[Batch, torch.Tensor]] = []
        for batch in batches:
            if sum(size(output) for _, output in found) < enough:
                found.append((batch, batch.run(self._model)))
        return found


def widened(
    savings: Sequence[float],
    error_of: Callable[[Collection[int], bool], float],
    most: float,
    text: Callable[[float], str],
) -> dict[int, str]:
    """Errors add in squares. So those go first whose squared error, measured alone, is largest for what they save, and
    as few as keep the model within `most`."""
    every = range(len(savings))
    if (whole := error_of(every, True)) <= most:
        return {}
    alone = [error_of([unit], False) for unit in every]
    order = sorted(every, key=lambda unit: -(alone[unit] ** 2) / savings[unit])
    count = bisect.bisect_left(every, True, lo=1, key=lambda count: error_of(order[count:], True) <= most)
    wide = order[:count]
    # The last one may have made room for some that went before it.
    for unit in sorted(wide[:-1], key=lambda unit: alone[unit] ** 2 / savings[unit])[:4]:
        if error_of([other for other in every if other == unit or other not in wide], True) <= most:
            wide.remove(unit)
    return {
        unit: f"narrow, it alone changes the output by {alone[unit]:.2%}, to save {text(savings[unit])}; "
        f"all layers together change it by {whole:.2%}"
        for unit in wide
    }


def relative_change(before: Sequence[torch.Tensor], after: Sequence[torch.Tensor]) -> float:
    """The norm of the change over that of the outputs. An infinity, as of a masked score, must stay one."""
    change = sum(float(gap(a, b).square_().sum()) for a, b in zip(before, after, strict=True))
    size = sum(float(a.double().nan_to_num(0, 0, 0).square_().sum()) for a in before)
    return change and ((change / size) ** 0.5 if size else math.inf)
