"""Replaces `${NAME}` in a value of the config file with that environment variable."""

import os
import re

import yaml

_REFERENCE = re.compile(r"\$(?P<escape>\$)?\{(?P<name>[A-Za-z_][A-Za-z0-9_]*)\}")
# Wider than a reference, so that a key such as `${env:NAME}` is read, and refused in plain words.
_IN_BRACES = re.compile(r"""\$\{([^{}\s,'"]*)\}""")


class Loader(yaml.SafeLoader):
    """Reads `${NAME}` as text everywhere. Inside `{...}` or `[...]`, YAML would stop at its brace.

    PyYAML finds where a value ends with `peek`, and then copies it from the real text. So hiding
    the braces from `peek` changes no value and no line number.
    """

    def __init__(self, content: bytes) -> None:
        self._mark: yaml.Mark | None = None
        super().__init__(content)  # which decodes all of it into `buffer`
        self._masked = _IN_BRACES.sub(r"$_\1_", self.buffer)

    def get_mark(self) -> yaml.Mark:
        """One for each line, since no message gives a column.

        Two for each value would be most of a large file's objects. The garbage collector walks
        those in one go, and no other thread can run meanwhile.
        """
        if self._mark is None or self._mark.line != self.line:
            self._mark = super().get_mark()
        return self._mark

    def peek(self, index: int = 0) -> str:
        return self._masked[self.pointer + index]


def expand(text: str) -> str:
    """`$${NAME}` gives the text `${NAME}`, and any other `$` stays. Raises ValueError."""
    return _REFERENCE.sub(_replacement, text)


def names_in(text: str) -> set[str]:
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
