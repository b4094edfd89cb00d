"""Splits a command line into flags, including those that only vLLM knows."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from limpet.router.config.errors import SettingsError

_SYNONYMS = {"-dp": "--engines", "--data-parallel-size": "--engines"}
# A flag has a letter after its dashes, so `-1` and `- a list` are values.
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


def read_flags(
    args: Sequence[str],
    switches: Collection[str] = (),
    single: Collection[str] = (),
    repeatable: Collection[str] = (),
) -> Iterator[Flag]:
    """Yields each flag with its values. A word that belongs to no flag is yielded as `--model`.

    `switches` take no value, and `single` flags take one. `repeatable` flags take at least one.
    Any other flag takes every word up to the next flag.
    """
    words = [arg for arg in args if arg != "--"]
    while words:
        if not _FLAG.fullmatch(words[0]):
            yield Flag(["--model", words.pop(0)])
            continue
        flag = Flag([words.pop(0)])
        if synonym := _SYNONYMS.get(flag.name):
            flag = Flag([synonym, *flag.values])
        if (flag.name in single or flag.name in repeatable) and not flag.values:
            if not words:
                raise SettingsError(f"{flag.spelling} needs a value")
            # The next word is the value whatever it looks like, since a key may start with a dash.
            flag.words.append(words.pop(0))
        takes_more = flag.name not in switches and flag.name not in single
        while takes_more and words and not _FLAG.fullmatch(words[0]):
            flag.words.append(words.pop(0))
        yield flag
