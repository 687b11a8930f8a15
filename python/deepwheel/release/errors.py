"""The failure that users are expected to meet."""


class ReleaseError(Exception):
    """Its message gives the cause and the remedy, and is all that the command prints."""
