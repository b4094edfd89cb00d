"""Registers the media connector that `VLLM_MEDIA_CONNECTOR=limpet` selects.

It replaces only the HTTP session, so vLLM's own limits, retries and flags still apply.
"""

import asyncio
import os
import threading
from functools import cache
from typing import Any

import aiohttp
from vllm.connections import HTTPConnection
from vllm.exceptions import VLLMValidationError
from vllm.multimodal.media import MEDIA_CONNECTOR_REGISTRY, MediaConnector

from .addresses import parse_host
from .session import PrivateHostError, guarded_session

_LISTED = os.environ.get("LIMPET_ALLOW_MEDIA_HOST", "").replace(",", " ").split()
_ALLOWED_HOSTS = frozenset(map(parse_host, _LISTED))


@MEDIA_CONNECTOR_REGISTRY.register("limpet")
class GuardedConnector(MediaConnector):  # type: ignore[misc]
    """Fetches from public addresses, and from the hosts that the operator has named."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        # Whoever lists a host in --allowed-media-domains means it to be reached, private or not.
        hosts = _ALLOWED_HOSTS.union(options.get("allowed_media_domains") or ())
        super().__init__(*arguments, **options, connection=_GuardedConnection(hosts))


class Loader:
    """A middleware that does nothing. Naming it in `--middleware` has vLLM import this file.

    Unlike a plugin, it is loaded whatever VLLM_PLUGINS says, and vLLM does not start without it.
    """

    def __init__(self, app: Any) -> None:
        self._app = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        await self._app(scope, receive, send)


class _GuardedConnection(HTTPConnection):  # type: ignore[misc]
    """vLLM makes a connector for each request, so the sessions are kept outside this."""

    def __init__(self, allowed_hosts: frozenset[str]) -> None:
        super().__init__()
        self._allowed_hosts = allowed_hosts

    async def get_async_client(self) -> aiohttp.ClientSession:
        return _session(asyncio.get_running_loop(), self._allowed_hosts)

    async def async_get_bytes(self, url: str, **options: Any) -> Any:
        try:
            return await super().async_get_bytes(url, **options)
        except PrivateHostError as error:
            raise VLLMValidationError(str(error)) from None  # vLLM answers 400, with this text.

    def get_bytes(self, url: str, **options: Any) -> Any:
        """Some routes, such as embeddings, block on a download. vLLM would use `requests` there."""
        download = self.async_get_bytes(url, **options)
        return asyncio.run_coroutine_threadsafe(download, _background_loop()).result()


@cache
def _session(_: asyncio.AbstractEventLoop, allowed_hosts: frozenset[str]) -> aiohttp.ClientSession:
    """A session works only on the loop that made it."""
    return guarded_session(allowed_hosts)


@cache
def _background_loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    return loop
