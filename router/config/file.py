"""Reads the YAML file of settings, and replaces each `${NAME}` with that environment variable.

Every error names its line. None quotes a value, since the value may be a key.
"""

import json
import os
import re
from collections.abc import Collection
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError
from yaml.constructor import SafeConstructor

from .errors import SettingsError
from .key import PLACEHOLDER_ADVICE

_LARGEST_FILE = 2**20
_MOST_VALUES = 100_000  # With YAML references (`*name`), a small file can expand to a huge one.
_CHARACTERS_A_STEP = 1000  # Long text counts as several values towards that limit.
_MERGE = "<<"
_UNUSABLE_CHARACTER = re.compile("[\0\ud800-\udfff]")  # No path, host or variable can hold one.
# This finds a no-break space where YAML needs a plain one: in an indent, or after a colon or dash.
_NO_BREAK_SPACE = re.compile(rb"^[ -]*(?:[\w-]+:)?\xc2\xa0", re.MULTILINE)
_NUMBER_OR_SWITCH = re.compile(
    r"-?(0|[1-9][0-9]{0,30})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?|true|false"
)
_YAMLS_OWN_TAG = re.compile(r"tag:yaml\.org,2002:[a-z]+")
_REFERENCE = re.compile(r"\$(?P<escape>\$)?\{(?P<name>[A-Za-z_][A-Za-z0-9_]*)\}")
# This matches more than `_REFERENCE`, so that a key like `${env:NAME}` parses and is then refused.
_IN_BRACES = re.compile(r"""\$\{([^{}\s,'"]*)\}""")

Place = tuple[str | int, ...]  # the names and indices that lead to a value


@dataclass(frozen=True)
class ConfigFile:
    """A file's settings, and the line of each.

    Values stay text, as a flag's do, so that YAML cannot turn `no` into False or `0123` into 83.
    """

    path: Path
    values: dict[str, Any]
    lines: dict[Place, int]
    key_variables: set[str] = field(default_factory=set)  # the variables that keys refer to

    def fault(self, place: Place, cause: str) -> SettingsError:
        """Returns an error with the line of `place`, or of its nearest parent in the file."""
        while place not in self.lines:
            place = place[:-1]
        return SettingsError(f"{self.path}, line {self.lines[place]}: {cause}")

    def explain(self, error: ValidationError, otherwise_at: Place = ()) -> SettingsError:
        """Adds the line to pydantic's first error. One about no setting gets `otherwise_at`'s."""
        first = error.errors()[0]
        names = [part for part in first["loc"] if isinstance(part, str)]
        cause = first["msg"].removeprefix("Value error, ")
        return self.fault(first["loc"] or otherwise_at, ": ".join([*map(shown, names), cause]))


def read_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
    except OSError as error:
        raise SettingsError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > _LARGEST_FILE:
        raise SettingsError(f"{path} is over the limit of 1 MiB")
    return content


def parse_config(path: Path, content: bytes) -> ConfigFile:
    """Raises SettingsError, with the line, for any content that is not a file of settings."""
    file = ConfigFile(path, {}, {(): 1})
    try:
        root = _compose(content)
        if not isinstance(root, yaml.MappingNode):
            raise file.fault((), "expected settings, such as `port: 8000`")
        file.values.update(_Converter(file).convert(root, ()))
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        cause = re.sub(r" '[^']{3,}'$", "", error.problem or "bad YAML")
        if found := _NO_BREAK_SPACE.search(content):
            line = content.count(b"\n", 0, found.start()) + 1
            cause = "this is a no-break space, as web pages have; type a plain space in its place"
        raise SettingsError(f"{path}, line {line}: {cause}") from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise SettingsError(f"{path}, line {line}: this is not UTF-8 text") from None
    except RecursionError:
        raise file.fault((), "it is nested too deeply, or refers to itself") from None
    return file


def shown(name: str) -> str:
    """Hides a name unlike any setting's: a stray comma or colon can turn part of a key into one."""
    return name if re.fullmatch(r"[a-z_-]{1,40}", name) else "(a name)"


def check_names(file: ConfigFile, known: Collection[str]) -> None:
    for name in file.values:
        if name not in known:
            hints = (f"; did you mean {close}?" for close in get_close_matches(name, known, n=1))
            raise file.fault((name,), f"{shown(name)} is not a setting{''.join(hints)}")


def _compose(content: bytes) -> yaml.Node | None:
    loader = _Loader(content)
    try:
        return loader.get_single_node()
    except (ValueError, OverflowError):  # PyYAML lets these through, as for "\UFFFFFFFF"
        problem = "an escape or a number is out of range"
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=loader.get_mark()) from None


class _Loader(yaml.SafeLoader):
    """Reads `${NAME}` as text everywhere. Inside `{...}` or `[...]`, YAML would stop at its brace.

    PyYAML finds where a value ends with `peek`, and then copies it from the real text. So hiding
    the braces from `peek` changes no value and no line number.
    """

    def __init__(self, content: bytes) -> None:
        self._mark: yaml.Mark | None = None
        super().__init__(content)  # This decodes the whole file into `buffer`.
        self._masked = _IN_BRACES.sub(r"$_\1_", self.buffer)

    def get_mark(self) -> yaml.Mark:
        """Reuses one position marker for each line, since no message gives a column.

        PyYAML makes two for each value. In a large file the garbage collector would take long to
        walk them, and no other thread, the event loop's included, can run meanwhile.
        """
        if self._mark is None or self._mark.line != self.line:
            self._mark = super().get_mark()
        return self._mark

    def peek(self, index: int = 0) -> str:
        return self._masked[self.pointer + index]


