"""Which operators belong in a compiled model's bundle."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from tilewright.dynamo.backend import Backend
from tilewright.eager.calls import target_of
from tilewright.errors import InputError, NotTuned
from tilewright.measure.pool import thread_count
from tilewright.quantization.quantized_linear import QuantizedLinear
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.sparse import SparseOperator
from tilewright.serving import selection


def operators_of(
    model: torch.nn.Module | None, backend: Backend, target: str | None
) -> tuple[list[Operator], Path, int, str]:
    """Those that it has run and those that it may yet, such as a decoding step's. Then its database, threads and
    target."""
    kernels = [step.call.kernel for graph in backend.graphs for step in graph.steps() if step.call]
    target = target or ("cuda" if any(kernel.target == "cuda" for kernel in kernels) else target_of(model))
    db, threads = backend.settings.db, thread_count(backend.settings.threads, target)
    if db is None:
        raise InputError(f"the model runs from the bundle {backend.settings.bundle}; copy that folder")
    found = [kernel.op for kernel in kernels if target.startswith(kernel.target)]
    for _, op in selection.tuned_here(db, target) if db.exists() else ():
        if _may_use(model, op):
            try:
                selection.select(op, db, threads, False, target)
            except NotTuned:  # some of its sizes are missing
                continue
            found.append(op)
    if not found:
        raise NotTuned(f"{db} has no kernel for this model; run tilewright.tune_model first")
    return found, db, threads, target


def _may_use(model: torch.nn.Module | None, op: Any) -> bool:
    if op.family == "group" or model is None:
        return bool(op.family == "group")
    shapes = {tuple(tensor.shape) for tensor in (*model.parameters(), *model.buffers())}
    if isinstance(op, SparseOperator):
        return op.shape in shapes
    if op.family in ("conv2d", "int8_conv2d"):
        filters = op.filters, op.channels // op.groups
        return (*filters, *op.kernel) in shapes or (op.kernel[0] == 1 and (*filters, op.kernel[1]) in shapes)
    if op.family == "quantized_linear":
        low_bit = (module.op for module in model.modules() if isinstance(module, QuantizedLinear))
        return any((own.k, own.weight, own.activations) == (op.k, op.weight, op.activations) for own in low_bit)
    return op.family in ("linear", "int8_linear") and any(len(shape) == 2 and op.k in shape for shape in shapes)
