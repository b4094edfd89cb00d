"""Checks the key that a request carries."""

import hashlib
import hmac
from collections.abc import Iterable

from multidict import MultiMapping
from pydantic import SecretStr

from ..http.errors import Refusal


class Keys:
    """A set of API keys, compared in constant time. An empty set lets everyone in."""

    def __init__(self, keys: Iterable[SecretStr | None]) -> None:
        self._digests = [digest(key.get_secret_value()) for key in keys if key]

    def __bool__(self) -> bool:
        return bool(self._digests)

    def are_in(self, headers: MultiMapping[str]) -> bool:
        offered = offered_digests(headers)
        return sum(hmac.compare_digest(each, own) for each in offered for own in self._digests) > 0

    def require(self, headers: MultiMapping[str]) -> None:
        if self._digests and not self.are_in(headers):
            raise wrong_key()


def offered_digests(headers: MultiMapping[str]) -> list[bytes]:
    """Of the first bearer token, and then of `x-api-key`."""
    bearers = (value.partition(" ") for value in headers.getall("authorization", ()))
    tokens = [key.strip() for scheme, _, key in bearers if scheme.lower() == "bearer"]
    return [digest(key) for key in (*tokens[:1], headers.get("x-api-key")) if key]


def digest(key: str) -> bytes:
    """Digests all have one length, so the time to compare them does not reveal a key's length."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def wrong_key() -> Refusal:
    message = "The key is missing or wrong. Send it as `Authorization: Bearer KEY`."
    return Refusal(401, "invalid_api_key", message, {"WWW-Authenticate": "Bearer"})
