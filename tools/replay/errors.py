"""Why a replay cannot go on."""


class ReplayError(Exception):
    """Its input cannot be read, or its output cannot be written."""
