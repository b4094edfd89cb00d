"""Where everything lies in a prompt. It is worked out once, away from the model's thread."""

from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..records import EncodedMedia, Prompt
from .loading import LoadedModel

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Layout:
    """For each token of a prompt: its cache identity, position, media and reach of attention."""

    # For each token: its id, or its item's digest where it stands for media.
    identities: list[Hashable] = field(repr=False)
    # Each item, with the indices of the tokens that its rows of features replace.
    media: list[tuple[EncodedMedia, Indices]]
    _positions: Indices
    _horizons: Indices

    def positions(self, start: int, end: int) -> Indices:
        """The position ids of a range of tokens, which may run past the prompt into the answer."""
        return _count_on(self._positions, start, end)

    def horizons(self, start: int, end: int) -> Indices:
        """For each token, the index of the last one that it attends to."""
        return _count_on(self._horizons, start, end)

    def features(self, start: int, end: int) -> Iterator[tuple[Indices, dict[str, Tensor]]]:
        """For each item in the range: which tokens are its own, and its rows for them."""
        for item, indices in self.media:
            if start <= indices[-1] and indices[0] < end:
                own = slice(*np.searchsorted(indices, (start, end)))
                tensors = item.tensors.items()
                rows = {name: rows[own] for name, rows in tensors if name.startswith("features")}
                yield indices[own], rows

    def lacks(self, start: int = 0) -> set[bytes]:
        """The keys of the items that reach `start`, and are here only in outline."""
        return {
            item.key for item, indices in self.media if start <= indices[-1] and item.is_outline
        }

    def with_features(self, encoded: Iterable[EncodedMedia]) -> "Layout":
        by_key = {item.key: item for item in encoded}
        return replace(self, media=[(by_key.get(item.key, item), at) for item, at in self.media])


def lay_out(model: LoadedModel, prompt: Prompt) -> Layout:
    token_ids, config = np.array(prompt.token_ids), model.network.config
    placeholders = [config.image_token_id, getattr(config, "video_token_id", -1)]
    is_media = np.isin(token_ids, placeholders)
    rows = [len(item.tensors["features"]) for item in prompt.media]
    if sum(rows) != is_media.sum():
        raise RuntimeError(f"{sum(rows)} rows of features, but {is_media.sum()} placeholders")
    media = list(zip(prompt.media, np.split(is_media.nonzero()[0], np.cumsum(rows)), strict=False))

    identities: list[Hashable] = list(prompt.token_ids)
    for item, indices in media:
        for index in indices.tolist():
            identities[index] = item.key

    horizons = np.arange(len(token_ids))
    if model.family.sees_images_whole:
        run_ends = (is_media & ~np.append(is_media[1:], False)).nonzero()[0]
        horizons[is_media] = run_ends[np.searchsorted(run_ends, horizons[is_media])]

    with torch.inference_mode():
        batch = torch.from_numpy(token_ids).unsqueeze(0)
        positions = model.family.positions(model.network, batch, prompt.media)
    return Layout(identities, media, positions.numpy(), horizons)


def _count_on(values: Indices, start: int, end: int) -> Indices:
    length = values.shape[-1]
    beyond = values[..., -1:] + np.arange(max(start, length), end) - length + 1
    return np.concatenate([values[..., start:end], beyond], axis=-1)
