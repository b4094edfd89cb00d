"""Rewrites a named client's request, so that an engine keeps it apart from every other's.

The engine gets the document that the router read, written out again, with each long string as a
view of the original. So no media is copied, and no repeated key, encoding or compression can make
the engine read something else.
"""

import json
from collections.abc import Collection, Iterator, Sequence, Set
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, NamedTuple, cast

from ..http.errors import Refusal
from ..http.headers import Priority
from ..http.routes import NO_MODEL_PATHS
from ..media.hints import Demand, RoutingHints, hints_of_document, hints_of_form, read_demand
from ..media.multipart import is_form, split_form
from ..media.skeleton import Skeleton, Span, chunks_of
from ..media.template import File, Template
from .media_names import MediaNamer
from .scope import UNSCOPED, Scope, model_not_allowed

# Where each kind of engine takes a cache salt or a uuid, according to its source code. An engine
# that the router does not recognise is sent vLLM's fields, since most servers follow vLLM.
_VLLM_IGNORES_SALT = ("/cohere/", "/v2/embed", "/v1/audio/")
_VLLM_DROPS_UUIDS = ("/v1/messages", "/v1/systemone")
_SGLANG_TAKES_SALT = NO_MODEL_PATHS | {
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
    "/generate",
}
_INVOCATIONS = "/invocations"
# On `/invocations`, an engine picks its handler by the first of these fields that the body has.
_HANDLERS = {
    "questions": "/v1/systemone",
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "input": "/v1/embeddings",
    "query": "/v1/rerank",
    **dict.fromkeys(("queries", "text_1", "data_1"), "/v1/score"),
}

# Beside `model`, these are the ways in which a request can make an engine use other weights.
# On `/invocations`, vLLM puts this header's value in place of the body's `model`.
ADAPTER_HEADER = "x-amzn-sagemaker-adapter-identifier"
# With these fields, SGLang and llama.cpp choose an adapter by an id that the router cannot check.
_BY_ID = ("lora_id", "lora")
_ADAPTER_FIELDS = ("lora_path", *_BY_ID)
# The first words of the types that a part of a chat message can have.
_USUAL_PARTS = frozenset(
    {"text", "image", "video", "audio", "file", "output", "prompt", "refusal", "tool"}
    | {"thinking", "reasoning"}
)

_SCOPING_FIELDS = {b"cache_salt", b"priority", *map(str.encode, _ADAPTER_FIELDS)}
_FORM_FIELD = b'%b\r\nContent-Disposition: form-data; name="%b"\r\n\r\n%b\r\n'

_encode = json.JSONEncoder(separators=(",", ":")).encode


class Uncached(StrEnum):
    """Why keeping a client apart kept its request from using a cache."""

    URL = "url"
    LLAMA_CPP = "llama.cpp"


