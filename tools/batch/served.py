"""The process in which a router runs one batch of its Batch API.

It reads its instructions from standard input, does what `limpet batch` does, and then parts the
results into an output and an error file. It reports to standard output as it goes.
"""

import os
import re
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

import msgspec
import uvloop

from limpet.router.batches.folder import sync
from limpet.router.batches.records import (
    Counts,
    Finished,
    Instructions,
    Paths,
    Problem,
    Progress,
    Report,
    Stalled,
)
from limpet.router.dialects.usage import read_usage
from limpet.router.http.errors import own_fault
from limpet.router.http.headers import JOB
from limpet.router.http.routes import route_for
from limpet.router.workers.process import tune_process

from .errors import BadInput, BatchError
from .job import Job
from .json_text import read_json, well_formed
from .media_files import MediaFiles
from .results import SUCCESSES, Results, State
from .run import Tally, run_job
from .source import GZIP, open_source

MOST_LINES = 2_000_000  # which bounds the memory that one upload can take
_LONGEST_NAME = 512
_NICENESS = 10  # Planning takes a whole core, and must not take the router's.
_REASONING = re.compile(rb'"reasoning_tokens":\s*(\d{1,9})\b')


def main() -> None:
    # systemd signals every process of a service, but it is the router that stops its jobs.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)
    os.nice(_NICENESS)
    os.umask(0o077)
    tune_process()
    told = msgspec.json.decode(sys.stdin.buffer.readline(), type=Instructions)
    threading.Thread(target=_end_with_the_router, daemon=True).start()
    try:
        problems = _send(told) if told.sends else []
        finished = _part_results(told.paths)
        finished.problems = problems
        _report(finished)
    except BatchError as error:
        # The client sees this text, and must not learn where the server keeps its files.
        _report(Stalled(str(error).replace(told.paths.results, "its file of results")))
    except OSError as error:
        _report(Stalled(f"cannot write its results: {error.strerror}"))
    except Exception as error:
        own_fault(error)  # A plain traceback could quote a prompt.


def _end_with_the_router() -> None:
    """Standard input ends when the router does, even by SIGKILL."""
    try:
        os.read(sys.stdin.fileno(), 1)
    finally:
        os._exit(0)


def _send(told: Instructions) -> list[Problem]:
    """Returns why the batch has failed, if it has. Raises BatchError if it may yet go on."""
    with ExitStack() as stack:
        try:
            job = _read(told, stack)
        except BadInput as error:
            return [
                Problem("invalid_line", well_formed(cause), line) for line, cause in error.faults
            ]
        except BatchError as error:
            if isinstance(error.__context__, OSError):  # The disk is at fault, and not the file.
                raise
            return [Problem("invalid_file", str(error))]
        if problems := _other_routes(job, told.endpoint):
            return problems
        results = stack.enter_context(Results(Path(told.paths.results), job.source.identity))
        try:
            results.resume(job)
        except BatchError:
            message = (
                "Its results were damaged on the router's disk. Those that are whole are kept."
            )
            return [Problem("results_damaged", message)]
        before = results.counts()
        succeeded = sum(before[state] for state in SUCCESSES)
        model = _only_model(job)

        def show(tally: Tally, *, is_finalizing: bool = False) -> None:
            failed = before[State.FAILED] + tally.errors.total()
            counts = Counts(len(job), succeeded + tally.succeeded, failed)
            _report(Progress(counts, model, tally.obstacle, is_finalizing))

        numbers = results.lines_to_send(retry_failed=False)
        show(Tally(len(numbers)))
        # The address is the router's own socket, which its certificate need not name.
        sending = run_job(
            job, numbers, results, told.router, {JOB: told.credential}, show, checks_tls=False
        )
        try:
            tally = uvloop.run(sending)
        except BatchError as error:
            if any(results.states):  # It ran before, so its engines may only be away for now.
                raise
            return [Problem("all_requests_failed", str(error))]
        results.finish()
        show(tally, is_finalizing=True)
        return []


def _read(told: Instructions, stack: ExitStack) -> Job:
    path = Path(told.paths.input)
    with path.open("rb") as file:
        if file.read(len(GZIP)) == GZIP:  # Once inflated, it could be far past every limit.
            raise BatchError("the input file is gzipped. Upload it as plain text")
    source = stack.enter_context(open_source(str(path), path.parent, shown="the input file"))
    lines = count(1)

    def on_read(_: int) -> None:
        if next(lines) > MOST_LINES:
            raise BatchError(f"the input file has over {MOST_LINES:,} requests. Split it")

    files = MediaFiles(path.parent, reads_local_files=False)
    return Job(source, files, on_read)


def _only_model(job: Job) -> str | None:
    [model, *others] = job.models
    return well_formed(model[:_LONGEST_NAME]) if model and not others else None


def _other_routes(job: Job, endpoint: str) -> list[Problem]:
    """Names the first line for each of the first few routes that are not the batch's own."""
    message = f"its url must be the batch's endpoint, {endpoint}"
    others = [line for url, line in job.routes.items() if route_for(url) != route_for(endpoint)]
    return [Problem("mismatched_endpoint", message, line, "url") for line in others[:10]]


def _part_results(paths: Paths) -> Finished:
    """This needs no plan, so a batch that is cancelled ends quickly however large its input is."""
    finished = Finished()
    if not os.path.exists(paths.results):
        return finished
    _remove_parts(paths)
    sizes = {paths.output: 0, paths.errors: 0}
    for line, has_failed in _whole_results(paths):
        sizes[paths.errors if has_failed else paths.output] += len(line)
        finished.failed += has_failed
        finished.completed += not has_failed
        if usage := read_usage(line):
            finished.usage.input += usage.prompt
            finished.usage.cached += usage.cached
            finished.usage.output += usage.output
            finished.usage.reasoning += max(map(int, _REASONING.findall(line)), default=0)
    try:
        for path, size in sizes.items():
            if size:
                _make_part(paths, path, size)
    except OSError:
        _remove_parts(paths)  # Half a copy would keep the disk full for everyone else.
        raise
    return finished


def _make_part(paths: Paths, path: str, size: int) -> None:
    """A part that has every result is only a second name for them, and so takes no room."""
    if size == os.path.getsize(paths.results):
        with suppress(OSError):  # Some disks have no hard links.
            os.link(paths.results, path)
    is_linked = os.path.exists(path)
    with open(path, "ab") as part:
        if not is_linked:
            of_errors = path == paths.errors
            part.writelines(line for line, failed in _whole_results(paths) if failed == of_errors)
        sync(part)


def _remove_parts(paths: Paths) -> None:
    for path in (paths.output, paths.errors):
        Path(path).unlink(missing_ok=True)


def _whole_results(paths: Paths) -> Iterator[tuple[bytes, bool]]:
    """Yields each line and whether it is a failure, but none that a crash has cut or damaged."""
    with open(paths.results, "rb") as results:
        for line in results:
            try:
                has_failed = bool(read_json(line)["error"])
            except (ValueError, LookupError, TypeError):
                continue
            if line.endswith(b"\n"):
                yield line, has_failed


def _report(report: Report) -> None:
    sys.stdout.buffer.write(msgspec.json.encode(report) + b"\n")
    sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
