"""A loaded kernel checks its operands, packs its constants, and picks the code for the size."""

from __future__ import annotations

import json
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, cast

import torch

from tilewright.errors import Error, InputError
from tilewright.ops import registry
from tilewright.ops.packing import memory
from tilewright.runtime import dlpack, gpu, portable
from tilewright.runtime.bound import BoundKernel
from tilewright.runtime.bundle import BundleEntry
from tilewright.runtime.code import Code, Layer, Maker, maker
from tilewright.search_space.operators.base import Operator
from tilewright.search_space.specs import TensorSpec

_MAX_SHORTCUTS = 4096


class Kernel:
    """A tuned operator, as `tilewright.load` returns it. Calls may come from several threads at once.

    Attributes:
        op: The operator.
        target: "cpu" or "cuda".
        threads: The thread count that it was tuned for. It is correct at any, and never uses more.
        knobs: The knobs of each tuned size.
        fallback: Why it is not this machine's tuned kernel, or None if it is.
    """

    def __init__(self, code: Code, threads: int, fallback: str | None = None, target: str = "cpu") -> None:
        self.op = op = code.op
        self.target = target
        self.threads = threads
        self.knobs = {variant.size: variant.knobs for variant in code.variants}
        self.fallback = fallback
        self.code = code
        # Only the process that described a program knows the user's names for its inputs, and the function that
        # turns its outputs into the user's result.
        self.aliases: Mapping[str, str] = {}
        self.returned: Callable[[Sequence[torch.Tensor]], object] | None = None
        self._variables, self._output = op.variables, op.output
        # Inputs like some that have passed the checks go straight to the code: see invoke.c.
        self._shortcuts: dict[bytes, tuple[int | Maker | None, ...]] = {}

    def __repr__(self) -> str:
        where = f"threads={self.threads}" if self.target == "cpu" else self.target
        return f"<Kernel {self.op}, {where}{', fallback' if self.fallback else ''}>"

    def __deepcopy__(self, _: object) -> Kernel:
        return self  # it is code, and has no state to copy

    def __reduce__(self) -> tuple[object, ...]:
        if self.code.libraries is None:
            raise Error("only a kernel from tilewright.load can be pickled")
        saved = json.dumps(self.described()), portable.bytes_of(self.code.libraries.content)
        return portable.restored, saved, {"aliases": self.aliases, "returned": self.returned}

    def described(self) -> portable.KernelDescription:
        """Return the kernel as JSON data."""
        assert self.code.libraries is not None
        return portable.described(self.op, self.target, self.code.libraries)

    def __call__(self, *inputs: object, **named: object) -> Any:
        """Run once on all inputs. This packs the weight on every call; `bind` does that once."""
        if torch.compiler.is_dynamo_compiling():  # packing is not for it to trace
            return torch.compiler.disable(self._once)(inputs, named)
        return self._once(inputs, named)

    def _once(self, inputs: Sequence[object], named: dict[str, object]) -> object:
        out = named.pop("out", None)
        arguments = self._by_name(self.op.inputs, inputs, named)
        layer = self.layer_of(self._state_of({spec.name: arguments.pop(spec.name) for spec in self.op.constants}))
        return layer(*(arguments[spec.name] for spec in self._variables), **({} if out is None else {"out": out}))

    def bind(self, *constants: object, **named: object) -> BoundKernel:
        """Pack copies of the constants. Later changes to the originals do not reach the layer. For a GPU they may be
        on the CPU too, and then go to torch's current device."""
        if torch.compiler.is_dynamo_compiling():
            return cast(BoundKernel, torch.compiler.disable(self.bind)(*constants, **named))
        return BoundKernel(self, self._state_of(self._by_name(self.op.constants, constants, named)))

    def _state_of(self, arguments: Mapping[str, object]) -> Sequence[torch.Tensor]:
        """Check the constants, and return the tensors that a bound kernel keeps of them."""
        dlpack.refuse_tracing()
        tensors = {
            spec.name: dlpack.constant(arguments[spec.name], spec, [self.target, "cpu"]) for spec in self.op.constants
        }
        return self.code.pack(tensors, self._gpu_of(list(tensors.values())))

    def layer_of(self, state: Sequence[torch.Tensor], plain: bool = False) -> Layer:
        """Return the function that a bound kernel with this state calls. If `plain`, its outputs are not repackaged."""
        return self.bind_packed(state)

    def _by_name(
        self, specs: Sequence[TensorSpec], ordered: Sequence[object], named: Mapping[str, object]
    ) -> dict[str, object]:
        aliases = {alias: name for alias, name in self.aliases.items() if name not in named}
        keywords = {aliases.get(name, name): value for name, value in named.items()}
        return dlpack.by_name([spec.name for spec in specs], ordered, keywords)

    def _gpu_of(self, tensors: Sequence[object]) -> torch.device | None:
        """Return the GPU that any of these tensors are on, or else the current one, or None for a CPU's kernel."""
        if self.target == "cpu":
            return None
        devices = {tensor.device: None for tensor in tensors if isinstance(tensor, torch.Tensor) and gpu.holds(tensor)}
        if len(devices) > 1:
            raise InputError(f"the operands must be on one GPU, not on {' and '.join(map(str, devices))}")
        return next(iter(devices), None) or gpu.device()

    def bind_packed(self, constants: Sequence[torch.Tensor]) -> Layer:
        """Return the native call for constants that `code` has packed. It cannot be traced or pickled."""

        def general(*inputs: object, out: object = None, **named: object) -> Any:
            return self._run(constants, self._by_name(self._variables, inputs, named), out)

        layer: Layer = self.code.launcher.make_layer((general, self._shortcuts, tuple(constants)))
        return layer

    def _run(self, constants: Sequence[torch.Tensor], arguments: Mapping[str, object], out: object) -> object:
        """Check a call's arguments, lay them out as the code takes them, and run it."""
        dlpack.refuse_tracing()
        tensors = [dlpack.view(arguments[spec.name], spec, [self.target]) for spec in self._variables]
        batch = dlpack.batch_of(tensors[0], self._variables[0], self.op)
        size, shape = math.prod(batch), self._output.shape_at(*batch)
        for tensor, spec in zip(tensors, self._variables, strict=True):
            _check_shape(tensor, spec, batch)
        operands, device = list(map(dlpack.compact, tensors)), self._gpu_of([*constants, *tensors, out]) or "cpu"

        target = None if out is None else dlpack.target(out, self._output, shape, self.target)
        plain = target is not None and dlpack.aligned(target) and not (target.is_neg() or target.is_conj())
        direct = target is not None and plain and target.is_contiguous()
        if target is not None and direct and not any(dlpack.overlap(target, operand) for operand in operands):
            result = target
        else:
            result = memory.for_result(torch.empty(shape, dtype=getattr(torch, self._output.dtype), device=device))
        if result.numel():
            flags = [result.new_zeros(1, dtype=torch.int32)] if self.op.can_fail else []
            scratch = self.code.call(size, (*constants, *operands, result, *flags))
            if any(flags):
                raise InputError(f"an index is out of range in {self.op}")
            if not flags and all(map(operator.is_, operands, tensors)):
                self._remember(tensors, size, [maker(result, shape)], scratch)

        if target is None:
            return dlpack.like(arguments[self._variables[0].name], result)
        dlpack.deliver(result, target)
        return out

    def _remember(
        self, inputs: Sequence[torch.Tensor], size: int, makers: Sequence[Maker], scratch: Maker | None
    ) -> None:
        """Let inputs like these go straight to the code. Each maker allocates one output."""
        if len(self._shortcuts) < _MAX_SHORTCUTS and (signature := self.code.launcher.signature(tuple(inputs))):
            scratch_makers = (None, scratch) if scratch else ()
            self._shortcuts.setdefault(signature, (self.code.variant(size).address, size, *makers, *scratch_makers))


def kernel_for(code: Code, threads: int, fallback: str | None = None, target: str = "cpu") -> Kernel:
    """Return a kernel of the class that the operator's family names."""
    kernel: Kernel = registry.part(registry.FAMILIES[code.op.family].kernel)(code, threads, fallback, target)
    return kernel


def kernel_of_entry(op: Operator, folder: Path, entry: BundleEntry, target: str) -> Kernel:
    """Load the kernel of a bundle's entry from a folder."""
    return kernel_for(portable.opened_code(op, folder, entry), entry.threads, entry.fallback, target.partition(":")[0])


def _check_shape(tensor: torch.Tensor, spec: TensorSpec, batch: tuple[int, ...]) -> None:
    if tensor.shape != spec.shape_at(*batch):
        raise InputError(f"{spec.name} must have shape {spec.shape_at(*batch)}, not {tuple(tensor.shape)}")
