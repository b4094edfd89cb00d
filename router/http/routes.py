"""Lists the paths that may reach an engine.

A path is matched before any percent-decoding, and the engine gets the spelling listed here. So a
client cannot reach a forbidden route by spelling it differently.
"""

import re
from collections.abc import Iterable

INFERENCE_PATHS = frozenset(
    {
        # OpenAI
        *("/v1/chat/completions", "/v1/completions", "/v1/embeddings"),
        *("/v1/responses", "/v1/responses/input_tokens"),
        *("/v1/audio/transcriptions", "/v1/audio/translations", "/v1/audio/speech"),
        # Anthropic
        *("/v1/messages", "/v1/messages/count_tokens"),
        # vLLM
        *("/rerank", "/v1/rerank", "/v2/rerank", "/score", "/v1/score", "/v2/embed"),
        *("/pooling", "/classify", "/tokenize", "/detokenize", "/invocations"),
        *("/v1/chat/completions/batch", "/inference/v1/generate"),
        *("/cohere/v2/chat", "/generative_scoring", "/v1/decisions", "/v1/systemone"),
        *("/v1/chat/completions/render", "/v1/completions/render"),
        *("/v1/messages/render", "/v1/responses/render"),
        *("/v1/chat/completions/derender", "/v1/completions/derender"),
        # SGLang
        *("/generate", "/encode", "/v1/classify", "/v1/tokenize", "/v1/detokenize"),
        # llama.cpp
        *("/completion", "/completions", "/chat/completions", "/infill", "/apply-template"),
        *("/embedding", "/embeddings", "/reranking", "/v1/reranking"),
    }
)
# These take a prompt but run no model, so they warm no cache on the GPU.
NO_MODEL_PATHS = frozenset(
    path
    for path in INFERENCE_PATHS
    if path.endswith(("tokenize", "render", "input_tokens", "count_tokens", "apply-template"))
)
# On these, `stream` asks for server-sent events.
EVENT_PATHS = frozenset(
    {
        *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"),
        *("/inference/v1/generate", "/cohere/v2/chat", "/generate"),
        *("/completion", "/completions", "/chat/completions", "/infill"),
    }
)
# Only for GET: on llama.cpp, a POST to `/props` changes the server.
READ_ONLY_PATHS = frozenset(
    {"/version", "/tokenizer_info", "/props", "/models", "/model_info", "/get_model_info"}
)

LOAD_ADAPTER = "/v1/load_lora_adapter"
UNLOAD_ADAPTER = "/v1/unload_lora_adapter"
# These paths need the admin key, and go to every engine of a model. Each maps to its method.
FLEET_CALLS = dict.fromkeys(
    (
        *(LOAD_ADAPTER, UNLOAD_ADAPTER, "/sleep", "/wake_up", "/release_kv_cache_memory"),
        *("/pause", "/resume", "/abort_requests", "/collective_rpc"),
        *("/init_weight_transfer_engine", "/shutdown_weight_transfer_engine"),
        *("/start_weight_update", "/start_draft_weight_update", "/update_weights"),
        *("/finish_weight_update", "/update_weight_version"),
        *("/reset_prefix_cache", "/reset_mm_cache", "/reset_encoder_cache"),
    ),
    "POST",
) | dict.fromkeys(
    ("/is_sleeping", "/is_paused", "/get_world_size", "/weight_info", "/server_info"), "GET"
)

# The status page, its files, and the two paths that redirect to it. None needs a key.
PAGE_FILES = ("icon.svg", "style.css", "poll.js", "elements.js", "charts.js", "show.js")
PAGE_PATHS = frozenset({"/", "/status", "/status/", *(f"/status/{name}" for name in PAGE_FILES)})

BATCH_PATH = re.compile(r"/v1/(files|batches)(/[\w-]{1,200}){0,2}", re.ASCII)
ONE_MODEL = "/v1/models/"
RESPONSE_ID = re.compile(r"[\w-]{1,200}", re.ASCII)
STORED_RESPONSE = re.compile(rf"/v1/responses/({RESPONSE_ID.pattern})(/cancel|/input_items)?", re.A)

_PLAIN_PATH = re.compile(r"(/[\w~:-][\w~:.-]*)+/?", re.ASCII)
_CHANGES_A_SERVER = re.compile(
    r"/(sleep|wake_up|pause|resume|collective_rpc|abort_requests?|scale_elastic_ep|flush_cache"
    r"|(un)?load_lora_adapter|(start|stop)_profile|reset_\w+_cache|(release|resume)_\w*memory\w*"
    r"|\w*weight\w*|checkpoint/\w+|fault_tolerance/apply|configure_logging|set_internal_state"
    # SGLang's own
    r"|(pause|continue)_generation|slow_down|freeze_gc|set_trace_level|pd_role_switch"
    r"|load_lora_adapter_from_tensors|(start|stop|dump)_expert_distribution_record"
    r"|(add|remove)_external_corpus|(hicache|unified-cache|dumper)/.+|\w*hicache\w*"
    r"|\w*transfer_engine_info)/?$",
    re.IGNORECASE,
)


def is_for_operators(method: str, path: str) -> bool:
    return path.startswith("/admin/") or FLEET_CALLS.get(path) == method


def under_a_model(forwarded: Iterable[str]) -> re.Pattern[str]:
    """Returns a pattern that parts `/admin/models/MODEL/ROUTE` into the model and the route.

    A model's name may hold slashes, even as its first character, so the longest known route wins.
    """
    own = ("/health", "/ready", "/ping", "/metrics", "/v1/models")
    paths = map(re.escape, sorted({*forwarded, *READ_ONLY_PATHS, *FLEET_CALLS, *own}))
    routes = (route[1:] for route in (*paths, STORED_RESPONSE.pattern, f"{ONE_MODEL}.+"))
    return re.compile(f"/+admin/+models/(.*?[^/])/+({'|'.join(routes)})/*", re.ASCII)


def route_for(url: str) -> str:
    """Where a batch's line with this url is sent. Azure's leave out the /v1, which vLLM needs."""
    return f"/v1{url}" if url in ("/chat/completions", "/responses") else url


def without_stray_slashes(path: str) -> str:
    """Drops doubled and trailing slashes, except in a model's name, which may contain them."""
    if path.startswith(ONE_MODEL) and path.removeprefix(ONE_MODEL).strip("/"):
        return path
    return "/" + "/".join(filter(None, path.split("/")))


def check_extra_path(path: str) -> str:
    if not _PLAIN_PATH.fullmatch(path):
        raise ValueError(f"{path!r} is not a plain path such as /v1/ocr")
    if _CHANGES_A_SERVER.search(path):
        raise ValueError(f"{path} changes a server, so it is never forwarded")
    if path.rstrip("/").lower().endswith("server_info"):
        raise ValueError(f"{path} may show a server's secrets, so only the admin key reads it")
    return path
