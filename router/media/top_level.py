"""Finds a JSON object's own fields without building their values, at the speed of a scan."""

import codecs
import re

import msgspec

# Valid to Python's parser, and so to an engine's, but not to msgspec's. JavaScript writes one when
# a text is cut inside an emoji.
_LONE_SURROGATE = re.compile(
    rb"\\u[dD](?:[89abAB]..(?!\\u[dD][c-fC-F])|(?<!\\u[dD][89abAB]..\\u[dD])[c-fC-F]..)"
)

# Those that routing reads. Any other is skipped, however many there are.
_NAMES = (
    *("model", "background", "request_id", "previous_response_id", "prompt_cache_key"),
    *("messages", "input", "features", "images", "image_data", "video_data", "audio_data"),
    *("stream", "cache_salt", "prompt", "token_ids", "input_ids", "session_id"),
)
_ALL = msgspec.json.Decoder(dict[str, msgspec.Raw])
_FOR_ROUTING = msgspec.json.Decoder(
    msgspec.defstruct("Fields", [(name, msgspec.Raw, msgspec.Raw()) for name in _NAMES])
)


def all_fields(source: bytes | bytearray) -> dict[str, bytes] | None:
    """Each field's JSON text, exactly as it is. None unless `source` is a flawless object."""
    try:
        return {name: bytes(value) for name, value in _ALL.decode(_without_bom(source)).items()}
    except ValueError:
        return None


def routing_fields(source: bytes | bytearray) -> dict[str, bytes]:
    """Those that routing reads, in text that may differ a little. Raises ValueError."""
    strict = _LONE_SURROGATE.sub(rb"\\ufffd", _without_bom(source))
    fields = msgspec.structs.asdict(_FOR_ROUTING.decode(strict))
    return {name: bytes(value) for name, value in fields.items() if len(value)}


def _without_bom(source: bytes | bytearray) -> memoryview:
    return memoryview(source)[len(codecs.BOM_UTF8) * source.startswith(codecs.BOM_UTF8) :]
