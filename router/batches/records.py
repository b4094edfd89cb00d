"""What is stored about a file or a batch, and what passes between the router and a job's process.

`File` and `Batch` are written to `--batch-dir`, so a change to them is a change to its format.
Their fields are named as in OpenAI's API.
"""

import secrets
import time
from typing import Any

import msgspec
from msgspec import Struct, field

KEPT_FOR = 30 * 24 * 3600  # seconds, unless the client asks for less
FILE_PREFIX = "file-"
BATCH_PREFIX = "batch_"


def new_id(prefix: str) -> str:
    """Ids sort by age, so a list can go on after one that has been deleted since."""
    return f"{prefix}{time.time_ns():016x}{secrets.token_hex(8)}"


def now() -> int:
    return int(time.time())


class File(Struct, kw_only=True):
    """An upload, or the output or the errors of a batch."""

    id: str
    client: str
    filename: str
    purpose: str
    bytes: int
    created_at: int
    expires_at: int
    batch_id: str | None = None  # of the batch that made it

    def document(self) -> dict[str, Any]:
        shown = _without(self, "client", "batch_id")
        return shown | {"object": "file", "status": "processed", "status_details": None}


class Counts(Struct):
    """A batch's lines, and how many of them have a result of each kind."""

    total: int = 0
    completed: int = 0
    failed: int = 0


class Tokens(Struct):
    """The sum of the usage in a batch's results."""

    input: int = 0
    cached: int = 0
    output: int = 0
    reasoning: int = 0

    def document(self) -> dict[str, Any]:
        return {
            "input_tokens": self.input,
            "input_tokens_details": {"cached_tokens": self.cached},
            "output_tokens": self.output,
            "output_tokens_details": {"reasoning_tokens": self.reasoning},
            "total_tokens": self.input + self.output,
        }


class Problem(Struct):
    """Why a batch failed as a whole."""

    code: str
    message: str
    line: int | None = None
    param: str | None = None


class Batch(Struct, kw_only=True, eq=False):
    """Its status follows from which times are set, so no late update can take it back a step."""

    id: str
    client: str
    endpoint: str
    input_file_id: str
    input_bytes: int
    completion_window: str
    metadata: dict[str, str] | None
    outputs_kept_for: int
    created_at: int
    expires_at: int
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    cancelling_at: int | None = None
    completed_at: int | None = None
    failed_at: int | None = None
    expired_at: int | None = None
    cancelled_at: int | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    model: str | None = None
    request_counts: Counts = field(default_factory=Counts)
    usage: Tokens = field(default_factory=Tokens)
    errors: list[Problem] = []
    obstacle: str = ""  # why it makes no progress, if it does not

    @property
    def status(self) -> str:
        latest_first = (
            ("completed", self.completed_at),
            ("failed", self.failed_at),
            ("expired", self.expired_at),
            ("cancelled", self.cancelled_at),
            ("cancelling", self.cancelling_at),
            ("finalizing", self.finalizing_at),
            ("in_progress", self.in_progress_at),
        )
        return next((status for status, since in latest_first if since), "validating")

    @property
    def ended_at(self) -> int | None:
        return self.completed_at or self.failed_at or self.expired_at or self.cancelled_at

    def document(self) -> dict[str, Any]:
        shown = _without(self, "client", "input_bytes", "outputs_kept_for", "obstacle")
        errors = {"object": "list", "data": shown["errors"]} if self.errors else None
        usage = self.usage.document()
        return shown | {"object": "batch", "status": self.status, "errors": errors, "usage": usage}


class Paths(Struct):
    """The files that one job reads and writes."""

    input: str
    results: str  # as `limpet batch` writes them, so that the job can resume
    output: str  # The results are parted into these two at the end.
    errors: str


class Instructions(Struct):
    """What the router tells a job's process, on the first line of its standard input."""

    paths: Paths
    endpoint: str
    router: str
    credential: str
    sends: bool  # If not, the job only parts the results that it has.


class Progress(Struct, tag=True):
    """A job's process says this about twice a second, once it has checked its input."""

    counts: Counts
    model: str | None
    obstacle: str = ""
    is_finalizing: bool = False


class Finished(Struct, tag=True):
    """The output and the errors are on the disk. With `problems`, the batch has failed."""

    completed: int = 0
    failed: int = 0
    usage: Tokens = field(default_factory=Tokens)
    problems: list[Problem] = []


class Stalled(Struct, tag=True):
    """The job has stopped for a cause that may pass, such as a full disk."""

    cause: str


Report = Progress | Finished | Stalled


def _without(record: Struct, *names: str) -> dict[str, Any]:
    fields = msgspec.to_builtins(record)
    return {name: value for name, value in fields.items() if name not in names}
