"""Reads a command line that mixes Limpet's flags with those of a program that it will start."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import click

from .spellings import DOTTED, VllmSpellings

_ALIASES = {"-dp": "--engines", "--data-parallel-size": "--engines"}

# `-1` and `- a list` are values.
_FLAG = re.compile(r"(--?[A-Za-z][^\s=]*)(?:=(.*))?", re.DOTALL)


@dataclass
class Flag:
    """A flag and its values, exactly as they were written."""

    words: list[str]

    @property
    def spelling(self) -> str:
        return self.words[0].partition("=")[0]

    @property
    def name(self) -> str:
        return self.spelling.partition(".")[0].replace("_", "-")

    @property
    def is_dotted(self) -> bool:
        return "." in self.spelling

    @property
    def values(self) -> list[str]:
        return self.words[0].split("=", 1)[1:] + self.words[1:]


@dataclass
class CommandLine:
    """Every flag of a command line, in the order given."""

    flags: list[Flag] = field(default_factory=list)
    unknown: list[Flag] = field(default_factory=list)  # those of `flags` that click never saw


class MixedCommand(VllmSpellings):
    """Leaves unknown flags to the command, in the `CommandLine` that is its context's object."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = (param for param in self.get_params(ctx) if isinstance(param, click.Option))
        by_name = {name: option for option in options for name in option.opts}
        ctx.obj = line = CommandLine(list(read_flags(args, by_name)))
        if sum(flag.name == "--model" for flag in line.flags) > 1:
            # Neither is quoted, since a stray word may be a key.
            raise click.UsageError("the model is named twice, or a flag has a value too many")
        known: list[str] = []
        for flag in line.flags:
            if flag.name in by_name and (not flag.is_dotted or DOTTED.fullmatch(flag.words[0])):
                known += flag.words
            else:
                line.unknown.append(flag)
        return super().parse_args(ctx, known)


def read_flags(args: Sequence[str], options: Mapping[str, click.Option]) -> Iterator[Flag]:
    """An unknown flag takes every word up to the next flag. A word that none takes is the model."""
    words = [arg for arg in args if arg != "--"]
    while words:
        if not _FLAG.fullmatch(words[0]):
            yield Flag(["--model", words.pop(0)])
            continue
        flag = Flag([words.pop(0)])
        if alias := _ALIASES.get(flag.name):
            flag = Flag([alias, *flag.values])
        option = options.get(flag.name)
        if option and not option.is_flag and not flag.values:
            if not words:
                raise click.UsageError(f"{flag.spelling} needs a value")
            flag.words.append(words.pop(0))  # whatever it looks like: a key may start with a dash
        while words and (not option or option.multiple) and not _FLAG.fullmatch(words[0]):
            flag.words.append(words.pop(0))
        yield flag
