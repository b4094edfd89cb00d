"""`limpet batch`"""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import click
import uvloop

from limpet.router.workers.process import tune_process
from limpet.tools.batch.errors import BatchError
from limpet.tools.batch.job import Job
from limpet.tools.batch.media_files import MediaFiles
from limpet.tools.batch.results import Results, State
from limpet.tools.batch.run import run_job
from limpet.tools.batch.source import Source, open_source
from limpet.tools.sources import Given

from .batch_report import (
    Meter,
    describe_doubts,
    describe_false_successes,
    describe_plan,
    describe_run,
)
from .options import options_of
from .router_status import Target, fetch_status
from .terminal import printable

_SOME_FAILED = 1
_STOPPED = 3
_INTERRUPTED = 130
_AGAIN = "Run the same command to go on."


class _Stopped(click.ClickException):
    """Ends the command with a status that a script can tell from that of failed lines."""

    exit_code = _STOPPED

    def __init__(self, message: str) -> None:
        super().__init__("\n".join(map(printable, message.split("\n"))))


class _BatchCommand(click.Command):
    """Tells those who come from `vllm run-batch` where the flags of its engine go."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, args)
        except click.NoSuchOption as error:
            remedy = "The model and its flags go to `limpet up`, which starts the fleet for a job."
            raise click.UsageError(f"{error.format_message()} {remedy}", ctx) from None


@click.command(cls=_BatchCommand)
@click.option(
    "-i",
    "--input-file",
    required=True,
    help="The requests, one a line. It may be gzipped, and - is standard input.",
)
@click.option(
    "-o",
    "--output-file",
    type=click.Path(path_type=Path),
    help="Where the results go. If it holds some already, the job resumes.",
)
@options_of(Target)
@click.option(
    "--allowed-local-media-path",
    "folders",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder that media may be read from, besides the input's own. Repeatable.",
)
@click.option("--retry-failed", is_flag=True, help="Also send the lines that have failed before.")
@click.option(
    "--dry-run",
    is_flag=True,
    help="Check the lines and their files, and say what the order should save.",
)
def batch(
    input_file: str,
    output_file: Path | None,
    folders: Sequence[Path],
    retry_failed: bool,
    dry_run: bool,
    **flags: Any,
) -> None:
    """Run a file of requests in the order that computes each image once.

    Reads and writes OpenAI's batch format. Exits with 1 if any line failed, and with 3 if the job
    was refused or had to stop.
    """
    target = Given(flags).parse(Target)
    if not (output_file or dry_run):
        raise click.UsageError("give --output-file, or --dry-run")
    if str(output_file) == "-":
        raise click.UsageError("--output-file must be a file, so that the job can resume")
    if str(output_file).startswith(("http:/", "https:/")):
        raise click.UsageError("--output-file must be a file. Upload it afterwards, with `curl -T`")
    tune_process()
    try:
        if output_file and not dry_run:
            sys.exit(_run(input_file, output_file, folders, target, retry_failed=retry_failed))
        with open_source(input_file, scratch=None) as source:
            click.echo(describe_plan(_read(source, folders)))
    except (BatchError, click.ClickException) as error:
        raise _Stopped(str(error)) from None
    except OSError as error:
        raise _Stopped(f"cannot write {output_file}: {error.strerror}. {_AGAIN}") from None
    except KeyboardInterrupt:
        click.echo(f"limpet: interrupted. {_AGAIN}", err=True)
        sys.exit(_INTERRUPTED)


def _run(
    input_file: str, output: Path, folders: Sequence[Path], target: Target, *, retry_failed: bool
) -> int:
    if not output.parent.is_dir():
        raise BatchError(f"cannot write {output}: its folder does not exist")
    with ExitStack() as stack:
        source = stack.enter_context(open_source(input_file, scratch=output.parent))
        job = _read(source, folders)
        results = stack.enter_context(Results(output, source.identity))
        results.resume(job)
        if false_successes := results.counts()[State.FALSE_SUCCESS]:
            click.echo(describe_false_successes(false_successes), err=True)
        numbers = results.lines_to_send(retry_failed=retry_failed)
        tally = None
        if numbers:
            # The job waits for a router that is away, so check the address and the key first.
            fetch_status(target)
            keys = [key.get_secret_value() for key in target.api_key]
            bearer = {"Authorization": f"Bearer {keys[0]}"} if keys else {}
            with Meter("Running", len(numbers)) as meter:
                tally = uvloop.run(
                    run_job(job, numbers, results, target.router, bearer, meter.show)
                )
            results.finish()
        click.echo(describe_run(results.counts(), tally))
        return _SOME_FAILED if State.FAILED in results.states else 0


def _read(source: Source, folders: Sequence[Path]) -> Job:
    with Meter("Reading", source.size) as meter:
        job = Job(source, MediaFiles(source.folder, folders), meter.advance_to)
    if job.files.doubts:
        click.echo(describe_doubts(job.files.doubts), err=True)
    return job
