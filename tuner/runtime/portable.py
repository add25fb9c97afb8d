"""Turns a kernel into data, a description and the bytes of its libraries, from which another process can run it."""

from __future__ import annotations

import dataclasses
import functools
import json
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, Protocol, TypedDict

import torch

from tilewright import digests, temporary
from tilewright.errors import Error, InputError
from tilewright.migrations.layouts import stored_layouts
from tilewright.ops import registry
from tilewright.runtime import bundle, loader, targets
from tilewright.runtime.code import Code, Layer, Libraries, Variant
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.operators.base import Operator

VERSION = 1
Pickled = tuple[str, tuple[int, ...], str, bytearray]  # a tensor's dtype, shape, device and bytes
# A model's equal layers each load their kernel, and share its bytes here. The key is the files' names, which hold their
# hashes.
_CONTENTS: weakref.WeakValueDictionary[tuple[str, ...], torch.Tensor] = weakref.WeakValueDictionary()


class KernelDescription(TypedDict):
    """A kernel as JSON data.

    Attributes:
        lengths: The length in bytes of each of the entry's files.
        entry: The fields of its `BundleEntry`.
        state: For a bound kernel, the dtype and the extents of each of its packed tensors.
    """

    version: int
    operator: Mapping[str, object]
    target: str
    lengths: Sequence[int]
    entry: dict[str, Any]
    state: NotRequired[list[list[str | int]]]


class BindableKernel(Protocol):
    """The part of `Kernel` that a bound kernel uses. `Kernel` itself is defined later, since it makes bound kernels."""

    code: Code
    aliases: Mapping[str, str]
    returned: Callable[[Sequence[torch.Tensor]], object] | None

    @property
    def op(self) -> Operator:
        """The kernel's operator."""

    def described(self) -> KernelDescription:
        """Return the kernel as JSON data."""

    def layer_of(self, state: Sequence[torch.Tensor], plain: bool = False) -> Layer:
        """Return the function that a bound kernel with this state calls."""


def opened_code(op: Operator, folder: Path, entry: bundle.BundleEntry) -> Code:
    """Load the libraries of a bundle's entry from a folder."""
    launcher = loader.open_launcher(folder / entry.launcher)
    variants = []
    for binary in entry.binaries:
        address = launcher.open_kernel(folder / binary.library)
        layouts = stored_layouts(binary.layout or entry.layout, op)
        variants.append(Variant(binary.size, binary.knobs, address, layouts, binary.timing))
    names = tuple(entry.files)
    if (content := _CONTENTS.get(names)) is None:
        with torch.inference_mode(False):
            content = _CONTENTS[names] = _as_tensor(bytearray().join((folder / name).read_bytes() for name in names))
    return Code(op, launcher, variants, Libraries(entry, [(folder / name).stat().st_size for name in names], content))


def described(op: Operator, target: str, libraries: Libraries) -> KernelDescription:
    """Return a kernel as JSON data. The libraries' names hold their hashes, so equal descriptions mean equal code."""
    entry = dataclasses.asdict(dataclasses.replace(libraries.entry, operator={}))
    return KernelDescription(
        version=VERSION, operator=op.to_dict(), target=target, lengths=libraries.lengths, entry=entry
    )


@functools.lru_cache(maxsize=1024)
def parsed(description: str) -> tuple[Operator, KernelDescription]:
    """Read a description's JSON text, and return its operator and its fields."""
    try:
        fields = json.loads(description)
        if fields["version"] <= VERSION:
            return registry.operator_from(fields["operator"]), fields
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"not a kernel's description: {error!r}") from None
    raise InputError(f"this kernel was saved in format {fields['version']}, which needs a newer Tilewright")


def restored(description: str, content: bytearray) -> BindableKernel:
    """Return the `Kernel` that has this description and these libraries. Pickles name this function."""
    op, fields = parsed(description)
    entry, target = bundle.BundleEntry.from_dict(fields["entry"]), fields["target"]
    if lacking := sorted(set(entry.flags) - targets.here(target).flags):
        raise Error(f"the kernel for {op} was built for {entry.hardware}, and this machine lacks {', '.join(lacking)}")
    with temporary.folder() as folder:
        for name, length in zip(entry.files, fields["lengths"], strict=True):
            path = folder / Path(name).name
            path.write_bytes(content[:length])
            content = content[length:]
            if path.name != name or not digests.matches_name(path):
                raise InputError(f"the saved code of the kernel for {op} is damaged")
        code = opened_code(op, folder, entry)
    kernel_class: Callable[..., BindableKernel] = registry.part(registry.FAMILIES[op.family].kernel)
    return kernel_class(code, entry.threads, entry.fallback, target)


def bytes_of(tensor: torch.Tensor) -> bytearray:
    """Return a copy of the tensor's elements, in order."""
    content = bytearray(tensor.nbytes)
    _as_tensor(content).view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return content


def pickled(tensor: torch.Tensor) -> Pickled:
    """Return a tensor as plain data for a pickle.

    torch would save all of a view's storage, and between processes would lend it only while the sender lives.
    """
    return dtype_of(tensor.dtype), tuple(tensor.shape), str(tensor.device), bytes_of(tensor)


def unpickled(dtype: str, shape: tuple[int, ...], device: str, content: bytearray) -> torch.Tensor:
    """Return the tensor that `pickled` described. It may share the memory of `content`, with any alignment."""
    return _as_tensor(content).view(getattr(torch, dtype)).view(shape).to(device)


def _as_tensor(content: bytearray) -> torch.Tensor:
    return torch.frombuffer(content, dtype=torch.uint8) if content else torch.empty(0, dtype=torch.uint8, device="cpu")
