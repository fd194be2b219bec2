"""The errors a user can meet. They live in the lowest package so that every other can raise them.

A message is one line that names the cause and, where there is one, the fix.
"""


class OffloadError(Exception):
    """Base of every error that offload raises on purpose."""


class UsageError(OffloadError, ValueError):
    """An option or argument has a value that cannot be used."""


class ModelError(OffloadError):
    """A model is missing, damaged, or of a kind that offload does not run."""


class ContextError(OffloadError):
    """A request has more tokens than the context holds."""


class DoesNotFitError(OffloadError):
    """The model needs more memory than the machine, or the stated limit, gives."""
