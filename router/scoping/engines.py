"""What each kind of engine cannot keep apart, by its source.

An engine that the router does not recognise is sent vLLM's fields, as most servers follow vLLM.
"""

from ..http.routes import NO_MODEL_PATHS

_VLLM_IGNORES_SALT = ("/cohere/", "/v2/embed", "/v1/audio/")
_VLLM_DROPS_UUIDS = ("/v1/messages", "/v1/systemone")
_SGLANG_TAKES_SALT = NO_MODEL_PATHS | {
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
    *("/generate", "/invocations"),
}


def find_gap(kind: str | None, route: str, *, has_media: bool) -> str | None:
    """Why such a request would land in a cache that every client shares, if it would."""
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
