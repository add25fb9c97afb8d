"""Opens a GGUF file, and gives its metadata and its tensors as the gguf package finds them."""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tilewright.errors import InputError
from tilewright.quantization.checkpoints.gguf.metadata import Metadata
from tilewright.transformers_compat import optional

if TYPE_CHECKING:
    from gguf import ReaderTensor

_ByteOrder = Literal["I", "S", "<"]


def open_file(path: Path) -> tuple[Metadata, dict[str, ReaderTensor]]:
    """Return the file's metadata, and its tensors by name. The tensors are mapped, not read."""

    class Reader(optional("gguf").GGUFReader):  # type: ignore[misc]
        """A reader that stops at the file's end.

        The package reads past the end as if there were nothing, and may then loop over a length of any size. It also
        slices a memory map for each token, which takes several times as long as a view of the same bytes.
        """

        @functools.cached_property
        def _bytes(self) -> memoryview:
            return memoryview(self.data)

        def _get(
            self, offset: int, dtype: DTypeLike, count: int = 1, override_order: _ByteOrder | None = None
        ) -> NDArray[Any]:
            ordered = np.dtype(dtype).newbyteorder(override_order or self.byte_order)
            offset, count = int(offset), int(count)
            if offset + count * ordered.itemsize > len(self._bytes):
                raise EOFError
            return np.ndarray((count,), ordered, self._bytes, offset)

    try:
        reader = Reader(path, "c")
    except OSError as error:
        raise InputError(f"it cannot be read: {error.strerror}") from None
    except EOFError:
        raise InputError(f"it is truncated: it ends after {path.stat().st_size:,} bytes") from None
    except (IndexError, KeyError, OverflowError, RecursionError, TypeError, ValueError) as error:
        raise InputError(f"it is not a GGUF file that can be read: {str(error)[:200]}") from None
    if reader.endianess.name.lower() != sys.byteorder:
        raise InputError("it is for CPUs of the other byte order")
    # The package lists the header's own counts among the keys.
    readers = {key: field.contents for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return Metadata(readers), {tensor.name: tensor for tensor in reader.tensors}
