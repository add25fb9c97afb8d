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
