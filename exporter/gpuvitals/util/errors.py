"""The errors that a user can act on."""


class UsageError(Exception):
    """Bad input. The message is one line that names the cause; commands exit 2 with it."""
