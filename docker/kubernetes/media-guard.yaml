# Generated from docker/helm/templates/media-guard.yaml by docker/kubernetes/generate.sh.
---
# vLLM loads these, so that a client's media URL cannot reach a private address.
apiVersion: v1
kind: ConfigMap
metadata:
  name: limpet-media-guard
  labels: {app.kubernetes.io/name: "limpet", app.kubernetes.io/component: "media-guard"}
data:
  __init__.py: |
    """Runs inside vLLM, and keeps the URLs that clients name away from private addresses (SSRF).
    These files import only each other and what vLLM depends on. Compose and the chart mount them in
    vLLM's own image.
    """
  addresses.py: |
    """Which network addresses a client may have an engine fetch from.
    This file also runs inside vLLM, as part of `limpet_media`, so it imports nothing of Limpet's.
    """
    import socket
    from contextlib import suppress
    from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network, ip_address
    from typing import Any
    from yarl import URL
    _GLOBAL_UNICAST = IPv6Network("2000::/3")
    _NAT64 = IPv6Network("64:ff9b::/96")
    # Not on the internet, though `is_global` says so in some or all versions of Python.
    _INTERNAL = (
        IPv4Network("168.63.129.16/32"),  # Azure's host agent
        IPv4Network("192.0.0.0/24"),  # protocol assignments
        IPv4Network("192.88.99.0/24"),  # 6to4 relays
    )
    class NotPublicError(OSError):
        """A refused address. It is an OSError so that aiohttp reports a failed connection."""
    def public_socket(target: tuple[Any, ...]) -> socket.socket:
        """Checks the address as it is dialled, so that DNS cannot change it after the check."""
        family, kind, protocol, _, address = target
        if not is_public(address[0]):
            raise NotPublicError("not a public address")
        return socket.socket(family, kind, protocol)
    def host_of(url: URL) -> str:
        return (url.raw_host or "").rstrip(".")
    def parse_host(text: str) -> str:
        """Spells an allowed host as `host_of` does. Raises ValueError if no URL could match it."""
        with suppress(ValueError):
            if host := host_of(URL.build(scheme="http", host=text.strip("[]").lower())):
                return host
        raise ValueError(f"--allow-media-host: expected a bare name or IP address, not {text!r}")
    def is_public(text: str) -> bool:
        """Whether `text` is plainly the IP address of one host on the internet."""
        try:
            address = ip_address(text)
        except ValueError:
            return False
        if isinstance(address, IPv6Address):
            inner = _carried_ipv4(address)
            if inner is None:
                return address in _GLOBAL_UNICAST and address.is_global
            address = inner
        is_internal = any(address in network for network in _INTERNAL)
        return address.is_global and not address.is_multicast and not is_internal
    def _carried_ipv4(address: IPv6Address) -> IPv4Address | None:
        if address in _NAT64:
            return IPv4Address(address.packed[-4:])
        return address.ipv4_mapped or address.sixtofour
  connector.py: |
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
  session.py: |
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
