"""A request's `mm_processor_kwargs`: which it may set, and how high."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from ..errors import RequestError
from ..records import Kind
from .loading import LoadedModel
from .processor_options import options_by_kind, sort_options

# Qwen-VL counts `size` in pixels, and has no bound of its own. This is Qwen3-VL's default.
_LARGEST_IMAGE_SIZE = 4096**2
_EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}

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
    """Lays a request's options over the engine's. What the operator has set is a ceiling."""

    def __init__(self, model: LoadedModel, operators: Mapping[str, object]) -> None:
        self._processor, self._family = processor, family = model.processor, model.family
        self._engines = options_by_kind(processor, family.kinds, model.processor_kwargs)
        self._operators = options_by_kind(processor, family.kinds, operators)

    def merge(
        self, asked: Mapping[str, object], kinds: Collection[Kind]
    ) -> dict[Kind, dict[str, Any]]:
        """The options for each of `kinds`. Those that change nothing leave the cache key alone."""
        try:
            by_kind = sort_options(self._processor, self._family.kinds, asked)
            return {
                kind: self._engines[kind] | self._changes(kind, by_kind[kind]) for kind in kinds
            }
        except ValidationError as error:
            problem = error.errors(include_input=False)[0]
            cause = f"{problem['loc'][0]}: {problem['msg']}"
        except ValueError as error:
            cause = str(error)
        raise RequestError(f"mm_processor_kwargs: {cause}", param="mm_processor_kwargs")

    def _changes(self, kind: Kind, asked: Mapping[str, Any]) -> dict[str, Any]:
        given = {name: value for name, value in asked.items() if value is not None}
        if not given:
            return {}
        _Types.model_validate(given)
        media_processor = getattr(self._processor, f"{kind}_processor")
        current = media_processor._merge_and_standardize_kwargs(**self._engines[kind])
        current["do_sample_frames"] = self._engines[kind].get("do_sample_frames", True)

        usual = dict(current["size"])
        size = usual | given.pop("size", {})
        size |= {edge: given.pop(name) for name, edge in _EDGES.items() if name in given}
        changes = {name: value for name, value in given.items() if value != current.get(name)}
        if size != usual:
            self._check_size(kind, size, usual)
            # The engine's own `min_pixels` and `max_pixels` would win over `size`.
            changes |= {name: size[_EDGES[name]] for name in _EDGES.keys() & self._engines[kind]}
            changes["size"] = size
        for name in changes.keys() - _EDGES.keys():
            self._check(kind, name, changes[name])
        return changes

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


def _too_high(name: str, most: object) -> ValueError:
    limit = "off" if most is False else f"at most {most}"
    return ValueError(f"on this engine, {name} is {limit}; see its --mm-processor-kwargs")
