"""The weight of a low-bit layer, which loads its kernel and packs itself when it is first used."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import threading
import warnings
import weakref
from collections.abc import Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

import torch
from torch.compiler import is_dynamo_compiling

from tilewright import torch_compat
from tilewright.errors import Error, NotTuned
from tilewright.ops.packing import code_panels, memory
from tilewright.ops.quantized_weight import QuantizedWeight
from tilewright.ops.tensors.quantized_linear import QuantizedLinearTensors
from tilewright.ops.weights.validation import expect
from tilewright.records.store.connection import path_of
from tilewright.runtime import dlpack, gpu, targets
from tilewright.runtime.bound import BoundKernel
from tilewright.runtime.kernel import Kernel
from tilewright.search_space.hardware import CACHE_LINE
from tilewright.search_space.layouts.code_panels import CodePanels
from tilewright.search_space.operators.quantized_linear import QuantizedLinear
from tilewright.serving.loading import load

_REHEARSING = contextvars.ContextVar("rehearsing", default=False)
_BINDING = threading.Lock()
_DEFAULT_KERNELS: weakref.WeakValueDictionary[Hashable, Kernel] = weakref.WeakValueDictionary()


class LoadOptions(TypedDict):
    """The arguments of `tilewright.load` with which a layer looks for its kernel."""

    db: str | os.PathLike[str] | None
    bundle: str | os.PathLike[str] | None
    threads: int | None
    fallback: bool


@dataclass(frozen=True)
class _Binding:
    """A kernel with the weight as it packs it.

    Attributes:
        bias_address: The address of the layer's bias, if the kernel reads it there and so sees every write to it.
        bias_copy: Otherwise, the values that the bias had when the kernel was given a copy of it.
        is_provisional: The kernel has a default schedule and was loaded in a `rehearsal`.
    """

    kernel: Kernel
    packed: torch.Tensor
    bias_address: int | None
    bias_copy: torch.Tensor | None
    call: BoundKernel
    is_provisional: bool

    def adds(self, bias: torch.Tensor) -> bool:
        """Tell whether `call` adds the present values of the layer's bias, which users may write to."""
        if self.bias_copy is None:
            return bool(torch_compat.read_only_address(bias) == self.bias_address)
        return memory.same_bytes(self.bias_copy, bias.contiguous())

    def unpacked(self, rows: torch.Tensor | None = None) -> QuantizedWeight:
        """Return the weight of a CPU kernel, or some of its rows, in the portable layout."""
        layout = self.kernel.code.layouts["weight"]
        assert isinstance(layout, CodePanels)
        return code_panels.unpack(self.packed, layout, rows)


