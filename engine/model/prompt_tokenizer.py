"""Tokenizes a prompt so that the template's control tokens count, and a client's stay text.

A tokenizer first finds its added tokens, and then normalizes the text between them. So a mark
inside a client's `<image>` hides it from the first step, and a normalizer that deletes the mark
leaves plain text for the rest. Unlike transformers' `sanitize_control_tokens`, this also holds
for a token that is spread over two parts, and for a placeholder that is not in the vocabulary.
"""

import json
import re
from collections.abc import Collection
from typing import Any

from tokenizers import Tokenizer

# Noncharacters, which Unicode sets aside for a program's own use.
_MARK = "\ufdd0\ufdef"
_BRACKETED = re.compile(r"<.+>|\[.+\]")


class PromptTokenizer:
    """Escapes and tokenizes prompts. Any thread may use it: its tokenizer is a private copy."""

    def __init__(self, tokenizer: Any, template: str, placeholders: Collection[str]) -> None:
        spec = json.loads(tokenizer.backend_tokenizer.to_str())
        self._controls = sorted(_control_tokens(spec, template).union(placeholders))
        self._openings = {token[:end] for token in self._controls for end in range(1, len(token))}
        self._longest_opening = max(map(len, self._openings))
        self._start: str | None = tokenizer.bos_token
        self._backend = _ignoring_marks(spec, set(self._controls))
        # Its cache of words knows no salt, so it would be quicker on words that others have sent.
        self._backend.model._resize_cache(0)
        self.longest_token = max(map(len, self._backend.get_vocab()))

    def escape(self, text: str) -> str:
        """A client's text, made such that no control token can begin in it."""
        for token in self._controls:
            text = text.replace(token, token[0] + _MARK + token[1:])
        # The next part could finish a token, and some templates trim the space between parts.
        end = len(text.rstrip())
        for start in reversed(range(max(0, end - self._longest_opening), end)):
            if text[start:end] in self._openings:
                return text[: start + 1] + _MARK + text[start + 1 :]
        return text

    def encode(self, text: str) -> tuple[int, ...]:
        has_start = self._start is not None and text.startswith(self._start)
        # Unlike `encode`, `encode_batch` releases the GIL, so a long prompt stalls no other thread.
        [encoding] = self._backend.encode_batch([text], add_special_tokens=not has_start)
        return tuple(encoding.ids)

    def count(self, piece: str) -> int:
        """The tokens in a piece from the middle of a prompt."""
        return len(self._backend.encode(piece, add_special_tokens=False))


def _control_tokens(spec: dict[str, Any], template: str) -> set[str]:
    """Not every added token is one: Gemma's include runs of spaces, and HTML such as `<table>`."""
    ordinary = spec["model"]["vocab"]

    def is_markup(text: str) -> bool:
        return bool(_BRACKETED.fullmatch(text)) and (text in template or text not in ordinary)

    added = spec["added_tokens"]
    return {token["content"] for token in added if token["special"] or is_markup(token["content"])}


def _ignoring_marks(spec: dict[str, Any], controls: set[str]) -> Tokenizer:
    unmark = {"type": "Replace", "pattern": {"String": _MARK}, "content": ""}
    steps = [unmark, spec["normalizer"]] if spec["normalizer"] else [unmark]
    spec["normalizer"] = {"type": "Sequence", "normalizers": steps}
    spec["truncation"] = spec["padding"] = None
    # Neither a second search after normalizing, nor merging its letters, may find a control token.
    for token in spec["added_tokens"]:
        if token["content"] in controls:
            token["normalized"] = False
    if merges := spec["model"].get("merges"):
        spec["model"]["merges"] = [pair for pair in merges if "".join(pair) not in controls]
    return Tokenizer.from_str(json.dumps(spec))
