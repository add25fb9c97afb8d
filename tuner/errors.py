"""Every error that Tilewright raises on purpose."""


class Error(Exception):
    """The base of all Tilewright errors."""


class InputError(Error, ValueError):
    """An argument, a tensor or a file that cannot be used."""


class DatabaseError(Error):
    """A record database that cannot be read or written."""


class NotTuned(Error, LookupError):
    """No record or bundle entry serves the operator on this machine."""


class TuningError(Error):
    """No working kernel could be made."""


class OutOfMemory(Error, MemoryError):
    """A call that needs more memory than the system gives."""

    @classmethod
    def wanting(cls, size: int) -> "OutOfMemory":
        return cls(f"the call needs {size / 2**30:,.1f} GiB at once, which is more than there is: give smaller inputs")
