"""How a job is refused, or stopped."""


class BatchError(Exception):
    """The job cannot go on. Its text tells the user why, and what to do."""


class BadInput(BatchError):
    """Some lines cannot be sent, so none is. `faults` has the first of them, by line number."""

    def __init__(self, name: str, faults: list[tuple[int, str]], unnamed: int) -> None:
        named = [f"{name}, line {number}: {fault}" for number, fault in faults]
        named += [f"and {unnamed:,} more"] if unnamed else []
        super().__init__("\n".join(["nothing was sent, because of these lines:", *named]))
        self.faults = faults


class BadLine(Exception):
    """One line cannot be sent. Its text names the cause, and never quotes a prompt."""


class BadFile(BadLine):
    """A line cannot be sent because of a file that it names."""