@dataclass(slots=True)
class BodyPrefix:
    """The fields that the router puts first in a body. They differ by the kind of engine."""

    scope: Scope
    route: str  # the route whose handler the engine will run
    fields: dict[str, Any] = field(default_factory=dict)
    has_media: bool = False
    has_one_time_names: bool = False  # Media sent by URL got random uuids, so it is never cached.
    is_whole_body: bool = False  # The client's document has no other field.
    delimiter: bytes | None = None  # the line between parts, if the body is a form
    has_unlisted_tag: bool = False  # The body names `x:latest`, and the key lists only `x`.

    @property
    def response_id(self) -> str | None:
        return self.fields.get("request_id")

    def set_model(self, model: str) -> None:
        """Updates the response id, which encodes the model, after the request's alias has moved."""
        if self.response_id:
            self.fields["request_id"] = self.scope.for_model(self.response_id, model)

    def for_engine(self, kind: str | None, *, is_copy: bool = False) -> bytes:
        """Returns the first bytes of the body. Raises a Refusal if that engine would leak it."""
        scope = self.scope
        fields = self.fields.copy()
        if self.has_unlisted_tag and kind in ("sglang", "vllm"):
            # Only Ollama takes `x:latest` for `x`. SGLang takes it for an adapter called `latest`.
            raise model_not_allowed(scope.models or ())
        if scope.needs_isolation and (
            leak := _find_leak(kind, self.route, has_media=self.has_media)
        ):
            advice = f"The operator can give this client `cache_group: {UNSCOPED}`."
            message = f"Other clients could detect this request, since {leak}. {advice}"
            raise Refusal(400, "cannot_be_scoped", message)
        if _refuses_salt(kind, self.route):
            fields.pop("cache_salt", None)
        if kind == "sglang" and scope.priority is not Priority.HIGH:
            fields.pop("priority", None)  # SGLang runs a request with any priority first.
        if self.uncached_on(kind) is Uncached.LLAMA_CPP:
            fields["cache_prompt"] = False
        if is_copy and self.response_id:  # Two engines must not store responses under one id.
            fields["request_id"] += "-trial"
        if self.delimiter is None:
            is_last = self.is_whole_body or not fields
            return _encode(fields)[:-1].encode() + (b"" if is_last else b",")
        texts = ((name, _encode(value).strip('"')) for name, value in fields.items())
        return b"".join(_FORM_FIELD % (self.delimiter, n.encode(), v.encode()) for n, v in texts)

    def uncached_on(self, kind: str | None) -> Uncached | None:
        # llama.cpp has no salt and keeps every prompt, so with two groups neither may use that.
        if kind == "llama.cpp" and not self.scope.is_alone:
            return Uncached.LLAMA_CPP
        # The built-in engine keeps media apart by the salt, and ignores uuids.
        return Uncached.URL if self.has_one_time_names and kind != "limpet" else None


class Scoped(NamedTuple):
    """A request as the router read it. An engine gets `prefix`, and then `template`."""

    hints: RoutingHints
    demand: Demand
    adapters: Collection[str | None]  # chosen by an engine's own field; None if not by name
    prefix: BodyPrefix
    template: Template
    files: Sequence[File] = ()


def scope_body(
    skeleton: Skeleton,
    content_type: str,
    session_id: str | None,
    route: str,
    scope: Scope,
    immutable_urls: Sequence[str] = (),
) -> Scoped:
    """Rewrites a JSON body or a form. Raises a Refusal if the router cannot read all of it."""
    try:
        if is_form(content_type):
            return _scope_form(skeleton, content_type, session_id, BodyPrefix(scope, route))
        return _scope_document(skeleton, session_id, BodyPrefix(scope, route), immutable_urls)
    except json.JSONDecodeError as error:
        cause = f"it is not JSON ({error.msg})"
    except RecursionError:
        cause = "it is nested too deeply"
    except ValueError as error:
        cause = "it is not UTF-8" if isinstance(error, UnicodeError) else str(error)
    message = f"The router must read a body to keep clients apart, but {cause}."
    raise Refusal(400, "unreadable_body", message)


def _scope_form(
    skeleton: Skeleton, content_type: str, session_id: str | None, prefix: BodyPrefix
) -> Scoped:
    form = split_form(skeleton.body, content_type)
    if own := _SCOPING_FIELDS.intersection(each.name for each in form.fields):
        raise ValueError(f"a form may not set {min(own).decode()}")
    if salt := prefix.scope.salt:
        prefix.fields["cache_salt"] = salt
    prefix.delimiter = form.delimiter
    prefix.has_media = True
    hints = hints_of_form(form, session_id, salt)
    prefix.has_unlisted_tag = prefix.scope.has_unlisted_tag([hints.model])
    rest = slice(skeleton.body.index(form.delimiter), len(skeleton.body))
    template = Template(skeleton.body, [rest], is_needed=True)
    return Scoped(hints, Demand(hints.tokens), (), prefix, template)


