"""Reads the forms of flags that vLLM has and click lacks, so that a command line carries over."""

import json
import re
from collections.abc import Collection, Iterator
from typing import Any

import click

from limpet.tools.up.flags import CommandLine, read_flags

_DOTTED = re.compile(r"(--[\w-]+)\.([\w.]+)(?:=(.*))?", re.DOTALL)


class VllmSpellings(click.Command):
    """A command that also takes `--name a b` for a list, and `--name.key value` for JSON."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = (param for param in self.params if isinstance(param, click.Option))
        repeatable = {name for option in options if option.multiple for name in option.opts}
        return super().parse_args(ctx, list(_repeat_flags(_gather_dotted(args), repeatable)))


class MixedCommand(VllmSpellings):
    """A command that also accepts flags that it does not declare, so that they can go to vLLM.

    Every flag is recorded in a `CommandLine`, which the command gets as its context's object.
    """

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = (param for param in self.get_params(ctx) if isinstance(param, click.Option))
        by_name = {name: option for option in options for name in option.opts}
        switches = {name for name, option in by_name.items() if option.is_flag}
        repeatable = {name for name, option in by_name.items() if option.multiple}
        single = by_name.keys() - switches - repeatable
        line = CommandLine(list(read_flags(args, switches, single, repeatable)))
        ctx.obj = line
        if sum(flag.name == "--model" for flag in line.flags) > 1:
            # The message quotes neither word, since a stray word may be a key.
            raise click.UsageError("the model is named twice, or a flag has a value too many")
        known: list[str] = []
        for flag in line.flags:
            if flag.name in by_name and (not flag.is_dotted or _DOTTED.fullmatch(flag.words[0])):
                known += flag.words
            else:
                line.unknown.append(flag)
        return super().parse_args(ctx, known)


def _repeat_flags(args: list[str], repeatable: Collection[str]) -> Iterator[str]:
    """`--name a b` becomes `--name a --name b`."""
    flag = ""
    has_value = False
    for arg in args:
        if arg.startswith("-") and (has_value or flag not in repeatable):
            name, equals, _ = arg.partition("=")
            flag = name.replace("_", "-")
            has_value = bool(equals)
        elif has_value and flag in repeatable:
            yield flag
        else:
            has_value = True
        yield arg


def _gather_dotted(args: list[str]) -> list[str]:
    """`--name.a 1 --name.b.c=2` becomes `--name '{"a": 1, "b": {"c": 2}}'`."""
    plain: list[str] = []
    objects: dict[str, dict[str, Any]] = {}
    remaining = iter(args)
    for arg in remaining:
        dotted = _DOTTED.fullmatch(arg)
        if not dotted:
            plain.append(arg)
            continue
        flag, path, text = dotted.groups()
        if text is None:
            text = next(remaining, None)
        if text is None:
            raise click.UsageError(f"{arg} needs a value")
        *parents, key = path.split(".")
        target = objects.setdefault(flag.replace("_", "-"), {})
        for parent in parents:
            target = target.setdefault(parent, {})
            if not isinstance(target, dict):
                raise click.UsageError(f"{flag}: {parent} is given both a value and parts")
        target[key] = _json_or_text(text)
    return [f"{flag}={json.dumps(value)}" for flag, value in objects.items()] + plain


def _json_or_text(text: str) -> object:
    try:
        return json.loads(text)
    except json.JSONDecodeError:
        return text
