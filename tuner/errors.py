"""This module defines every error that Tilewright raises on purpose."""


class Error(Exception):
    """This is the base class of all Tilewright's errors."""


class InputError(Error, ValueError):
    """An argument, a tensor or a file cannot be used."""


class DatabaseError(Error):
    """A record database cannot be read or written."""


class NotTuned(Error, LookupError):
    """No record or bundle entry serves the operator on this machine."""


class TuningError(Error):
    """No working kernel could be made."""


class OutOfMemory(Error, MemoryError):
    """A call needs more memory than the system gives."""

    @classmethod
    def for_size(cls, size: int) -> "OutOfMemory":
        """Return the error for a failed allocation of `size` bytes."""
        return cls(f"the call needs {size / 2**30:,.1f} GiB at once, which is more than there is: give smaller inputs")
