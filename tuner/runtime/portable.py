"""A kernel as data: a description, and the bytes of its libraries. Another process needs nothing else to run it."""

from __future__ import annotations

import dataclasses
import functools
import json
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from tilewright import digests, temporary
from tilewright.errors import Error, InputError
from tilewright.migrations.layouts import stored_layouts
from tilewright.ops import registry
from tilewright.runtime import bundle, loader, targets
from tilewright.runtime.code import Code, Variant
from tilewright.search_space.arguments import dtype_of
from tilewright.search_space.operators.base import Operator

if TYPE_CHECKING:
    from tilewright.runtime.kernel import Kernel

VERSION = 1
Pickled = tuple[str, tuple[int, ...], str, bytearray]  # a tensor's dtype, shape, device and bytes
# By the files' names, which hold their hashes. A model's equal layers each load their kernel.
_CONTENTS: weakref.WeakValueDictionary[tuple[str, ...], torch.Tensor] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class Libraries:
    """The files of an entry, one after another. They are held, since its folder may change or go."""

    entry: bundle.BundleEntry
    lengths: Sequence[int]
    content: torch.Tensor


def opened(op: Operator, folder: Path, entry: bundle.BundleEntry, target: str) -> Kernel:
    from tilewright.runtime.kernel import kernel_for  # a kernel pickles itself through this module

    launcher = loader.open_launcher(folder / entry.launcher)
    variants = [
        Variant(
            b.size,
            b.knobs,
            launcher.open_kernel(folder / b.library),
            stored_layouts(b.layout or entry.layout, op),
            b.timing,
        )
        for b in entry.binaries
    ]
    if (content := _CONTENTS.get(names := tuple(entry.files))) is None:
        with torch.inference_mode(False):
            content = _CONTENTS[names] = _over(bytearray().join((folder / name).read_bytes() for name in names))
    libraries = Libraries(entry, [(folder / name).stat().st_size for name in names], content)
    return kernel_for(Code(op, launcher, variants, libraries), entry.threads, entry.fallback, target.partition(":")[0])


def described(op: Operator, target: str, libraries: Libraries) -> dict[str, Any]:
    """As JSON data. The libraries' names hold their hashes, so equal descriptions mean equal code."""
    entry = dataclasses.asdict(dataclasses.replace(libraries.entry, operator={}))
    own = {"operator": op.to_dict(), "target": target, "lengths": libraries.lengths}
    return {"version": VERSION, **own, "entry": entry}


@functools.lru_cache(maxsize=1024)
def parsed(description: str) -> tuple[Operator, dict[str, Any]]:
    try:
        fields = json.loads(description)
        if fields["version"] <= VERSION:
            return registry.operator_from(fields["operator"]), fields
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"not a kernel's description: {error!r}") from None
    raise InputError(f"this kernel was saved in format {fields['version']}, which needs a newer Tilewright")


def restored(description: str, content: bytearray) -> Kernel:
    op, fields = parsed(description)
    entry, target = bundle.BundleEntry.from_dict(fields["entry"]), fields["target"]
    if lacking := sorted(set(entry.flags) - targets.here(target).flags):
        raise Error(f"the kernel for {op} was built for {entry.hardware}, and this machine lacks {', '.join(lacking)}")
    with temporary.folder() as folder:
        for name, length in zip(entry.files, fields["lengths"], strict=True):
            (path := folder / Path(name).name).write_bytes(content[:length])
            content = content[length:]
            if path.name != name or not digests.matches_name(path):
                raise InputError(f"the saved code of the kernel for {op} is damaged")
        return opened(op, folder, entry, target)


def bytes_of(tensor: torch.Tensor) -> bytearray:
    content = bytearray(tensor.nbytes)
    _over(content).view(tensor.dtype).view(tensor.shape).copy_(tensor)
    return content


def pickled(tensor: torch.Tensor) -> Pickled:
    """torch would save all of a view's storage, and between processes would lend it only while the sender lives."""
    return dtype_of(tensor.dtype), tuple(tensor.shape), str(tensor.device), bytes_of(tensor)


def unpickled(dtype: str, shape: tuple[int, ...], device: str, content: bytearray) -> torch.Tensor:
    """It may lie on `content`, with any alignment."""
    return _over(content).view(getattr(torch, dtype)).view(shape).to(device)


def _over(content: bytearray) -> torch.Tensor:
    return torch.frombuffer(content, dtype=torch.uint8) if content else torch.empty(0, dtype=torch.uint8, device="cpu")
