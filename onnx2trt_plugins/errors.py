"""Failures that a user can act on. Each message names the cause and the way out."""

from collections.abc import Iterable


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


def suggestion(name: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest choice, or else all of them."""
    import difflib

    choices = list(choices)
    if nearest := difflib.get_close_matches(name, choices, 1):
        return f"; did you mean {nearest[0]!r}?"
    return f"; choose from {', '.join(map(repr, choices))}" if choices else ""
