"""Exceptions for errors that a user can correct."""


class SfumatoError(Exception):
    """Bad input or a missing resource. The message is one line that names the cause."""


class MissingFileError(SfumatoError):
    """A repository or a directory exists, but has no file of the requested name."""
