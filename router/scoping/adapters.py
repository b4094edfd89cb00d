"""Finds every way, beside `model`, in which a request can make an engine use other weights."""

from collections.abc import Iterator
from typing import Any

from ..media.skeleton import Skeleton, Span

# On `/invocations`, vLLM puts this header's value in place of the body's `model`.
ADAPTER_HEADER = "x-amzn-sagemaker-adapter-identifier"
# SGLang's and llama.cpp's, which choose an adapter by an id that the router cannot check.
_BY_ID = ("lora_id", "lora")
ADAPTER_FIELDS = ("lora_path", *_BY_ID)
# The first words of the types that a part of a chat message can have.
_USUAL_PARTS = frozenset(
    {"text", "image", "video", "audio", "file", "output", "prompt", "refusal", "tool"}
    | {"thinking", "reasoning"}
)


def adapters_in_body(document: dict[str, Any], skeleton: Skeleton, route: str) -> set[str | None]:
    """Their names. None stands for one that is not chosen by a name that the router can read."""
    paths = document.get("lora_path") or []  # SGLang's
    given = [*paths] if type(paths) is list else [paths]
    # Servers that are written in Go, such as Ollama, ignore the case of a field's name.
    given += (document[name] for name in document.keys() - {"model"} if name.lower() == "model")
    texts = (skeleton.text(str(each)) for each in given if each)
    names = {None if isinstance(text, Span) else text for text in texts}
    if any(map(document.get, _BY_ID)):
        names.add(None)
    if "/chat/completions" in route:
        names.update(_named_by_part_types(document.get("messages")))
    return names


def _named_by_part_types(messages: object) -> Iterator[str]:
    """vLLM applies the adapter whose name is a part's type, up to the first underscore.

    That is meant for an adapter such as `audio`. But a part that has a uuid may have any type.
    """
    pending = [messages]
    while pending:
        node = pending.pop()
        if type(node) is list:
            pending += node  # a batch has a list of conversations
        elif type(node) is dict and type(parts := node.get("content")) is list:
            kinds = (part.get("type") for part in parts if type(part) is dict)
            for kind in map(str, filter(None, kinds)):
                first, _, rest = kind.partition("_")
                name = rest if first == "input" and rest else first
                if name not in _USUAL_PARTS:
                    yield name
