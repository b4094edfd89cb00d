"""The processor options of a request and of its parts: which they may set, and how high."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..errors import RequestError, unsupported
from ..records import Kind, MediaRef
from .loading import LoadedModel
from .processor_options import option_names, options_by_kind, sort_options

# Qwen-VL counts `size` in pixels, and has no bound of its own. This is Qwen3-VL's default.
_LARGEST_IMAGE_SIZE = 4096**2
_EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}
_SYNONYMS = {"nframes": "num_frames"}  # qwen-vl-utils' name
_HIGH_DETAIL = ("high", "original")

_Options = dict[str, Any]
_Count = Annotated[int, Field(ge=1, le=10**9)]


class _Types(BaseModel):
    """What each option that a request may change must look like."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    do_image_splitting: bool | None = None
    do_pan_and_scan: bool | None = None
    do_sample_frames: bool | None = None
    fps: float | None = Field(default=None, gt=0, le=1000)
    max_frames: _Count | None = None
    max_pixels: _Count | None = None
    min_frames: _Count | None = None
    min_pixels: _Count | None = None
    num_frames: _Count | None = None
    size: dict[str, _Count] | None = None


class RequestOptions:
    """Lays a request's options over the engine's, and a part's over both.

    What the operator has set is a ceiling. Options that change nothing leave the cache key alone.
    """

    def __init__(self, model: LoadedModel, operators: Mapping[str, object]) -> None:
        self._processor, self._family = processor, family = model.processor, model.family
        self._engines = options_by_kind(processor, family.kinds, model.processor_kwargs)
        self._operators = options_by_kind(processor, family.kinds, operators)

    def merge(self, asked: Mapping[str, object], media: Sequence[MediaRef]) -> list[_Options]:
        """The options for each of `media`, given the request's `mm_processor_kwargs`."""
        with _blaming("mm_processor_kwargs"):
            by_kind = sort_options(self._processor, self._family.kinds, asked)
            requests = {kind: _checked(by_kind[kind]) for kind in {item.kind for item in media}}
            shared = {kind: self._over_engines(kind, each) for kind, each in requests.items()}
        return [
            self._for_part(item, requests[item.kind]) if item.options else shared[item.kind]
            for item in media
        ]

    def _for_part(self, item: MediaRef, requests: _Options) -> _Options:
        kind, own = item.kind, dict[str, Any]()
        for option in item.options:
            name = _SYNONYMS.get(option.name, option.name)
            self._require_known(kind, name, option.param)
            with _blaming(option.param):
                if own.setdefault(name, option.value) != option.value:
                    raise ValueError(f"the part sets {name} twice, to different values")
                # Each is tried alone, so that a refusal can name the field at fault.
                if name == "detail":
                    _check_detail(kind, option.value)
                else:
                    self._over_engines(kind, _checked({name: option.value}))
        with _blaming(item.param):
            detail = own.pop("detail", "auto")
            implied = self._for_detail(detail, requests) if kind == "image" else {}
            return self._over_engines(kind, _overlay(requests, implied, _checked(own)))

    def _require_known(self, kind: Kind, name: str, param: str) -> None:
        allowed = {*self._family.request_options}
        if "size" in allowed:
            allowed |= _EDGES.keys()
        known = {"detail"} | (allowed & option_names(self._media_processor(kind)))
        if name not in known:
            takes = ", ".join(sorted(known))
            raise unsupported(param, f"this model's {kind} parts take only {takes}")

    def _for_detail(self, detail: str, requests: _Options) -> _Options:
        """What an image's `detail` means for this model. It never asks for more than is allowed."""
        current = _overlay(self._current("image"), requests)
        tiling, most = self._family.tiling, self._family.low_detail_pixels
        if detail == "low" and most:
            return {"size": {edge: min(size, most) for edge, size in current["size"].items()}}
        if detail == "low" and tiling and current.get(tiling):
            return {tiling: False}
        if detail in _HIGH_DETAIL and tiling and self._operators["image"].get(tiling) is not False:
            return {tiling: True}
        return {}

    def _media_processor(self, kind: Kind) -> Any:
        return getattr(self._processor, f"{kind}_processor")

    def _current(self, kind: Kind) -> _Options:
        """Every option as the engine has it, with those that are left to the model."""
        current = self._media_processor(kind)._merge_and_standardize_kwargs(**self._engines[kind])
        sampling = self._engines[kind].get("do_sample_frames", True)
        return {**current, "size": dict(current["size"]), "do_sample_frames": sampling}

    def _over_engines(self, kind: Kind, asked: _Options) -> _Options:
        if not asked:
            return self._engines[kind]
        current = self._current(kind)
        wanted = _overlay(current, asked)
        changes = {name: wanted[name] for name in asked if wanted[name] != current.get(name)}
        if size := changes.get("size"):
            self._check_size(kind, size, current["size"])
            # The engine's own `min_pixels` and `max_pixels` would win over `size`.
            changes |= {name: size[_EDGES[name]] for name in _EDGES.keys() & self._engines[kind]}
        for name in changes.keys() - _EDGES.keys():
            self._check(kind, name, changes[name])
        return self._engines[kind] | changes

    def _check(self, kind: Kind, name: str, value: Any) -> None:
        if name not in self._family.request_options:
            raise ValueError(f"only the operator can change {name}, with --mm-processor-kwargs")
        ceilings = self._operators[kind]
        if name == "do_sample_frames":
            # With sampling off, every frame is kept.
            if not value and (limits := ceilings.keys() & {"fps", "max_frames", "num_frames"}):
                raise _too_high(min(limits), ceilings[min(limits)])
        elif name != "size" and ceilings.get(name) is not None and value > ceilings[name]:
            raise _too_high(name, ceilings[name])

    def _check_size(self, kind: Kind, size: Mapping[str, int], usual: Mapping[str, int]) -> None:
        if size.keys() != usual.keys():
            raise ValueError(f"this model's size has only {' and '.join(usual)}")
        most = max(usual.values())
        # A video's frames are all in memory at once, so their size can only be lowered.
        if kind == "image" and not self._operators[kind].keys() & {"size", "max_pixels"}:
            most = max(most, _LARGEST_IMAGE_SIZE)
        if max(size.values()) > most:
            raise _too_high(f"the size of {kind}s", most)


