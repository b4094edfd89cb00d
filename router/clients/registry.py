"""Finds out whose key a request carries. Keys are only ever held and compared as digests."""

import hashlib
import hmac
import logging
import re
import secrets
from base64 import b64decode
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple
from urllib.parse import unquote

from multidict import MultiMapping
from pydantic import SecretStr

from ..config.settings import RouterSettings
from ..http.errors import Refusal
from ..http.headers import JOB, RANKS, Priority
from .client import ANONYMOUS, Client
from .keys import NamedKeys
from .scope import Scope

log = logging.getLogger(__name__)

_ITEM = re.compile(r'[^\s,;&?"]+')  # of a list, a cookie or a query
_WORD = re.compile(r"[\w.~+-]+")


class Holder(NamedTuple):
    """The settings of a key's holder, as a plain tuple so that thousands reach a worker quickly."""

    name: str
    priority: Priority = Priority.NORMAL
    weight: float = 1
    models: frozenset[str] | None = None
    max_concurrent: int | None = None
    tokens_per_minute: int | None = None
    cache_group: str | None = None


class Keyring:
    """All of the router's keys at one moment. It never changes, so a thread can build it."""

    def __init__(self, settings: RouterSettings, named: NamedKeys | None = None) -> None:
        """`named` is None if `clients` is set nowhere. If it is empty, a key is still required."""
        entries = named or {}
        self.asks_for_key = bool(settings.api_key) or named is not None
        self.names = [entry.name for entry in entries.values()]
        self.holders = {_secret_digest(key): Holder(ANONYMOUS.name) for key in settings.api_key}
        for key, entry in entries.items():
            values = (getattr(entry, name) for name in Holder._fields)
            self.holders[_secret_digest(key)] = Holder(*values)
        self.holders_by_name = {holder.name: holder for holder in self.holders.values()}

        operators = [key for key in (settings.admin_key, settings.metrics_key) if key]
        self.admin = _secret_digest(settings.admin_key) if settings.admin_key else None
        self.operators = set(map(_secret_digest, operators))
        self.lengths = set(map(len, [*settings.api_key, *entries, *operators]))

        groups = {each.cache_group or f"client {each.name}" for each in entries.values()}
        if settings.api_key:
            groups.add(f"client {ANONYMOUS.name}")
        self.has_one_group = len(groups) <= 1
        self._priorities = Counter(each.priority for each in set(self.holders.values()))

    def has_rivals(self, priority: Priority) -> bool:
        """Whether more than one client has that priority or a higher one."""
        counts = self._priorities.items()
        return sum(count for each, count in counts if RANKS[each] <= RANKS[priority]) > 1


