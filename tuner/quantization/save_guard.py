"""Keeps transformers from saving a low-bit model, since `from_pretrained` would give its layers random weights.

It has no hook for that, and the model that is saved may be any that holds such a layer. So its method is wrapped.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from tilewright.errors import InputError


def refuse_saving(layer: type) -> None:
    """For all models that hold a layer of this type. Others are saved as ever."""
    if modeling := sys.modules.get("transformers.modeling_utils"):
        _wrap(modeling.PreTrainedModel, layer)


@functools.cache
def _wrap(base: Any, layer: type) -> None:
    save = base.save_pretrained

    @functools.wraps(save)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        for name, module in self.named_modules():
            if isinstance(module, layer):
                raise InputError(
                    f"{name} is a low-bit layer, which from_pretrained cannot load; "
                    "use tilewright.save_quantized and tilewright.load_quantized"
                )
        return save(self, *args, **kwargs)

    base.save_pretrained = save_pretrained
