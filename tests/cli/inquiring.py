"""Runs a command in this process, against a router on this event loop."""

import asyncio

from click.testing import CliRunner

from limpet.cli.main import limpet


async def ask(command, url, *arguments, **variables):
    arguments = [command, "--router", str(url), *map(str, arguments)]
    variables = {"LIMPET_API_KEY": None} | variables
    return await asyncio.to_thread(
        CliRunner().invoke, limpet, arguments, env=variables, standalone_mode=False
    )


async def output(*arguments, **variables):
    result = await ask(*arguments, **variables)
    assert result.exception is None
    return result.stdout


async def complaint(*arguments, **variables):
    message = (await ask(*arguments, **variables)).exception.format_message()
    assert message.isprintable()
    return message


def rows(text):
    return [" ".join(line.split()) for line in text.splitlines()]
