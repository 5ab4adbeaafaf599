"""The user-facing exception."""


class PseudosigError(Exception):
    """An error that the user can correct. The message names the file or option, the cause and the remedy."""
