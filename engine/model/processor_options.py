"""Sorts a processor's options into those for images and those for video."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import StartupError
from ..records import Kind

# These describe how the engine and the processor talk, which is not the operator's to change.
_RESERVED = {
    "data_format",
    "device",
    "input_data_format",
    "return_metadata",
    "return_row_col_info",
    "return_tensors",
    "video_metadata",
}


def options_by_kind(
    processor: Any, kinds: Sequence[Kind], asked: Mapping[str, object]
) -> dict[Kind, dict[str, Any]]:
    """`sort_options` for the operator's flag."""
    try:
        return sort_options(processor, kinds, asked)
    except ValueError as error:
        raise StartupError(f"--mm-processor-kwargs: {error}") from None


def sort_options(
    processor: Any, kinds: Sequence[Kind], asked: Mapping[str, object]
) -> dict[Kind, dict[str, Any]]:
    """An option goes to each processor that knows it, or only to the one that it is nested under.

    Raises ValueError for an option that none knows, which a processor itself would ignore.
    """
    known = {kind: option_names(getattr(processor, f"{kind}_processor")) for kind in kinds}
    _refuse_unknown(asked, {f"{kind}s_kwargs" for kind in kinds}.union(*known.values()))
    options = {}
    for kind, names in known.items():
        nested = asked.get(f"{kind}s_kwargs", {})
        if not isinstance(nested, dict):
            raise ValueError(f"{kind}s_kwargs must be a JSON object")
        _refuse_unknown(nested, names)
        options[kind] = {name: value for name, value in asked.items() if name in names} | nested
    return options


def option_names(media_processor: Any) -> set[str]:
    return set(media_processor.valid_kwargs.__annotations__) - _RESERVED


def _refuse_unknown(asked: Mapping[str, object], known: set[str]) -> None:
    if unknown := asked.keys() - known:
        raise ValueError(
            f"unknown option {min(unknown)[:80]!r}; this model's are {', '.join(sorted(known))}"
        )
