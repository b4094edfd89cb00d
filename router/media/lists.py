"""Splits a request's list of prompts into several bodies, and merges their replies into one.

Each prompt and each answer is copied as the JSON text that it came in, so no number is rounded.
Whatever is in doubt is not split: the engine then gets the whole list, and judges it.
"""

import heapq
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import ceil
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from .hints import SMALLEST_PART
from .skeleton import MAX_VALUES, Buffer


class _Shape(NamedTuple):
    """Where a route's request has its prompts, and where its reply has the answers."""

    prompts: tuple[str, ...]
    answers: str
    smallest_part: int = SMALLEST_PART


LIST_ROUTES = {
    "/v1/completions": _Shape(("prompt",), "choices"),
    "/v1/chat/completions/batch": _Shape(("messages",), "choices"),
    # An embedding takes one step of the model, so a part needs more of them to be worth a request.
    "/v1/embeddings": _Shape(("input", "messages"), "data", 4 * SMALLEST_PART),
}

# In SGLang, each of these may be a list with one value for each prompt.
_PER_PROMPT = ("rid", "cache_salt", "extra_key", "lora_path")
# These tie a request to one engine, or ask for a field of the reply that no part could give.
_KEEP_WHOLE = (
    *("prompt_embeds", "embed_overrides", "kv_transfer_params", "ec_transfer_params"),
    *("session_params", "bootstrap_room", "routed_dp_rank", "data_parallel_rank"),
    "return_spec_tokens_details",
)
_UNSET = (b"null", b"false")
_JSON_ENCODINGS = (b"null", b'"float"', b'"base64"')
_LONG_PREFIX = 1024  # bytes of JSON, which is about 256 tokens
_SPARE_BYTES = 4 * 2**20  # that the copies of the other fields may take, beyond the body's own size


class _Array(msgspec.Struct, array_like=True):
    """Any JSON array, such as a prompt's token ids or a conversation. Its items are skipped."""


class _Object(msgspec.Struct):
    """One of SGLang's inputs with an image. With a `role`, it is a turn of a single prompt."""

    role: None = None


class _Indexed(msgspec.Struct):
    """An answer. Its other fields are skipped."""

    index: int


_fields_of = msgspec.json.Decoder(dict[str, Raw]).decode
_items_of = msgspec.json.Decoder(list[Raw]).decode
_encode = msgspec.json.encode
# A list's prompts are all of one kind, which the first byte of the first one tells.
_KINDS = {b'"': list[str], b"[": list[_Array], b"{": list[_Object]}


@dataclass(frozen=True)
class PromptList:
    """A request that can be split. A *part* is the places of some of its prompts, in order."""

    fields: dict[str, Raw]
    columns: dict[str, list[Raw]]  # the fields that have a value for each prompt
    parts: list[list[int]]  # The first has the list's first prompt.

    def body_of(self, part: Sequence[int]) -> bytes:
        own = {name: [column[place] for place in part] for name, column in self.columns.items()}
        return _encode(self.fields | own)