def _checked(asked: Mapping[str, Any]) -> _Options:
    """Checks types, and writes `min_pixels` and `max_pixels` as the edges of `size`."""
    given = {name: value for name, value in asked.items() if value is not None}
    _Types.model_validate(given)
    edges = {edge: given.pop(name) for name, edge in _EDGES.items() if name in given}
    return _overlay(given, {"size": edges}) if edges else given


def _overlay(*layers: _Options) -> _Options:
    """The last layer to set an option wins. Each edge of `size` counts as an option."""
    merged: _Options = {}
    for layer in layers:
        size = {"size": merged.get("size", {}) | layer["size"]} if "size" in layer else {}
        merged |= layer | size
    return merged


def _check_detail(kind: Kind, detail: object) -> None:
    if detail not in ("auto", "default", "low", *_HIGH_DETAIL):
        raise ValueError("must be auto, low, high or original")
    if (kind, detail) == ("video", "low"):
        raise ValueError("a video has no low detail; ask for fewer frames or a smaller size")


@contextmanager
def _blaming(param: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        problem = error.errors(include_input=False)[0]
        cause = f"{problem['loc'][0]}: {problem['msg']}"
        raise RequestError(f"{param}: {cause}", param=param) from None
    except ValueError as error:
        raise RequestError(f"{param}: {error}", param=param) from None


def _too_high(name: str, most: object) -> ValueError:
    limit = "off" if most is False else f"at most {most}"
    return ValueError(f"on this engine, {name} is {limit}; see its --mm-processor-kwargs")