class ClientRegistry:
    """Maps keys to clients. Once a key is required, no config edit opens the router again."""

    def __init__(self, settings: RouterSettings) -> None:
        self.requires_key = False
        self.has_named = False
        self.aliases = settings.aliases  # They live here since they widen what a key may use.
        self.known_aliases = self.aliases  # This also has any that an edit is about to add.
        self._coming: dict[str, str] = {}
        # A client is built when its key is first used, so a reload is quick even with thousands.
        self._clients: dict[bytes, Client] = {}
        # These two keep replaced keys too: other routers may accept them, so they must not leak.
        self._operators_ever: set[bytes] = set()
        self._key_lengths: set[int] = set()
        self._former: dict[bytes, str] = {}  # the holder of each key that an edit has removed
        self._job_secret = secrets.token_bytes(32)
        self._keyring = Keyring(settings)
        self.set_keys(self._keyring)
        self.requires_key |= bool(settings.clients)  # Their keys are read later, by the reloader.

    @property
    def has_admin_key(self) -> bool:
        return self._keyring.admin is not None

    def set_keys(self, keyring: Keyring) -> None:
        earlier = self._keyring.holders
        self._former |= {key: earlier[key].name for key in earlier.keys() - keyring.holders}
        self._keyring = keyring
        self._clients = {}
        self._operators_ever |= keyring.operators
        self._key_lengths |= keyring.lengths
        self._shortest_key = min(self._key_lengths, default=0)
        self.requires_key |= keyring.asks_for_key
        # This stays true, since the engines still cache the data of clients that were removed.
        self.has_named |= bool(keyring.names)
        if self.refuses_everyone:
            log.warning(
                "No client is listed, so all are refused. "
                "To ask for no key, leave out `api_key` and `clients`, and start the router again"
            )

    def set_aliases(self, aliases: dict[str, str], coming: dict[str, str] | None = None) -> None:
        """While other aliases are `coming`, a key with an alias may use either of its models."""
        self.aliases = aliases
        self.known_aliases = (coming or {}) | aliases
        self._coming = coming or {}
        self._clients = {}

    @property
    def refuses_everyone(self) -> bool:
        return self.requires_key and not self._keyring.holders

    def former_holder(self, headers: MultiMapping[str]) -> str | None:
        """Names the client that held this key until an edit removed it, or None for a stranger."""
        return next(filter(None, map(self._former.get, offered_digests(headers))), None)

    def has_client(self, name: str) -> bool:
        if not self.requires_key:
            return name == ANONYMOUS.name
        return name in self._keyring.holders_by_name

    def job_credential(self, client: str, endpoint: str) -> str:
        """Returns what lets a batch call that route, and read the status, as that client.

        It is signed with a secret that ends with this router, so nothing needs to be stored.
        """
        claim = f"{client} {endpoint}"
        return f"{claim} {hmac.digest(self._job_secret, claim.encode(), 'sha256').hex()}"

    def identify(self, headers: MultiMapping[str], path: str = "") -> Client:
        """Returns the sender, or raises a 401 if a key is required and no valid one is given."""
        if not self.requires_key:
            return ANONYMOUS
        if (client := self.find(headers, path)) is None:
            raise wrong_key()
        return client

    def find(self, headers: MultiMapping[str], path: str = "") -> Client | None:
        """Only with a `path` does a batch's credential count."""
        for key in offered_digests(headers):
            if holder := self._keyring.holders.get(key):
                if key not in self._clients:
                    self._clients[key] = self._client(holder)
                return self._clients[key]
            if key == self._keyring.admin:
                return self._admin_as_client()
        return self._owner_of_job(headers.get(JOB, ""), path)

    def is_operator(self, headers: MultiMapping[str]) -> bool:
        """Whether the headers carry the admin key or the metrics key."""
        return not self._keyring.operators.isdisjoint(offered_digests(headers))

    def is_admin(self, headers: MultiMapping[str]) -> bool:
        return self._keyring.admin in offered_digests(headers)

    def holds_own_key(self, value: str) -> bool:
        """Whether any key of the router's is in a header's value, or in a query's parameter."""
        if not 0 < self._shortest_key <= len(value):
            return False
        keys = {each for each in _possible_keys(value) if len(each) in self._key_lengths}
        holders = self._keyring.holders
        return any(key in holders or key in self._operators_ever for key in map(_key_digest, keys))

    def _admin_as_client(self) -> Client:
        """A trainer has one key, so the admin key generates too, as `anonymous`.

        It adds no cache group, which would bring a lone named client new refusals. Its own media
        is kept from that client all the same.
        """
        client = self._client(Holder(ANONYMOUS.name))
        return replace(client, scope=client.scope and replace(client.scope, is_alone=False))

    def _owner_of_job(self, credential: str, path: str) -> Client | None:
        if not credential.isascii() or len(words := credential.split(" ")) != 3:
            return None
        name, endpoint, _ = words
        is_genuine = hmac.compare_digest(credential, self.job_credential(name, endpoint))
        holder = self._keyring.holders_by_name.get(name)
        if is_genuine and holder and path in (endpoint, "/status.json"):
            return self._client(holder)
        return None

    def _client(self, holder: Holder) -> Client:
        models = holder.models
        if models:
            aliases = (self.aliases, self._coming)
            models |= {each[name] for each in aliases for name in models if name in each}
        is_alone = self._keyring.has_one_group
        scope = Scope(holder.name, holder.cache_group, holder.priority, is_alone, models)
        return Client(
            name=holder.name,
            priority=holder.priority,
            weight=holder.weight,
            models=models,
            max_concurrent=holder.max_concurrent,
            tokens_per_minute=holder.tokens_per_minute,
            scope=scope if self.has_named else None,
            has_rivals=self._keyring.has_rivals(holder.priority),
        )


def wrong_key() -> Refusal:
    message = "The key is missing or wrong. Send it as `Authorization: Bearer KEY`."
    return Refusal(401, "invalid_api_key", message, {"WWW-Authenticate": "Bearer"})


def offered_digests(headers: MultiMapping[str]) -> list[bytes]:
    """Returns the digests of the first bearer token and of `x-api-key`, in that order.

    A Basic password stands in for a token, since some clients take a key only in their URL.
    """
    bearers = (value.partition(" ") for value in headers.getall("authorization", ()))
    tokens = [key.strip() for scheme, _, key in bearers if scheme.lower() == "bearer"]
    token = tokens[0] if tokens else _basic_credentials(headers.get("authorization", ""))[1]
    return [_key_digest(key) for key in (token, headers.get("x-api-key")) if key]


def _basic_credentials(value: str) -> tuple[str, str]:
    """Returns the user and password of a Basic header. For any other scheme, both are empty."""
    if value[:5].lower() == "basic":
        with suppress(ValueError):
            # The decoder skips spaces and surplus padding, and some clients leave the padding out.
            user, _, password = b64decode(value[5:] + "==").decode("latin-1").partition(":")
            return user, password
    return "", ""


def _possible_keys(value: str) -> Iterator[str]:
    """Yields each part of a header's value that could be a key, whatever its scheme or syntax."""
    user, password = _basic_credentials(value)
    for text in {value, unquote(value), user, password, f"{user}:{password}"} - {"", ":"}:
        # A key may hold any punctuation, so the text is cut coarsely as well as finely.
        for item in {*text.split(), *_ITEM.findall(text)}:
            yield item
            yield item.partition("=")[2]
        yield from _WORD.findall(text)


def _key_digest(key: str) -> bytes:
    """Digests are compared in place of keys, so that the time taken says nothing about a key."""
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


def _secret_digest(key: SecretStr) -> bytes:
    return _key_digest(key.get_secret_value())