class LowBitWeight:
    """A weight whose values never change. The CPU holds it once: in the portable layout, or packed for its kernel.

    Each GPU that it is used on gets a packed copy.

    Attributes:
        op: The operator that multiplies by the weight.
        offered_bundle: The bundle of a compiled model, in which the kernel is looked for first.
    """

    def __init__(self, op: QuantizedLinear, portable: QuantizedWeight, options: LoadOptions) -> None:
        self.op, self.options = op, options
        self.offered_bundle: Path | None = None
        self._on_cpu: QuantizedWeight | _Binding = portable
        self._on_gpus: dict[torch.device, _Binding] = {}
        self._lacks_kernel = False

    @property
    def kernel(self) -> Kernel | None:
        """Return the CPU kernel that the weight is packed for, if it is packed."""
        on_cpu = self._on_cpu
        return on_cpu.kernel if isinstance(on_cpu, _Binding) else None

    def portable_copy(self) -> QuantizedWeight:
        """Return a copy of the weight in the portable layout."""
        on_cpu = self._on_cpu
        return on_cpu.unpacked() if isinstance(on_cpu, _Binding) else copy_of(on_cpu)

    def unpack(self) -> QuantizedWeight:
        """Go back to holding the weight in the portable layout, and return it. The caller must not change it."""
        on_cpu = self._on_cpu
        if isinstance(on_cpu, _Binding):
            self._on_cpu = on_cpu = on_cpu.unpacked()
        return on_cpu

    def pack_for(self, kernel: Kernel, bias: torch.Tensor | None) -> None:
        """Pack the weight for a CPU kernel that is already loaded."""
        with _BINDING:
            self._on_cpu = _packed(kernel, self.unpack(), bias, None)

    def offer(self, bundle: Path) -> None:
        """Look in a compiled model's bundle first, should the layer run outside the compiled graph."""
        if self.offered_bundle != bundle:
            self.offered_bundle, self._lacks_kernel = bundle, False

    def rows(self, ids: torch.Tensor) -> torch.Tensor:
        """Return the rows with these numbers as floats, as an embedding does."""
        distinct, inverse = ids.cpu().unique(return_inverse=True)
        if not len(distinct):
            return ids.new_empty((*ids.shape, self.op.k), dtype=getattr(torch, self.op.dtype))
        for extreme in (int(distinct[0]), int(distinct[-1])):
            if not 0 <= extreme < self.op.n:
                raise IndexError(f"the embedding has rows 0 to {self.op.n - 1}, and no {extreme}")
        on_cpu = self._on_cpu
        rows = on_cpu.unpacked(distinct) if isinstance(on_cpu, _Binding) else on_cpu._rows(distinct)
        return rows.dequantize(self.op.dtype)[inverse].to(ids.device)

    def linear(self, x: torch.Tensor, bias: torch.Tensor | None, residual: torch.Tensor | None = None) -> torch.Tensor:
        """Return epilogue(x·Wᵀ + bias), computed on the device of x."""
        device = x.device if gpu.holds(x) else None
        binding = self._binding_on(device)
        if binding is not None and bias is not None:
            # For torch.export, Dynamo traces this function just after the layer has called `bind`.
            binding = binding if is_dynamo_compiling() or binding.adds(bias) else None
        if binding is None or binding.is_provisional:
            binding = self.bind(device, bias)
        call = functools.partial(self._in_torch, bias) if binding is None else binding.call
        result: torch.Tensor = call(x) if residual is None else call(x, residual)
        return result

    def _binding_on(self, device: torch.device | None) -> _Binding | None:
        held = self._on_cpu if device is None else self._on_gpus.get(device)
        return held if isinstance(held, _Binding) else None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def bind(self, device: torch.device | None, bias: torch.Tensor | None) -> _Binding | None:
        """Load the kernel for a GPU, or with None for the CPU, and pack the weight. Return None if there is none."""
        if torch_compat.is_recording():  # a tracer sees only its own thread
            with ThreadPoolExecutor(1) as thread:
                bound: _Binding | None = thread.submit(self.bind, device, bias).result()
            return bound
        if bias is not None:  # An assignment to its `data` can give the bias any dtype and shape.
            expect("bias", bias, [self.op.out_dtype], (self.op.n,))
        with _BINDING, torch.device("cpu"):
            binding = self._binding_on(device)
            if binding is None or (binding.is_provisional and not _REHEARSING.get()):
                if (kernel := self._load("cpu" if device is None else "cuda")) is None:
                    return None
                binding = _packed(kernel, self.unpack() if device is None else self.portable_copy(), bias, device)
            elif bias is not None and not binding.adds(bias):
                binding = _bound(binding.kernel, binding.packed, bias, device, binding.is_provisional)
            if device is None:
                self._on_cpu = binding
            else:
                self._on_gpus[device] = binding
            return binding

    def _load(self, target: str) -> Kernel | None:
        """Load the kernel. Return None if a bundle was offered, and neither it nor the layer's options give one."""
        if self.offered_bundle is None or self.options["bundle"] is not None:
            return _shared_kernel(self.op, self.options, target)
        if not self._lacks_kernel:
            with contextlib.suppress(NotTuned):
                return load(self.op, bundle=self.offered_bundle, threads=self.options["threads"], target=target)
            with contextlib.suppress(Error, ImportError):  # a host that serves bundles may have no compiler
                return load(self.op, **self.options, target=target)
            self._lacks_kernel = True
            warnings.warn(
                f"the bundle {self.offered_bundle} has no kernel for {self.op}, which runs outside the compiled model "
                "and so slowly in torch; tune the layer's op, and export it into the bundle",
                stacklevel=1,
            )
        return None

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _in_torch(self, bias: torch.Tensor | None, *inputs: torch.Tensor) -> torch.Tensor:
        """Run the reference that kernels are checked against. It holds only a block of the weight as floats."""
        op, on_cpu = self.op, self._on_cpu
        by_name = dlpack.by_name([spec.name for spec in op.variables], inputs, {})
        views = {spec.name: dlpack.view(by_name[spec.name], spec, ["cpu", "cuda"]) for spec in op.variables}
        shape = op.output.shape_at(*dlpack.batch_of(views["x"], op.variables[0], op))
        rows = {name: view.reshape(-1, view.shape[-1]).cpu() for name, view in views.items()}
        weight = on_cpu.unpacked() if isinstance(on_cpu, _Binding) else on_cpu
        result, _ = QuantizedLinearTensors(op).reference(rows["x"], weight, bias, rows.get("residual"))
        return result.to(inputs[0].device, getattr(torch, op.out_dtype)).view(shape)


