"""Finds whose key a request carries."""

import logging
from bisect import bisect_right
from dataclasses import replace

from multidict import MultiMapping

from ..config.client_keys import NamedKeys
from ..config.clients import ClientSettings
from ..config.settings import RouterSettings
from ..placement.priority import RANKS, Priority
from ..scoping.scope import Scope
from .client import ANONYMOUS, Client
from .keys import digest, offered_digests, wrong_key

log = logging.getLogger(__name__)


class ClientRegistry:
    """The holder of each key. Once it asks for a key, no edit opens the router again."""

    def __init__(self, settings: RouterSettings) -> None:
        self.requires_key = bool(settings.api_key or settings.clients)
        self.has_named = False
        self.aliases = settings.aliases  # here, since they change what a client may use
        self.are_aliases_moving = False
        self._unnamed = [digest(key.get_secret_value()) for key in settings.api_key]
        self._holders = dict.fromkeys(self._unnamed, ANONYMOUS)

    def configure(
        self, named: NamedKeys | None, aliases: dict[str, str], coming: dict[str, str] | None = None
    ) -> None:
        """`named` is None for settings that do not speak of any client.

        While other aliases are `coming`, a key that has an alias may use either of its models.
        """
        self.aliases, self.are_aliases_moving = aliases, coming is not None
        self.requires_key |= named is not None
        # For good, since the engines still hold the things of a client that has been removed.
        self.has_named |= bool(named)
        entries = (named or {}).items()
        groups = {each.cache_group or f"client {each.name}" for _, each in entries}
        is_alone = len(groups) + bool(self._unnamed) <= 1
        anonymous = ANONYMOUS
        if self.has_named:
            scope = Scope(ANONYMOUS.name, None, Priority.NORMAL, is_alone)
            anonymous = replace(ANONYMOUS, scope=scope)
        holders = dict.fromkeys(self._unnamed, anonymous) | {
            digest(key.get_secret_value()): _client(entry, is_alone, aliases, coming or {})
            for key, entry in entries
        }
        ranks = sorted({each.name: RANKS[each.priority] for each in holders.values()}.values())
        self._holders = {
            key: replace(each, has_rivals=bisect_right(ranks, RANKS[each.priority]) > 1)
            for key, each in holders.items()
        }
        if self.requires_key and not self._holders:
            log.warning(
                "No client is listed, so all are refused. "
                "To ask for no key, leave out `clients` and start the router again"
            )

    def identify(self, headers: MultiMapping[str]) -> Client:
        """Raises a Refusal if a key is required, and theirs is nobody's."""
        if not self.requires_key:
            return ANONYMOUS
        if (client := self.find(headers)) is None:
            raise wrong_key()
        return client

    def find(self, headers: MultiMapping[str]) -> Client | None:
        # The time that this takes depends on digests, which say nothing about a key.
        return next(filter(None, map(self._holders.get, offered_digests(headers))), None)


def _client(entry: ClientSettings, is_alone: bool, *aliases: dict[str, str]) -> Client:
    targets = (each[name] for each in aliases for name in entry.models or () if name in each)
    models = entry.models and entry.models.union(targets)
    return Client(
        name=entry.name,
        priority=entry.priority,
        weight=entry.weight,
        models=models,
        max_concurrent=entry.max_concurrent,
        tokens_per_minute=entry.tokens_per_minute,
        scope=Scope(entry.name, entry.cache_group, entry.priority, is_alone),
    )
