"""Finds whose key a request carries."""

import logging

from multidict import MultiMapping

from ..config.client_keys import NamedKeys
from ..config.clients import ClientSettings
from ..config.settings import RouterSettings
from .client import ANONYMOUS, Client
from .keys import digest, offered_digests, wrong_key

log = logging.getLogger(__name__)


class ClientRegistry:
    """The holder of each key. Once it asks for a key, no edit opens the router again."""

    def __init__(self, settings: RouterSettings) -> None:
        self.requires_key = bool(settings.api_key or settings.clients)
        self._unnamed = {digest(key.get_secret_value()): ANONYMOUS for key in settings.api_key}
        self._holders = self._unnamed

    def configure(self, named: NamedKeys | None) -> None:
        """Replaces the named clients. None is for settings that do not speak of any."""
        self.requires_key |= named is not None
        self._holders = self._unnamed | {
            digest(key.get_secret_value()): _client(entry) for key, entry in (named or {}).items()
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
        for offered in offered_digests(headers):
            # The time that this takes depends on digests, which say nothing about a key.
            if client := self._holders.get(offered):
                return client
        raise wrong_key()


def _client(entry: ClientSettings) -> Client:
    return Client(
        name=entry.name,
        priority=entry.priority,
        weight=entry.weight,
        models=entry.models,
        max_concurrent=entry.max_concurrent,
        tokens_per_minute=entry.tokens_per_minute,
    )
