"""Prints the progress, the plan and the outcome of `limpet batch`."""

import time
from collections import Counter
from datetime import timedelta
from itertools import islice
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from limpet.router.placement.pieces import IMAGES_HELD
from limpet.tools.batch.job import Job
from limpet.tools.batch.pdf import DPI
from limpet.tools.batch.results import SUCCESSES, State
from limpet.tools.batch.run import Tally

from .terminal import printable

_REDRAW_INTERVAL = 0.1  # seconds between updates of the bar
_LINE_INTERVAL = 10  # seconds between lines, where there is no terminal
_ERRORS_SHOWN = 3
_DOUBTS_SHOWN = 100


class Meter:
    """A progress bar on standard error, or a plain line now and then if that is no terminal."""

    def __init__(self, title: str, total: int) -> None:
        self._title = title
        self._total = max(1, total)
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        columns = TextColumn(title), BarColumn(), TextColumn("{task.description}", markup=False)
        self._bar = Progress(
            *columns, console=self._console, transient=True, disable=not self._console.is_terminal
        )
        self._task = self._bar.add_task("", total=self._total)
        self._began = time.monotonic()
        self._shown = self._began
        self._interval = _REDRAW_INTERVAL if self._console.is_terminal else _LINE_INTERVAL

    def __enter__(self) -> Self:
        if self._console.is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._console.is_terminal:
            self._bar.stop()

    def advance_to(self, done: int) -> None:
        if time.monotonic() - self._shown >= self._interval:
            self._draw(done, [f"{done / self._total:.0%}"])

    def show(self, tally: Tally) -> None:
        now = time.monotonic()
        if now - self._shown >= self._interval:
            facts = [f"{tally.ended:,} of {tally.to_do:,}"]
            facts += [f"{tally.errors.total():,} failed"] if tally.errors else []
            facts += [f"{tally.suspects:,} to send again one at a time"] if tally.suspects else []
            facts.append(f"{tally.ended / (now - self._began):,.1f}/s")
            self._draw(tally.ended, facts, tally.obstacle)

    def _draw(self, done: int, facts: list[str], obstacle: str = "") -> None:
        self._shown = time.monotonic()
        if done:
            left = (self._shown - self._began) * (self._total - done) / done
            facts.append(f"{timedelta(seconds=round(left))} left")
        text = printable(", ".join(facts) + (f" ({obstacle})" if obstacle else ""))
        if self._console.is_terminal:
            self._bar.update(self._task, completed=done, description=text)
        else:
            self._console.print(f"{self._title}: {text}")


def describe_plan(job: Job) -> str:
    order = job.order
    images = order.distinct_images()
    lines = [f"{_count(len(job), 'request')}, with {_count(images, 'distinct image')}."]
    if pages := max(job.page_counts):
        lines.append(f"PDFs become pictures at {DPI} dpi, up to {_count(pages, 'page')} a request.")
    if images:
        as_written = order.encodings(range(len(job)), IMAGES_HELD)
        planned = order.encodings(order.planned(), IMAGES_HELD)
        lines.append(
            f"An engine that holds {IMAGES_HELD} images would encode {as_written:,} in the file's "
            f"order, and {planned:,} in the planned one."
        )
        saved = 1 - planned / as_written
        is_worthwhile = saved >= 0.01
        lines.append(
            f"So the order should save about {saved:.0%} of the work on images."
            if is_worthwhile
            else "So the order saves no work on images."
        )
    return "\n".join([*lines, "Nothing was sent."])


def describe_doubts(doubts: dict[str, str]) -> str:
    lines = [f"An engine may refuse {_count(len(doubts), 'file')}:"]
    lines += [f"{path!r} {doubt}." for path, doubt in islice(doubts.items(), _DOUBTS_SHOWN)]
    if len(doubts) > _DOUBTS_SHOWN:
        lines.append(f"and {len(doubts) - _DOUBTS_SHOWN:,} more")
    return "\n".join(lines)


def describe_false_successes(count: int) -> str:
    lines = _count(count, "line")
    return f"{lines} that an earlier run took for a success had no whole answer. Sending again."


def describe_run(states: Counter[int], tally: Tally | None) -> str:
    succeeded = sum(states[each] for each in SUCCESSES)
    failed = states[State.FAILED]
    earlier = succeeded + failed - (tally.ended if tally else 0)
    lines = [f"{_count(succeeded, 'line')} succeeded and {failed:,} failed."]
    if earlier:
        lines[0] += f" Earlier runs did {earlier:,} of them."
    if at_limit := states[State.AT_TOKEN_LIMIT]:
        lines.append(
            f"{at_limit:,} of the successes stopped at a token limit, and may be unfinished."
        )
    if tally and tally.prompt_tokens:
        lines.append(
            f"This run took {_count(tally.prompt_tokens, 'prompt token')}, of which "
            f"{tally.cached_tokens / tally.prompt_tokens:.0%} were reported as cached, and "
            f"{_count(tally.output_tokens, 'output token')}."
        )
    for code, count in tally.errors.most_common(_ERRORS_SHOWN) if tally else ():
        message = tally.messages[code][:200] if tally else ""
        lines.append(printable(f"{count:,} failed with {code[:50]}, the first with: {message}"))
    if failed:
        lines.append("To send the failed lines again, add --retry-failed.")
    return "\n".join(lines)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
