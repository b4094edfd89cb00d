"""Tells when URLs that differ name one file. Each signature makes a new key, and so a miss."""

import re
from collections.abc import Collection, Iterator
from typing import Any

from limpet.router.media.digest import digest_media

_SIGNING_PARAMETER = re.compile(
    r"(x-(amz|goog|oss)-[\w-]+|signature|expires|token"
    r"|awsaccesskeyid|googleaccessid|ossaccesskeyid|policy|key-pair-id"
    r"|sig|s[eprtv]|spr|sk(oid|tid|[estv]))=",  # Azure
    re.IGNORECASE,
)


def find_signed(body: Any, media: Collection[int]) -> Iterator[tuple[int, int]]:
    """For each signed URL among `media`, its key and the key that it would have unsigned."""
    for url in _urls(body):
        address, _, query = url.partition("?")
        parameters = query.split("&")
        kept = [parameter for parameter in parameters if not _SIGNING_PARAMETER.match(parameter)]
        if kept != parameters and (key := digest_media(url)) in media:
            yield key, digest_media(f"{address}?{'&'.join(kept)}")


def _urls(root: Any) -> Iterator[str]:
    pending = [root]
    while pending:
        match pending.pop():
            case str(text) if text.startswith(("https://", "http://")):
                yield text
            case list(items):
                pending += items
            case dict(fields):
                pending += fields.values()
