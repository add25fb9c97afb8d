"""Finds the operators that belong in a compiled model's bundle."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

import torch

from tilewright.dynamo.backend import Backend
from tilewright.eager.calls import target_of
from tilewright.errors import InputError, NotTuned
from tilewright.measure.pool import thread_count
from tilewright.quantization.quantized_linear import QuantizedLinear
from tilewright.search_space.operators import quantized_linear
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.operators.int8 import Int8Linear
from tilewright.search_space.operators.linear import Linear
from tilewright.search_space.operators.named import Conv2d
from tilewright.search_space.operators.programs import Grouped
from tilewright.search_space.operators.sparse import SparseOperator
from tilewright.serving import selection


class BundleContents(NamedTuple):
    """The operators to export, and the options by which their kernels are chosen."""

    operators: list[Operator]
    db: Path
    threads: int
    target: str


def contents_for(model: torch.nn.Module | None, backend: Backend, target: str | None) -> BundleContents:
    """Return the operators that the model has run, and the tuned ones that it may yet, such as a decoding step's."""
    kernels = [step.call.kernel for graph in backend.graphs for step in graph.steps() if step.call]
    target = target or ("cuda" if any(kernel.target == "cuda" for kernel in kernels) else target_of(model))
    db, threads = backend.settings.db, thread_count(backend.settings.threads, target)
    if db is None:
        raise InputError(f"the model runs from the bundle {backend.settings.bundle}; copy that folder")
    operators = [kernel.op for kernel in kernels if target.startswith(kernel.target)]
    for _, op in selection.tuned_here(db, target) if db.exists() else ():
        if isinstance(op, Grouped) or (model is not None and _fits_a_weight(model, op)):
            try:
                selection.select(op, db, threads, False, target)
            except NotTuned:  # some of its sizes are missing
                continue
            operators.append(op)
    if not operators:
        raise NotTuned(f"{db} has no kernel for this model; run tilewright.tune_model first")
    return BundleContents(operators, db, threads, target)


def _fits_a_weight(model: torch.nn.Module, op: Operator) -> bool:
    """Tell whether the operator is a layer that one of the model's weights could belong to."""
    shapes = {tuple(tensor.shape) for tensor in (*model.parameters(), *model.buffers())}
    if isinstance(op, SparseOperator):
        return op.shape in shapes
    if isinstance(op, Conv2d):
        filters = op.filters, op.channels // op.groups
        return (*filters, *op.kernel) in shapes or (op.kernel[0] == 1 and (*filters, op.kernel[1]) in shapes)
    if isinstance(op, quantized_linear.QuantizedLinear):
        layers = (module.op for module in model.modules() if isinstance(module, QuantizedLinear))
        return any((layer.k, layer.weight, layer.activations) == (op.k, op.weight, op.activations) for layer in layers)
    return isinstance(op, Linear | Int8Linear) and any(len(shape) == 2 and op.k in shape for shape in shapes)
