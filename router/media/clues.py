"""Reduces a request to the few numbers that placement needs."""

from dataclasses import dataclass

from .digest import digest_file
from .multipart import split_form
from .parts import find_media
from .skeleton import Buffer, Skeleton


@dataclass(frozen=True, slots=True)
class Clues:
    """What a request says about where it belongs. It holds keys, never content."""

    media: tuple[int, ...] = ()


def read_clues(body: Buffer, content_type: str = "") -> Clues:
    """Never fails: a body that cannot be read gives no clues, and an engine judges it."""
    if content_type[:10].lower() == "multipart/":
        files = (field.content for field in split_form(body, content_type) if field.is_file)
        return Clues(media=tuple(map(digest_file, files)))
    try:
        skeleton = Skeleton(body)
        media = find_media(skeleton.parse(), skeleton)
        return Clues(media=tuple(dict.fromkeys(item.key for item in media)))
    except ValueError:
        return Clues()
