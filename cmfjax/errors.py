"""Errors for bad input. Each message says what was wrong, where, and what to do."""

from collections.abc import Iterator
from contextlib import contextmanager

__all__ = ["CmfjaxError", "FormatError", "InputError", "LockedError", "UnsupportedError"]


class CmfjaxError(Exception):
    """Base of every error that cmfjax raises on purpose."""


class InputError(CmfjaxError, ValueError):
    """An argument, a setting or a data file cannot be used."""


class FormatError(CmfjaxError, ValueError):
    """A stored file breaks the rules of its format."""


class UnsupportedError(CmfjaxError):
    """A valid model or file needs something that cmfjax does not implement."""


class LockedError(CmfjaxError):
    """Another process is writing to the same file."""


@contextmanager
def naming(place: object) -> Iterator[None]:
    """Put `place` before the message of an error about a file's contents."""
    try:
        yield
    except (FormatError, UnsupportedError) as error:
        raise type(error)(f"{place}: {error}") from None
