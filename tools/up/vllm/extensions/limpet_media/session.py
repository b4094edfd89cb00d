"""An HTTP session that reaches only public addresses and allowed hosts, through any redirect."""

import asyncio
import socket
from collections.abc import Collection
from contextvars import ContextVar
from typing import Any

import aiohttp

from .addresses import NotPublicError, host_of, is_public, public_socket

# aiohttp tells a socket factory only the address, so each request leaves its verdict here.
_may_be_private = ContextVar("may_be_private", default=False)


class PrivateHostError(Exception):
    """A URL, or a redirect from it, leads to a host that is neither public nor allowed."""

    def __init__(self, host: str) -> None:
        super().__init__(
            f"Cannot fetch the URL: {host[:255]} is not a public address; the operator can allow "
            "it with --allow-media-host, or with LIMPET_ALLOW_MEDIA_HOST in vLLM's environment"
        )


def guarded_session(allowed_hosts: Collection[str]) -> aiohttp.ClientSession:
    """Like vLLM's own session, it uses the proxy that the environment names."""

    async def guard(
        request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        host = host_of(request.url)
        is_allowed = host in allowed_hosts
        # The operator's proxy is usually private, and it is the proxy that dials the host.
        if request.proxy and not is_allowed and await _resolves_to_private(host):
            raise PrivateHostError(host)
        _may_be_private.set(is_allowed or request.proxy is not None)
        try:
            return await send(request)
        except aiohttp.ClientConnectorError as error:
            if isinstance(error.os_error, NotPublicError):
                raise PrivateHostError(host) from None
            raise

    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(socket_factory=_checked_socket),
        middlewares=[guard],
        # A cookie that one client's URL earned must not be sent with another's.
        cookie_jar=aiohttp.DummyCookieJar(),
        trust_env=True,
    )


def _checked_socket(target: tuple[Any, ...]) -> socket.socket:
    return socket.socket(*target[:3]) if _may_be_private.get() else public_socket(target)


async def _resolves_to_private(host: str) -> bool:
    try:
        found = await asyncio.get_running_loop().getaddrinfo(host, None)
    except socket.gaierror:  # Behind a proxy, a machine often cannot resolve the internet's names.
        return False
    return not all(is_public(str(address[0])) for *_, address in found)
