"""The exception that the release commands raise for expected failures."""


class ReleaseError(Exception):
    """An expected failure. The command prints only its message: the cause and the remedy."""
