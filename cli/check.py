"""`limpet check`"""

import json
import shlex
import sys
from pathlib import Path
from typing import Any

import click
import uvloop
from pydantic import SecretStr
from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.text import Text
from yarl import URL

from limpet.tools.check import report
from limpet.tools.check.findings import UNCHECKED_STATUS, Finding, Level, exit_status, some_of
from limpet.tools.check.run import measure, time_one_engine
from limpet.tools.check.settings import CheckSettings
from limpet.tools.check.skips import Skip, list_skips
from limpet.tools.check.subjects import RouterView
from limpet.tools.check.verdicts import judge
from limpet.tools.errors import CommandError
from limpet.tools.sources import Given, flag

from .options import options_of
from .router_status import Target, fetch_status
from .terminal import plain, show, table


@click.command()
@options_of(Target)
@options_of(CheckSettings)
@click.option("--model", help="The model to ask. By default, the first that each engine lists.")
@click.option("--json", "as_json", is_flag=True, help="Print the findings and all times as JSON.")
def check(model: str | None, as_json: bool, **flags: Any) -> None:
    """Measure what a repeated image saves, and name what is wrong.

    Sends generated pictures through a router, or straight to each --engine. Exits with 1 on a
    fault, and with 3 if something could not be checked.
    """
    given = Given(flags)
    settings = given.parse(CheckSettings)
    router = None
    if _is_for_a_router(flags, settings):
        router = _view(given.parse(Target), settings.admin_key)
    if settings.times_file:
        return _write_times(settings.times_file, settings, model, router)
    if settings.sample:
        raise click.UsageError("--sample goes with --times-file")
    measured = uvloop.run(measure(settings, model, router))
    findings = judge(measured)
    if as_json:
        click.echo(json.dumps(report.document(measured, findings), indent=2))
    else:
        summary = plain(report.summary(measured, findings), "bold")
        skipped = list_skips(measured)
        skips = [Group(*map(_skip, skipped))] if skipped else []
        show(*map(_saving, report.savings(measured)), *map(_finding, findings), *skips, summary)
    sys.exit(exit_status(findings))


def _write_times(
    path: Path, settings: CheckSettings, model: str | None, router: RouterView | None
) -> None:
    if not path.parent.is_dir() or path.is_dir():
        raise click.UsageError("--times-file: name a file in a folder that exists")
    try:
        lines = uvloop.run(time_one_engine(settings, model, router))
        path.write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    except (CommandError, OSError) as error:
        raise _CouldNotCheck(str(error)) from None
    command = shlex.join(["limpet", "replay", "REQUESTS", "--calibrate-on", str(path)])
    show(plain(f"Timed {len(lines)} requests on {lines[0]['engine']}. Now run: {command}"))


def _is_for_a_router(flags: dict[str, Any], settings: CheckSettings) -> bool:
    """`--router` overrides `LIMPET_ENGINE`, which may be set for the router's own use."""
    if settings.engine and not flags["router"]:
        return False
    if flags["engine"]:
        raise click.UsageError("give --router or --engine, not both")
    for name in ("data_parallel_size", "engine_api_key", "engine_ca_file"):
        if flags[name]:
            raise click.UsageError(f"{flag(name)} goes with --engine. A router has its own")
    return True


def _view(target: Target, admin_key: SecretStr | None) -> RouterView:
    key = next(iter(target.api_key), None)
    if admin_key and not key:
        target = target.model_copy(update={"api_key": [admin_key]})
    try:
        status, _ = fetch_status(target)
    except click.ClickException as error:
        raise _CouldNotCheck(error.message) from None
    url = URL(target.router)
    return RouterView(url, key, status.policy, status.members, status.cache_salt, admin_key)


class _CouldNotCheck(click.ClickException):
    """Ends the command with a status that a script can tell from a fault's."""

    exit_code = UNCHECKED_STATUS


def _saving(saving: report.Saving) -> RenderableType:
    rows = table(*report.COLUMNS, numbers=report.COLUMNS[1:])
    for row in saving.rows:
        rows.add_row(*row)
    return Group(plain(saving.title, "bold"), rows)


def _finding(finding: Finding) -> RenderableType:
    level = plain(finding.level.capitalize(), "red" if finding.level is Level.FAULT else "yellow")
    place = f" on {some_of(finding.engines)}" if finding.engines else ""
    lines = (plain(line) for line in (finding.message, finding.remedy) if line)
    heading = Text.assemble(level, plain(f"{place} ({finding.code})"))
    return Group(heading, *(Padding.indent(line, 2) for line in lines))


def _skip(skip: Skip) -> RenderableType:
    place = f" on {some_of(skip.engines)}" if skip.engines else ""
    heading = plain(f"Skipped{place} ({', '.join(skip.tests)})")
    return Group(heading, Padding.indent(plain(skip.reason), 2))
