"""Finds and follows the servers behind a DNS name, or the ready pods of a Kubernetes Service."""

import asyncio
import logging
import os
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import msgspec
from yarl import URL

from .engine import Found

log = logging.getLogger(__name__)

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# These four are in seconds.
API_TIMEOUT = 10
_WATCH_FOR = 60  # Then the pods are listed again, which also ends a watch that has silently died.
_SHORTEST_PAUSE = 0.1
_LONGEST_PAUSE = 2.0
_LONGEST_EVENT = 4 * 2**20


async def look_up(name: str) -> list[Found]:
    """A machine with both kinds of address is one engine, so IPv6 counts only without IPv4."""
    found = await asyncio.get_running_loop().getaddrinfo(name, None, type=socket.SOCK_STREAM)
    ips = sorted({str(address[0]) for *_, address in found})
    return [Found(ip) for ip in [ip for ip in ips if ":" not in ip] or ips]


async def follow_name(name: str, interval: float, on_change: Callable[[list[Found]], None]) -> None:
    """Calls `on_change` with each new set of addresses. A failed or empty lookup keeps the last."""
    known: list[Found] = []
    has_failed = False
    while True:
        try:
            ips = await look_up(name)
        except (OSError, UnicodeError) as error:
            if not has_failed:
                log.warning(
                    "Cannot look up %s (%s); keeping its %d addresses", name, error, len(known)
                )
            has_failed = True
        else:
            has_failed = False
            if ips and ips != known:
                known = ips
                on_change(ips)
        await asyncio.sleep(interval)


class DiscoveryError(Exception):
    """Says why the pods are not known, and what to do about it."""


class KubernetesService(NamedTuple):
    """Reads a Service's pods from its EndpointSlices."""

    host: str  # This is `SERVICE` or `SERVICE.NAMESPACE`, as in the cluster's DNS.
    port: int
    timeout: float = API_TIMEOUT

    async def look_up(self) -> list[Found]:
        """Returns the pods that are ready now. Raises DiscoveryError."""
        return self._ready_pods((await self._list()).items)

    async def follow(
        self, on_change: Callable[[list[Found]], None], on_fault: Callable[[str | None], None]
    ) -> None:
        """Reports the ready pods at each change. While the API fails, the last ones stand."""
        pause = _SHORTEST_PAUSE
        while True:
            try:
                async for slices in self._watch():
                    on_fault(None)
                    on_change(self._ready_pods(slices))
                pause = _SHORTEST_PAUSE
            except DiscoveryError as error:
                on_fault(str(error))
                pause = min(2 * pause, _LONGEST_PAUSE)
            await asyncio.sleep(pause)

    async def _watch(self) -> AsyncIterator[Iterable["_Slice"]]:
        listed = await self._list()
        slices = {each.metadata.name: each for each in listed.items}
        since = listed.metadata.resource_version
        yield slices.values()
        watch = {"watch": "true", "resourceVersion": since, "timeoutSeconds": _WATCH_FOR}
        async with self._ask(watch, _WATCH_FOR + self.timeout) as reply:
            async for line in reply.content:
                event = msgspec.json.decode(line, type=_Event)
                if event.type == "ERROR":  # The version has expired, say, so it lists again.
                    return
                changed = msgspec.json.decode(event.object, type=_Slice)
                slices[changed.metadata.name] = changed
                if event.type == "DELETED":
                    del slices[changed.metadata.name]
                yield slices.values()

    async def _list(self) -> "_SliceList":
        async with self._ask({}, self.timeout) as reply:
            return msgspec.json.decode(await reply.read(), type=_SliceList)

    @asynccontextmanager
    async def _ask(
        self, query: dict[str, Any], timeout: float
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        account = _read_account()
        name, *rest = self.host.split(".")
        namespace = rest[0] if rest else account.namespace
        url = account.server / f"apis/discovery.k8s.io/v1/namespaces/{namespace}/endpointslices"
        limits = aiohttp.ClientTimeout(total=timeout, sock_connect=self.timeout)
        try:
            async with (
                aiohttp.ClientSession(timeout=limits, read_bufsize=_LONGEST_EVENT) as session,
                session.get(
                    url,
                    params=query | {"labelSelector": f"kubernetes.io/service-name={name}"},
                    headers={"Authorization": f"Bearer {account.token}"},
                    ssl=account.tls,
                    allow_redirects=False,
                ) as reply,
            ):
                if reply.status == 403:
                    raise DiscoveryError(
                        "the router's service account needs a Role that allows list and watch on "
                        f"endpointslices.discovery.k8s.io in the namespace {namespace}"
                    )
                if reply.status != 200:
                    raise DiscoveryError(f"the API server answered {reply.status}")
                yield reply
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            cause = type(error).__name__
            raise DiscoveryError(f"the API server gave no usable answer ({cause})") from None

    def _ready_pods(self, slices: Iterable["_Slice"]) -> list[Found]:
        """A pod with both kinds of address is one engine, at its IPv4 address."""
        pods: dict[str, Found] = {}
        for each in sorted(slices, key=lambda each: each.address_type != "IPv4"):
            # A Service may lead from its own port to another, which is then the only one listed.
            ports = [port.port for port in each.ports or ()]
            port = ports[0] if len(ports) == 1 and ports[0] else self.port
            for endpoint in each.endpoints or ():
                state = endpoint.conditions
                name = endpoint.target_ref.name
                if endpoint.addresses and state.ready is not False and not state.terminating:
                    ip = endpoint.addresses[0]
                    pods.setdefault(name or ip, Found(ip, port, name))
        return sorted(pods.values(), key=lambda pod: (len(pod.name), pod.name, pod.ip))


class _Conditions(msgspec.Struct):
    """A pod's state. If Kubernetes leaves a field out, the pod counts as ready."""

    ready: bool | None = None
    terminating: bool | None = None


class _Named(msgspec.Struct, rename="camel"):
    """An object's metadata, or a reference to an object."""

    name: str = ""
    resource_version: str = ""


class _Endpoint(msgspec.Struct, rename="camel"):
    """One pod."""

    addresses: list[str]
    conditions: _Conditions = msgspec.field(default_factory=_Conditions)
    target_ref: _Named = msgspec.field(default_factory=_Named)


class _Port(msgspec.Struct):
    """A port on which the pods listen."""

    port: int | None = None


class _Slice(msgspec.Struct, rename="camel"):
    """Some of a Service's pods, by one kind of address."""

    metadata: _Named
    address_type: str = ""
    endpoints: list[_Endpoint] | None = None
    ports: list[_Port] | None = None


class _SliceList(msgspec.Struct):
    """All of a Service's slices."""

    metadata: _Named
    items: list[_Slice]


class _Event(msgspec.Struct):
    """One line of a watch."""

    type: str
    object: msgspec.Raw


class _Account(NamedTuple):
    """What Kubernetes gives each pod, for calls to its API."""

    server: URL
    namespace: str
    token: str
    tls: ssl.SSLContext


def _read_account() -> _Account:
    """This is read for each call, since Kubernetes rotates the token and the certificate."""
    try:
        host, port = (os.environ[f"KUBERNETES_SERVICE_{name}"] for name in ("HOST", "PORT"))
        return _Account(
            URL.build(scheme="https", host=host, port=int(port)),
            (ACCOUNT / "namespace").read_text().strip(),
            (ACCOUNT / "token").read_text().strip(),
            ssl.create_default_context(cafile=ACCOUNT / "ca.crt"),
        )
    except (KeyError, OSError):
        message = "a k8s+ address works only in a pod that has its service account's token mounted"
        raise DiscoveryError(message) from None
