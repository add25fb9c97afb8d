"""A bound kernel is a kernel with its constants.

In a traced graph it is the operator `tilewright::kernel`, whose arguments hold all of it. So the graph runs when the
kernel is gone, and in another process.
"""

from __future__ import annotations

import json
import secrets
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from tilewright import torch_compat
from tilewright.errors import Error, InputError
from tilewright.ops.packing import memory
from tilewright.runtime import dlpack, portable, shapes
from tilewright.runtime.portable import BindableKernel
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.operators.sparse import SparseSpec

# The bound kernels by their handles: those that users hold, and those that were rebuilt from a graph's arguments.
_KNOWN: weakref.WeakValueDictionary[int, BoundKernel] = weakref.WeakValueDictionary()


class BoundKernel:
    """A kernel with its constants, as `Kernel.bind` returns it. It takes the inputs that are not constants, and `out=`.

    `state` is what the kernel's `layer_of` takes, and never changes.
    """

    def __init__(self, kernel: BindableKernel, state: Sequence[torch.Tensor]) -> None:
        """Bind the kernel to its state and, if it can be traced, register it under a random handle."""
        self._kernel, self._state, self._layer = kernel, list(state), kernel.layer_of(state)
        self._plain = self._layer if kernel.returned is None else kernel.layer_of(state, plain=True)
        self._description: str | None = None
        # torch traces no sparse tensor.
        sparse = any(isinstance(spec, SparseSpec) for spec in (*kernel.op.variables, kernel.op.output))
        if kernel.code.libraries is None or sparse:
            return
        self._description = json.dumps({**kernel.described(), "state": _kinds(state)})
        self._content, number = kernel.code.libraries.content, secrets.randbits(63)
        with torch.inference_mode(False):
            self._handle = torch.tensor([number], device="cpu")
        _KNOWN[number] = self
        # These are plain data, which Dynamo can follow.
        self._names = [spec.name for spec in kernel.op.variables]
        self._dtypes = [getattr(torch, spec.dtype) for spec in kernel.op.variables]
        self._aliases, self._returned = kernel.aliases, kernel.returned

    def __repr__(self) -> str:
        return f"<bound {repr(self._kernel)[1:]}"

    def __call__(self, *inputs: object, **named: object) -> Any:
        if not is_dynamo_compiling():
            try:
                return self._layer(*inputs, **named)
            except dlpack.Tracing:
                if self._description is None or torch_compat.is_jit_tracing():
                    raise
        elif self._description is None:
            return torch.compiler.disable(self._layer)(*inputs, **named)
        return self._traced(inputs, named)

    def _traced(self, inputs: Sequence[object], named: Mapping[str, Any]) -> object:
        """Make the call through the torch operator `tilewright::kernel`, which torch's tracers can record."""
        keywords = {self._aliases.get(name, name): value for name, value in named.items() if name != "out"}
        arguments = dlpack.by_name(self._names, inputs, keywords)
        tensors = [
            _operand(name, arguments[name], dtype) for name, dtype in zip(self._names, self._dtypes, strict=True)
        ]
        results = torch.ops.tilewright.kernel(tensors, self._handle, self._content, self._state, self._description)
        if (out := named.get("out")) is not None:
            results = _copy_to_out(results, list(out) if isinstance(out, (tuple, list)) else [out])
        elif self._returned is not None:
            return self._returned(results)
        return tuple(results) if len(results) > 1 else results[0]

    def __copy__(self) -> BoundKernel:
        return self

    def __deepcopy__(self, _: object) -> BoundKernel:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return _unpickled, (self._kernel, list(map(portable.pickled, self._state)))


def _operand(name: str, value: object, dtype: torch.dtype) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.detach()
    if not isinstance(value, (int, float, complex, torch.SymInt, torch.SymFloat)):
        raise InputError(f"in traced code {name} must be a torch tensor, not a {type(value).__name__}")
    if not isinstance(value, (int, torch.SymInt)) and not (dtype.is_floating_point or dtype.is_complex):
        raise InputError(f"{name} is given a fraction, where the example was {dtype_of(dtype)}")
    return torch.scalar_tensor(value, dtype=dtype, device="cpu")  # type: ignore[arg-type]


def _copy_to_out(results: Sequence[torch.Tensor], out: list[torch.Tensor]) -> list[torch.Tensor]:
    if len(out) != len(results):
        raise InputError(f"out must hold {len(results)} tensors, not {len(out)}")
    for result, target in zip(results, out, strict=True):
        if target.shape != result.shape or target.dtype != result.dtype:
            raise InputError("out must have the shape and the dtype of the result")
        target.copy_(result)
    return out


def _kinds(state: Sequence[torch.Tensor]) -> list[list[str | int]]:
    """Return the dtype and the extents of each tensor."""
    return [[dtype_of(tensor.dtype), *tensor.shape] for tensor in state]


def _rebound(kernel: BindableKernel, state: Sequence[torch.Tensor]) -> BoundKernel:
    """Bind the kernel to copies of the state, which are aligned as its code needs."""
    return BoundKernel(kernel, [memory.duplicate(tensor) for tensor in state])


def _unpickled(kernel: BindableKernel, state: Sequence[portable.Pickled]) -> BoundKernel:
    return _rebound(kernel, [portable.unpickled(*fields) for fields in state])


def _run(
    inputs: list[torch.Tensor], handle: torch.Tensor, code: torch.Tensor, state: list[torch.Tensor], description: str
) -> list[torch.Tensor]:
    """Implement the operator. The bound kernel is rebuilt from the arguments if this process does not have it."""
    number = int(handle)
    bound = _KNOWN.get(number)
    if bound is None or bound._description != description:
        op, fields = portable.parsed(description)
        if _kinds(state) != fields["state"] or code.dtype != torch.uint8:
            raise Error(f"the constants of the kernel for {op} were converted or replaced after it was traced")
        bound = _KNOWN[number] = _rebound(portable.restored(description, portable.bytes_of(code)), state)
        bound._description = description
        # The rebuilt kernel lives for as long as the graph holds its tensors.
        weakref.finalize((state[0] if state else code).untyped_storage(), _release, bound)
    results = bound._plain(*inputs)
    return list(results) if isinstance(results, tuple) else [results]


def _release(_: BoundKernel) -> None:
    """Do nothing. A finalizer that calls this keeps the bound kernel alive until then."""


def _results(
    inputs: list[torch.Tensor], handle: torch.Tensor, code: torch.Tensor, state: list[torch.Tensor], description: str
) -> list[torch.Tensor]:
    """Return the operator's results as empty tensors, for tracing."""
    op, fields = portable.parsed(description)
    on_gpus = (tensor.device for tensor in (*state, *inputs) if tensor.is_cuda)
    return shapes.empty_results(op, inputs, "cpu" if fields["target"] == "cpu" else next(on_gpus, "cuda"))


_SCHEMA = "(Tensor[] inputs, Tensor handle, Tensor code, Tensor[] state, str description) -> Tensor[]"
torch.library.define("tilewright::kernel", _SCHEMA)
torch.library.impl("tilewright::kernel", "default", _run)
torch.library.register_fake("tilewright::kernel", _results)