@contextlib.contextmanager
def rehearsal() -> Iterator[None]:
    """Let layers use default schedules without a warning. Each looks for its kernel again in its next real call."""
    token = _REHEARSING.set(True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "(?s).*using the default schedule")
            yield
    finally:
        _REHEARSING.reset(token)


def copy_of(weight: QuantizedWeight) -> QuantizedWeight:
    """Return a copy of a portable weight that shares no memory with it."""
    tensors = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in weight.tensors.items()}
    return QuantizedWeight(weight.format, weight.shape, **tensors)


def _packed(
    kernel: Kernel, weight: QuantizedWeight, bias: torch.Tensor | None, device: torch.device | None
) -> _Binding:
    """Pack the weight as the kernel reads it, and bind the kernel to it."""
    constants = kernel.code.pack({"weight": weight} if bias is None else {"weight": weight, "bias": bias}, device)
    is_provisional = device is None and bool(kernel.fallback) and _REHEARSING.get()
    return _bound(kernel, constants[0], bias, device, is_provisional)


def _bound(
    kernel: Kernel, packed: torch.Tensor, bias: torch.Tensor | None, device: torch.device | None, is_provisional: bool
) -> _Binding:
    """Give the kernel its packed weight, and the layer's bias itself if it can read that. Else give it a copy."""
    constants, address, copy = [packed], None, None
    if bias is not None and device is None and bias.is_contiguous() and _is_aligned(bias):
        constants.append(bias.detach())
        address = torch_compat.read_only_address(bias)
    elif bias is not None:
        copy = memory.duplicate(bias)
        constants.append(memory.moved(copy, device))
    return _Binding(kernel, packed, address, copy, BoundKernel(kernel, constants), is_provisional)


def _is_aligned(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor starts on a cache line, as kernels take for granted of their constants."""
    return not torch_compat.read_only_address(tensor) % CACHE_LINE


def _shared_kernel(op: QuantizedLinear, options: LoadOptions, target: str) -> Kernel:
    """Load a kernel once for all equal layers. A model has hundreds, and picking a default schedule takes a second."""
    if not options["fallback"] or options["bundle"] is not None:
        return load(op, **options, target=target)
    db = path_of("db", "tuning.db" if options["db"] is None else options["db"]).absolute()
    changed_at = db.stat().st_mtime_ns if db.exists() else None
    key = op, db, changed_at, targets.here(target), options["threads"], torch.get_num_threads()
    kernel = _DEFAULT_KERNELS.get(key)
    if kernel is None:
        kernel = _DEFAULT_KERNELS[key] = load(op, **options, target=target)
    elif kernel.fallback:
        warnings.warn(kernel.fallback, stacklevel=1)
    return kernel
