"""The tokens that a request asks for, for when no engine has counted them."""

import re
from typing import Any, NamedTuple

from .hints import RoutingHints
from .sizes import BYTES_PER_TEXT_TOKEN
from .skeleton import Skeleton

_ANSWER_LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens")
_OTHER_LIMITS = ("max_new_tokens", "n_predict")  # SGLang's and llama.cpp's own
_LARGEST_COUNT = 10**7
_ENCODED_FILE = re.compile(rb"data:|[\w+/\\-]{256}", re.IGNORECASE)
# Half of a body may be JSON's own punctuation, so this guess is low. It only has to cover a prompt
# in a field that the router does not know.
_BYTES_PER_TOKEN = 2 * BYTES_PER_TEXT_TOKEN


class Demand(NamedTuple):
    """A guess at the prompt, and the answers that it allows."""

    prompt: int
    answers: int = 1
    longest_answer: int | None = None


def read_demand(document: dict[str, Any], skeleton: Skeleton, hints: RoutingHints) -> Demand:
    texts = (span for span in skeleton.strings if not _ENCODED_FILE.match(span.body, span.start))
    size = skeleton.size + sum(span.end - span.start for span in texts)
    nested = document.get("sampling_params")  # SGLang's own API, and vLLM's token API
    options = document | nested if type(nested) is dict else document
    limits = (_count(options.get(name)) for name in (*_ANSWER_LIMITS, *_OTHER_LIMITS))
    return Demand(
        prompt=max(hints.tokens, size // _BYTES_PER_TOKEN),
        answers=(_count(options.get("n")) or 1) * _prompts(document),
        longest_answer=max(filter(None, limits), default=None),
    )


def _prompts(document: dict[str, Any]) -> int:
    """A batch is a list of texts, of lists of token ids, or of conversations."""
    for name in ("prompt", "text", "input_ids", "messages"):
        match document.get(name):
            case [str() | list(), *others]:
                return 1 + len(others)
    return 1


def _count(value: object) -> int | None:
    """Engines take 64.0 and "64" for 64."""
    try:
        count = float(value) if isinstance(value, int | float | str) else 0
        return min(int(count), _LARGEST_COUNT) if count >= 1 else None
    except (ValueError, OverflowError):
        return None