def _scope_document(
    skeleton: Skeleton, session_id: str | None, prefix: BodyPrefix, immutable_urls: Sequence[str]
) -> Scoped:
    document = skeleton.parse()
    scope = prefix.scope
    fields = prefix.fields
    if not skeleton.is_whole:
        raise ValueError("it is too intricate: over 100,000 values, or 8 MiB outside long strings")
    given_route = prefix.route
    prefix.route = _handled_as(prefix.route, document.keys())
    salt = _own_salt(document.get("cache_salt"), skeleton, scope)
    document["cache_salt"] = salt  # Placement must see the salt that the engine will.
    hints = hints_of_document(document, skeleton, session_id)
    del document["cache_salt"]
    if salt:
        fields["cache_salt"] = salt
    if scope.priority is not Priority.HIGH:
        asked = document.pop("priority", None)
        if asked is not None:
            fields["priority"] = scope.cap_priority(asked)
    wants_cache = document.pop("cache_prompt", None)
    if type(wants_cache) is bool:
        fields["cache_prompt"] = wants_cache
    if prefix.route == "/v1/responses":
        document.pop("request_id", None)
        fields["request_id"] = scope.new_response_id(hints.model, hints.request_id)

    namer = MediaNamer(scope, skeleton, given_route, immutable_urls)
    namer.name(document, salt)
    prefix.has_media = namer.has_media or bool(hints.media)
    prefix.has_one_time_names = namer.has_one_time_names
    prefix.is_whole_body = not document
    template = namer.template_of(document, is_needed=True)
    first, *rest = template.pieces
    template.pieces = [cast(bytes, first)[1:], *rest]  # The prefix has the opening brace.
    demand = read_demand(document, skeleton, hints)
    adapters = () if scope.models is None else _adapters_in_body(document, skeleton, prefix.route)
    prefix.has_unlisted_tag = scope.has_unlisted_tag([hints.model, *adapters])
    return Scoped(hints, demand, adapters, prefix, template, namer.files)


def _own_salt(given: object, skeleton: Skeleton, scope: Scope) -> str | list[str] | None:
    def wrap(salt: object) -> str:
        return scope.name("salt", chunks_of(skeleton.text(str(salt))))

    if not given:
        return scope.salt
    return list(map(wrap, given)) if type(given) is list else wrap(given)  # SGLang takes a list


def _handled_as(route: str, fields: Set[str]) -> str:
    """Returns the route whose handler an engine runs for a body with these fields, if known."""
    if route != _INVOCATIONS:
        return route
    return next((handler for name, handler in _HANDLERS.items() if name in fields), route)


def _find_leak(kind: str | None, route: str, *, has_media: bool) -> str | None:
    """Says why such a request would land in a cache that every client shares, if it would."""
    if route == _INVOCATIONS:
        return f"the router cannot tell which API this body on {route} is for"
    if kind == "vllm" and route.startswith(_VLLM_IGNORES_SALT):
        return f"vLLM takes no cache salt on {route}"
    if kind == "vllm" and has_media and route.startswith(_VLLM_DROPS_UUIDS):
        return f"vLLM takes no name for an image on {route}, as it does on chat and Responses"
    if kind == "sglang" and route not in _SGLANG_TAKES_SALT:
        return f"SGLang takes no cache salt on {route}"
    if kind == "sglang" and has_media:
        return "SGLang has one cache of encoded media, whatever the salt"
    if kind == "nim":
        return "NIM 1 takes no cache salt"
    return None


def _refuses_salt(kind: str | None, route: str) -> bool:
    """Whether that engine answers 400 to `cache_salt`, as to any field that it does not know."""
    return kind == "nim" or (kind == "sglang" and route == "/v1/decisions")


def _adapters_in_body(document: dict[str, Any], skeleton: Skeleton, route: str) -> set[str | None]:
    """Returns the adapters that a body chooses. None stands for one with no readable name."""
    paths = document.get("lora_path") or []  # SGLang reads this field.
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