class _Converter:
    """Turns YAML's nodes into values in a bounded number of steps, and notes each one's line."""

    def __init__(self, file: ConfigFile) -> None:
        self._file = file
        self._steps = 0

    def convert(self, node: yaml.Node, place: Place, *, in_json: bool = False) -> Any:
        self._count_steps(1 + len(node.value) // _CHARACTERS_A_STEP)
        self._file.lines.setdefault(place, node.start_mark.line + 1)
        # A tag is not part of the value, so `!ENV TEAM_KEY` would make the name a key.
        if not in_json and _holds_keys(place) and not _YAMLS_OWN_TAG.fullmatch(node.tag):
            raise self._file.fault(place, f"a tag is not read, and {PLACEHOLDER_ADVICE}")
        if isinstance(node, yaml.SequenceNode):
            items = enumerate(node.value)
            return [self.convert(item, (*place, index), in_json=in_json) for index, item in items]
        if not isinstance(node, yaml.MappingNode):
            return self._typed(node, place) if in_json else self._text(node, place)
        if place == ("aliases",):  # Users choose these names, so their dashes must stay.
            entries = self._entries(node).values()
            return {key.value: self.convert(item, (*place, key.value)) for key, item in entries}
        if len(place) == 1:  # A mapping directly under a setting is that setting's JSON.
            return json.dumps(self._mapping(node, place, in_json=True), default=str)
        return self._mapping(node, place, in_json=in_json)

    def _text(self, node: yaml.Node, place: Place) -> str | None:
        if _UNUSABLE_CHARACTER.search(node.value):
            raise self._file.fault(place, "an escape gives a character that no setting can hold")
        if _holds_keys(place):
            self._file.key_variables.update(_variables_in(node.value))
        return None if node.tag.endswith(":null") else self._expanded(node.value, place)

    def _expanded(self, written: str, place: Place) -> str:
        """Replaces variables after YAML has read the value, so that none is parsed as YAML."""
        try:
            text = _expand(written)
        except ValueError as error:
            raise self._file.fault(place, str(error)) from None
        if text != written and _UNUSABLE_CHARACTER.search(text):
            raise self._file.fault(place, "a variable is not UTF-8 text")
        return text

    def _typed(self, node: yaml.Node, place: Place) -> Any:
        """Reads a value inside a JSON setting, where numbers and booleans keep their types."""
        try:
            value = SafeConstructor().construct_document(node)
            json.dumps(value, default=str)  # This refuses a number of thousands of digits.
        except Exception:  # PyYAML's errors differ by type, and they quote the value.
            cause = "this is not a valid number, date or tag; if it is text, put it in quotes"
            raise self._file.fault(place, cause) from None
        if not isinstance(value, str):
            return value
        text = self._expanded(value, place)
        if text == value:
            return value
        is_unquoted = isinstance(node, yaml.ScalarNode) and not node.style
        return json.loads(text) if is_unquoted and _NUMBER_OR_SWITCH.fullmatch(text) else text

    def _mapping(self, node: yaml.MappingNode, place: Place, *, in_json: bool) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for name, (key, item) in self._entries(node).items():
            self._file.lines[*place, name] = key.start_mark.line + 1
            value = self.convert(item, (*place, name), in_json=in_json)
            # An unfilled template must not start a router that asks for no key.
            if name.endswith("_key") and not (value or in_json):
                raise _error_at(key, f"{shown(name)} is empty; for no key, leave it out")
            values[key.value if in_json else name] = value
        return values

    def _entries(self, node: yaml.MappingNode) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        """Resolves `<<` merges. A mapping's own entry wins, and then that of the earliest merge."""
        entries: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):  # YAML reads `{{ name }}` as such a key.
                raise _error_at(key, "expected a name before the colon; a variable is ${NAME}")
            name = key.value.replace("-", "_")
            if name in entries:
                raise _error_at(key, f"{name if name == _MERGE else shown(name)} is given twice")
            entries[name] = key, value
        if _MERGE in entries:
            key, merged = entries.pop(_MERGE)
            for source in merged.value if isinstance(merged, yaml.SequenceNode) else [merged]:
                if not isinstance(source, yaml.MappingNode):
                    raise _error_at(key, "<< takes a mapping, such as *defaults, or a list of them")
                inherited = self._entries(source)
                self._count_steps(1 + len(inherited))
                for name, entry in inherited.items():
                    entries.setdefault(name, entry)
        return entries

    def _count_steps(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MOST_VALUES:
            raise self._file.fault((), f"it has over {_MOST_VALUES:,} values")


def _holds_keys(place: Place) -> bool:
    return any(isinstance(part, str) and part.endswith("_key") for part in place)


def _error_at(node: yaml.Node, problem: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)


def _expand(text: str) -> str:
    """Replaces each `${NAME}`, or raises ValueError. `$${NAME}` gives the text `${NAME}`."""
    return _REFERENCE.sub(_replacement, text)


def _variables_in(text: str) -> set[str]:
    return {found["name"] for found in _REFERENCE.finditer(text) if not found["escape"]}


def _replacement(reference: re.Match[str]) -> str:
    if reference["escape"]:
        return reference[0][1:]
    if value := os.environ.get(reference["name"], "").strip():
        return value
    # What is in the braces may be a key, or part of one, unless it looks like a usual name.
    name = reference["name"] if re.fullmatch(r"[A-Z_]{1,40}", reference["name"]) else "in ${...}"
    raise ValueError(
        f"the variable {name} is empty or not set; to mean the text itself, write $${{"
    )
