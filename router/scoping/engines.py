"""What each kind of engine cannot keep apart, by its source.

An engine that the router does not recognise is sent vLLM's fields, as most servers follow vLLM.
"""

from collections.abc import Set

from ..http.routes import NO_MODEL_PATHS

_VLLM_IGNORES_SALT = ("/cohere/", "/v2/embed", "/v1/audio/")
_VLLM_DROPS_UUIDS = ("/v1/messages", "/v1/systemone")
_SGLANG_TAKES_SALT = NO_MODEL_PATHS | {
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
    "/generate",
}
_INVOCATIONS = "/invocations"
# The fields by which engines choose a handler there. Of those that a body has, the first counts.
_HANDLERS = {
    "questions": "/v1/systemone",
    "messages": "/v1/chat/completions",
    "prompt": "/v1/completions",
    "input": "/v1/embeddings",
    "query": "/v1/rerank",
    **dict.fromkeys(("queries", "text_1", "data_1"), "/v1/score"),
}


def handled_as(route: str, fields: Set[str]) -> str:
    """The route whose handler an engine runs for a body with these fields, if that is known."""
    if route != _INVOCATIONS:
        return route
    return next((handler for name, handler in _HANDLERS.items() if name in fields), route)


def find_gap(kind: str | None, route: str, *, has_media: bool) -> str | None:
    """Why such a request would land in a cache that every client shares, if it would."""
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


def refuses_salt(kind: str | None, route: str) -> bool:
    """Whether it answers 400 to a field that it does not know."""
    return kind == "nim" or (kind == "sglang" and route == "/v1/decisions")
