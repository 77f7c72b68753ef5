"""Failures that a user can act on. Each message names the cause and the way out."""


class Error(Exception):
    """Base of every failure that is reported as one line, without a traceback."""

    exit_code = 1


class ConversionError(Error):
    """The model could not be converted, or a check failed."""


class UsageError(Error):
    """A wrong call or an unreadable file."""

    exit_code = 2


class Declined(ConversionError):
    """A rule leaves a subgraph as it is; the message says why."""