def split(body: Buffer, route: str, most_parts: int) -> PromptList | None:
    """Returns None if the list is too short, or must stay whole."""
    shape = LIST_ROUTES[route]
    try:
        fields = _fields_of(body) if body.count(b":") <= MAX_VALUES else {}
        if _must_stay_whole(fields) or b'_embeds"' in body:
            return None
        [name] = fields.keys() & shape.prompts
        columns = {name: _read_list(fields[name], may_have_objects=name == "input")}
        length = len(columns[name])
        for other in _PER_PROMPT:
            if bytes(fields.get(other, b"")).startswith(b"["):
                columns[other] = _read_column(fields[other], length)
        answers = length * (msgspec.json.decode(fields.get("n", b"1"), type=int | None) or 1)
    except (ValueError, RecursionError):
        return None
    repeated = len(body) - sum(len(fields[each]) for each in columns)
    affordable = (len(body) + _SPARE_BYTES) // repeated
    count = min(most_parts, length, answers // shape.smallest_part, affordable)
    if count < 2:
        return None
    return PromptList(fields, columns, _divide(list(map(bytes, columns[name])), count))


def _must_stay_whole(fields: dict[str, Raw]) -> bool:
    def text(name: str) -> bytes:
        return bytes(fields.get(name, b"null"))

    return (
        any(text(name) not in _UNSET for name in _KEEP_WHOLE)
        or text("encoding_format") not in _JSON_ENCODINGS
        or text("rid").startswith(b'"')  # SGLang numbers the prompts under it, each part from 0.
    )


def _read_list(field: Raw, *, may_have_objects: bool) -> list[Raw]:
    """Raises ValueError unless it lists prompts. A flat list of token ids is only one prompt."""
    text = bytes(field)
    opening = text[1:].lstrip()[:1]
    if opening not in _KINDS or (opening == b"{" and not may_have_objects):
        raise ValueError("it is no list of prompts")
    if text.count(opening) > MAX_VALUES:
        raise ValueError("it has too many values to parse")
    msgspec.json.decode(field, type=_KINDS[opening])
    return _items_of(field)


def _read_column(field: Raw, length: int) -> list[Raw]:
    if bytes(field).count(b",") > MAX_VALUES or len(values := _items_of(field)) != length:
        raise ValueError("it has no value for each prompt")
    return values


def _divide(prompts: list[bytes], count: int) -> list[list[int]]:
    """Gives each group, the largest first, to the part that has the least so far.

    Parts are compared by their numbers of prompts, and then by their bytes.
    """
    groups = _groups(prompts, largest=ceil(len(prompts) / count))
    sized = [(len(group), sum(len(prompts[each]) for each in group), group) for group in groups]
    parts: list[tuple[int, int, list[int]]] = [(0, 0, []) for _ in range(count)]
    for length, size, group in sorted(sized, reverse=True):
        had_length, had_size, places = parts[0]
        places += group
        heapq.heapreplace(parts, (had_length + length, had_size + size, places))
    return sorted(sorted(places) for _, _, places in parts if places)


def _groups(prompts: list[bytes], largest: int) -> Iterator[list[int]]:
    """Yields the places of prompts that are equal, or share a long prefix that not all have.

    A group that is too large for one part is divided again by the same rule. So a system prompt
    that all have keeps nothing together, and neither does a list of one prompt's copies.
    """
    pending = [sorted(range(len(prompts)), key=prompts.__getitem__)]
    while pending:
        group = pending.pop()
        first = prompts[group[0]]
        last = prompts[group[-1]]
        if len(group) <= largest or first == last:
            yield from (group[start : start + largest] for start in range(0, len(group), largest))
            continue
        # The prompts are sorted, so all have the prefix that the first and the last share.
        end = _shared_length(first, last) + _LONG_PREFIX
        starts = [prompts[place][:end] for place in group]
        for _, rows in groupby(range(len(group)), key=starts.__getitem__):
            pending.append([group[row] for row in rows])


def _shared_length(one: bytes, other: bytes) -> int:
    view = memoryview(other)
    return bisect_left(range(len(other)), True, key=lambda end: not one.startswith(view[: end + 1]))


def merge(replies: Sequence[Buffer], parts: Sequence[Sequence[int]], route: str) -> bytes | None:
    """The reply that one engine would have given, or None if these have an unknown shape.

    Fields other than the answers and the usage, such as the id, are those of the first reply.
    """
    name = LIST_ROUTES[route].answers
    try:
        documents = list(map(_fields_of, replies))
        lists = [_items_of(document[name]) for document in documents]
        per_prompt = len(lists[0]) // len(parts[0])  # which is `n`
        answers: dict[int, dict[str, Any]] = {}
        for part, items in zip(parts, lists, strict=True):
            indexes = [msgspec.json.decode(item, type=_Indexed).index for item in items]
            if not per_prompt or sorted(indexes) != list(range(per_prompt * len(part))):
                return None
            for own_index, item in zip(indexes, items, strict=True):
                row, choice = divmod(own_index, per_prompt)
                index = part[row] * per_prompt + choice
                answers[index] = _fields_of(item) | {"index": index}
        merged: dict[str, Any] = documents[0] | {name: [answers[n] for n in range(len(answers))]}
        if "usage" in merged:
            merged["usage"] = _sum([msgspec.json.decode(each["usage"]) for each in documents])
    except (KeyError, ValueError, RecursionError):
        return None
    if "metrics" in merged:  # vLLM gives these timings only for a request with a single prompt.
        merged["metrics"] = None
    return _encode(merged)


def _sum(values: list[Any]) -> Any:
    """Adds up counts, and objects of counts. Some engines leave out a detail that would be 0."""
    given = [value for value in values if value is not None]
    if given and all(type(value) in (int, float) for value in given):
        return sum(given)
    if given and all(type(value) is dict for value in given):
        names = dict.fromkeys(name for value in given for name in value)
        return {name: _sum([value.get(name) for value in given]) for name in names}
    return given[0] if given else None
