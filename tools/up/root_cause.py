"""Finds, in what an engine printed, the reason why it could not start."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field

# This matches `(EngineCore pid=7) ERROR 05-04 12:00:00 [core.py:90] text`. Prefixes are optional.
_LINE = re.compile(
    r"(?:\((?P<process>[^()]+ pid=\d+)\) ?)?"
    r"(?:(?P<level>[A-Z]+) [\d-]+ [\d:.]+ (?P<place>\[\S+\]) ?)?"
    r"(?P<text>.*)"
)
_ESCAPE_CODE = re.compile(r"\x1b\[[;?0-9]*[a-zA-Z]")
_TRACEBACK = "Traceback (most recent call last):"
_REFUSAL = re.compile(r"limpet: |vllm( serve)?: error: ")
# An exception's message may have several lines. These lines of Python and torch mark its end.
_AFTER_MESSAGE = re.compile(
    r"During handling|The above exception|Exception ignored|Process \S+:"
    r"|\[(rank|W)\d|\S+ \w+Warning: "
)
# A process whose child has failed raises an error that only says to look further up.
_POINTER = re.compile(r"(See|check).* root cause")
_MOST_LINES = 8


@dataclass
class _Error:
    """An error as far as it has been read. Its message is empty while the frames go by."""

    place: str | None = None  # the line of code that logged it, if it went through a logger
    message: list[str] = field(default_factory=list)


def root_cause(output: Sequence[str]) -> str:
    """Returns the last error that gives a cause, or else the last line of the output."""
    errors = ["\n".join(error.message[:_MOST_LINES]) for error in _errors(output) if error.message]
    causes = [error for error in errors if not _POINTER.search(error)]
    return (causes or output or ["it printed nothing"])[-1].removeprefix("limpet: ")


def without_colours(line: str) -> str:
    return _ESCAPE_CODE.sub("", line)


def _errors(output: Sequence[str]) -> list[_Error]:
    """Returns the errors in the output, except those logged as warnings or raised in destructors.

    The lines of several processes may be interleaved, so each process is followed separately.
    """
    errors: list[_Error] = []
    reading: dict[str | None, _Error] = {}
    previous: dict[str | None, str] = {}
    for line in filter(None, map(_LINE.match, map(without_colours, output))):
        process, level, place, text = line.groups()
        if text == _TRACEBACK:
            reading[process] = _Error(place)
            if level != "WARNING" and not previous.get(process, "").startswith("Exception ignored"):
                errors.append(reading[process])
        elif _REFUSAL.match(text):
            errors.append(_Error(message=[text]))
        elif (error := reading.get(process)) and text:
            if place != error.place or _AFTER_MESSAGE.match(text):
                del reading[process]
            elif error.message or not text[0].isspace():  # frames are indented
                error.message.append(text)
        previous[process] = text
    return errors
