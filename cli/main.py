"""The entry point. A command's module is imported only when it is needed."""

import logging
import sys
from typing import Any

import click

from limpet.router.config.errors import SettingsError
from limpet.tools.errors import CommandError

from .imports import import_for_good


class Commands(click.Group):
    """Imports a command's module only when it is used, so that `route` needs no torch."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        serving = ["up", "route", "engine", "batch"]
        return [*serving, "status", "admin", "check", "where", "replay", "bench"]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        command: click.Command = getattr(import_for_good(f"{__package__}.{cmd_name}"), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        """Turns the tools' errors into click's, which carry an exit status."""
        try:
            return super().invoke(ctx)
        except SettingsError as error:
            raise click.UsageError(str(error)) from None
        except CommandError as error:
            raise click.ClickException(str(error)) from None


@click.group(
    cls=Commands,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "token_normalize_func": lambda name: name.replace("_", "-"),  # as vLLM does
    },
)
@click.version_option(package_name="limpet")
def limpet() -> None:
    """Sends each image back to the engine that has it cached."""


def main() -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("limpet").setLevel(logging.INFO)
    try:
        limpet(prog_name="limpet", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        sys.exit(error.exit_code)
    except click.ClickException as error:
        click.echo(f"limpet: {error.format_message()}", err=True)
        sys.exit(error.exit_code)
    except click.Abort:
        sys.exit(130)
