"""How a job is refused, or stopped."""


class BatchError(Exception):
    """The job cannot go on. Its text tells the user why, and what to do."""


class BadLine(Exception):
    """One line cannot be sent. Its text names the cause, and never quotes a prompt."""


class BadFile(BadLine):
    """A line cannot be sent because of a file that it names."""
