"""Tells the kinds of line apart, and keeps only each request's keys."""

import json
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from rich.progress import Progress

from limpet.router.http.routes import NO_MODEL_PATHS

from .errors import ReplayError
from .lines import STDIN, read_entries
from .local_files import LocalFiles
from .log_entries import read_entry
from .parameters import read_parameters
from .records import BadLine, Request, Uncomputed
from .signatures import find_signed

# Every API that the router forwards puts its input in one of these.
_INPUT_FIELDS = frozenset(
    {"messages", "input", "inputs", "prompt", "query", "queries", "text", "texts", "text_1"}
    | {"data_1", "image_data", "images", "input_ids", "token_ids", "tokens"}
)


@dataclass
class Recording:
    """The requests of all the input files, and counts of what was left out."""

    requests: list[Request] = field(default_factory=list)
    bad_lines: int = 0
    unserved: int = 0  # logged, but no engine took them


def read_files(names: Sequence[str], progress: Progress) -> Recording:
    # Read twice, a file would seem to repeat every image.
    names = list({Path(name).resolve(): name for name in names}.values())
    sizes = [0 if name == STDIN else Path(name).stat().st_size for name in names]
    task = progress.add_task("Reading", total=sum(sizes) if all(sizes) else None)
    advance: Callable[[int], None] = partial(progress.advance, task)
    recording = Recording()
    for file, name in enumerate(names):
        where = f" (in {name})" if len(names) > 1 else ""
        before = len(recording.requests) + recording.unserved
        local_files = LocalFiles(Path(name).parent)
        for position, content in read_entries(name, advance):
            try:
                _add(recording, content, file, local_files)
            except BadLine as cause:
                recording.bad_lines += 1
                print(f"{position}: {cause}{where}", file=sys.stderr)
        if len(recording.requests) + recording.unserved == before:
            raise ReplayError(
                f"no request in {'standard input' if name == STDIN else name}: give request "
                "bodies, batch lines or an access log, one to a line or in one JSON array"
            )
    return recording


def _add(recording: Recording, line: str | BadLine, file: int, local_files: LocalFiles) -> None:
    if isinstance(line, BadLine):
        raise line
    line = line.removeprefix("\ufeff")  # joined files each bring a byte order mark
    if not line or line.isspace():
        return
    document = _parse(line)
    if "limpet_log" not in document:
        recording.requests.append(_read_request(document, line, local_files))
    elif request := read_entry(document, file):
        recording.requests.append(request)
    else:
        recording.unserved += 1


def _parse(line: str) -> dict[str, Any]:
    if line.startswith("["):
        raise BadLine("not a JSON object: an array of requests must be a file of its own")
    try:
        document = json.loads(line)
    except json.JSONDecodeError as error:
        if error.pos >= len(line.rstrip()) or error.msg.startswith("Unterminated"):
            raise BadLine(
                "the JSON is cut short: put each request on one line, or all in an array"
            ) from None
        cause = error.msg.removesuffix(" at")
        raise BadLine(f"not JSON: {cause} at character {error.pos + 1}") from None
    except RecursionError:
        raise BadLine("the JSON is nested too deeply") from None
    except ValueError:
        raise BadLine("a number is too long") from None
    if not isinstance(document, dict):
        raise BadLine("not a JSON object")
    return document


def _read_request(document: dict[str, Any], line: str, local_files: LocalFiles) -> Request:
    body = document
    if "custom_id" in document and _INPUT_FIELDS.isdisjoint(document):
        if not isinstance(inner := document.get("body"), dict):
            raise BadLine("a batch line with no object as its body: give the batch's input file")
        body, line = inner, json.dumps(inner)
    if _INPUT_FIELDS.isdisjoint(body):
        raise BadLine("not a request: it has no messages, input or prompt")
    parameters = read_parameters(body)
    hints = local_files.hints_of(body, line)
    runs_no_model = str(document.get("url")).partition("?")[0] in NO_MODEL_PATHS
    return Request(
        hints,
        signed=tuple(find_signed(body, hints.media)),
        max_tokens=parameters.answer_limit,
        uncomputed=Uncomputed.NO_MODEL if runs_no_model else None,
    )
