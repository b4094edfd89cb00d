"""Finds the keys that a request carries. They are only ever compared as digests."""

import hashlib
import re
from base64 import b64decode
from collections.abc import Iterator
from contextlib import suppress
from urllib.parse import unquote

from multidict import MultiMapping

from ..http.errors import Refusal

_ITEM = re.compile(r'[^\s,;&?"]+')  # of a list, a cookie or a query
_WORD = re.compile(r"[\w.~+-]+")


def offered_digests(headers: MultiMapping[str]) -> list[bytes]:
    """Of the first bearer token, and then of `x-api-key`."""
    bearers = (value.partition(" ") for value in headers.getall("authorization", ()))
    tokens = [key.strip() for scheme, _, key in bearers if scheme.lower() == "bearer"]
    return [digest(key) for key in (*tokens[:1], headers.get("x-api-key")) if key]


def basic_credentials(value: str) -> tuple[str, str]:
    """The user and the password in a header of the Basic scheme. For any other, both are empty."""
    if value[:5].lower() == "basic":
        with suppress(ValueError):
            # The decoder skips spaces and surplus padding, and some clients leave the padding out.
            user, _, password = b64decode(value[5:] + "==").decode("latin-1").partition(":")
            return user, password
    return "", ""


def possible_keys(value: str) -> Iterator[str]:
    """Each part of a header's value that could be a key, whatever the scheme or the syntax."""
    user, password = basic_credentials(value)
    for text in {value, unquote(value), user, password, f"{user}:{password}"} - {"", ":"}:
        # A key may hold any punctuation, so the text is cut coarsely as well as finely.
        for item in {*text.split(), *_ITEM.findall(text)}:
            yield item
            yield item.partition("=")[2]
        yield from _WORD.findall(text)


def digest(key: str) -> bytes:
    """The time that it takes to compare or look up a digest says nothing about a key."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def wrong_key() -> Refusal:
    message = "The key is missing or wrong. Send it as `Authorization: Bearer KEY`."
    return Refusal(401, "invalid_api_key", message, {"WWW-Authenticate": "Bearer"})
