"""Finds and follows the servers behind a DNS name, or the ready pods of a Kubernetes Service."""

import asyncio
import logging
import os
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import msgspec
from yarl import URL

from ..config.address import EngineAddress
from .engine import Found

log = logging.getLogger(__name__)

ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
# These five are in seconds.
API_TIMEOUT = 10
_CONNECT_TIMEOUT = 2
_WATCH_FOR = 60  # Then the pods are listed again, which also ends a watch that has silently died.
_SHORTEST_PAUSE = 0.1
_LONGEST_PAUSE = 2.0
_LONGEST_EVENT = 4 * 2**20


class Origin(NamedTuple):
    """What is looked up for an address. Addresses with one origin share the lookup."""

    discovery: str
    host: str  # For Kubernetes, this is `SERVICE` or `SERVICE.NAMESPACE`, as in the cluster's DNS.
    port: int | str

    @classmethod
    def of(cls, address: EngineAddress) -> "Origin":
        url = address.url
        return cls(address.discovery, url.raw_host or "", address.port_name or url.port or 0)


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


class _ForbiddenError(DiscoveryError):
    """The router's service account lacks a permission."""


class KubernetesService:
    """Reads a Service's pods from its EndpointSlices, and works out which port to call on each."""

    def __init__(self, origin: Origin, timeout: float = API_TIMEOUT) -> None:
        self._name, *rest = origin.host.split(".")
        self._namespace = rest[0] if rest else None
        self._port = origin.port
        self._timeout = timeout
        self._has_reached_unlisted_port = False

    async def look_up(self) -> list[Found]:
        """Returns the pods that are ready now. Raises DiscoveryError."""
        return await self._ready_pods((await self._list()).items)

    async def follow(
        self, on_change: Callable[[list[Found]], None], on_fault: Callable[[str | None], None]
    ) -> None:
        """Reports the ready pods at each change. While the API fails, the last ones stand."""
        pause = _SHORTEST_PAUSE
        while True:
            try:
                async for slices in self._watch():
                    pods = await self._ready_pods(slices)
                    on_fault(None)
                    on_change(pods)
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
        async with self._ask_for_slices(watch, _WATCH_FOR + self._timeout) as reply:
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
        async with self._ask_for_slices({}, self._timeout) as reply:
            return msgspec.json.decode(await reply.read(), type=_SliceList)

    def _ask_for_slices(
        self, query: dict[str, Any], timeout: float
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        query = query | {"labelSelector": f"kubernetes.io/service-name={self._name}"}
        needs = "list and watch on endpointslices.discovery.k8s.io"
        return self._ask("apis/discovery.k8s.io/v1", "endpointslices", query, timeout, needs)

    @asynccontextmanager
    async def _ask(
        self, api: str, resource: str, query: dict[str, Any], timeout: float, needs: str
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        account = _read_account()
        namespace = self._namespace or account.namespace
        url = account.server / f"{api}/namespaces/{namespace}/{resource}"
        limits = aiohttp.ClientTimeout(total=timeout, sock_connect=self._timeout)
        try:
            async with (
                aiohttp.ClientSession(timeout=limits, read_bufsize=_LONGEST_EVENT) as session,
                session.get(
                    url,
                    params=query,
                    headers={"Authorization": f"Bearer {account.token}"},
                    ssl=account.tls,
                    allow_redirects=False,
                ) as reply,
            ):
                if reply.status == 403:
                    raise _ForbiddenError(
                        f"the router's service account needs a Role that allows {needs} "
                        f"in the namespace {namespace}"
                    )
                if reply.status != 200:
                    raise DiscoveryError(f"the API server answered {reply.status}")
                yield reply
        except (aiohttp.ClientError, TimeoutError, msgspec.DecodeError) as error:
            cause = type(error).__name__
            raise DiscoveryError(f"the API server gave no usable answer ({cause})") from None

    async def _ready_pods(self, slices: Iterable["_Slice"]) -> list[Found]:
        """A slice lists each port by its name in the Service, and by its number on the pods."""
        serving = [each for each in slices if each.ready_endpoints]
        if isinstance(self._port, int):
            return await self._pods_by_number(serving, self._port)
        name = self._port
        pods = _pods_of(serving, lambda each: each.port_named(name))
        if serving and not pods:
            raise _unknown_port(f"it has no port named {name}", serving)
        return pods

    async def _pods_by_number(self, serving: list["_Slice"], number: int) -> list[Found]:
        if all(each.port_for(number) for each in serving):
            return _pods_of(serving, lambda each: each.port_for(number))
        # Only the Service itself says where its own port numbers lead.
        try:
            name = await self._name_in_service(number)
            problem = f"neither it nor its pods have a port {number}"
        except _ForbiddenError as error:
            name = None
            problem = f"to learn where port {number} leads, {error}"
        if name is not None:
            return _pods_of(serving, lambda each: each.port_for(number) or each.port_named(name))

        # Pods may also listen on a port that their Service leaves out.
        pods = _pods_of(serving, lambda each: each.port_for(number) or number)
        if not self._has_reached_unlisted_port:
            if not any(await asyncio.gather(*map(_is_listening, pods))):
                raise _unknown_port(problem, serving)
            self._has_reached_unlisted_port = True
        return pods

    async def _name_in_service(self, number: int) -> str | None:
        resource = f"services/{self._name}"
        async with self._ask("api/v1", resource, {}, self._timeout, "get on services") as reply:
            service = msgspec.json.decode(await reply.read(), type=_Service)
        return next((port.name for port in service.spec.ports if port.port == number), None)


def _pods_of(slices: Iterable["_Slice"], port_of: Callable[["_Slice"], int | None]) -> list[Found]:
    """A pod with both kinds of address is one engine, at its IPv4 address."""
    pods: dict[str, Found] = {}
    for each in sorted(slices, key=lambda each: each.address_type != "IPv4"):
        if port := port_of(each):
            for endpoint in each.ready_endpoints:
                ip = endpoint.addresses[0]
                name = endpoint.target_ref.name
                pods.setdefault(name or ip, Found(ip, port, name))
    return sorted(pods.values(), key=lambda pod: (len(pod.name), pod.name, pod.ip))


async def _is_listening(pod: Found) -> bool:
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT):
            _, writer = await asyncio.open_connection(pod.ip, pod.port)
    except OSError:
        return False
    writer.close()
    return True


def _unknown_port(problem: str, slices: Iterable["_Slice"]) -> DiscoveryError:
    ports = (port for each in slices for port in each.ports or ())
    listed = sorted(
        {f"{port.name} ({port.port})" if port.name else str(port.port) for port in ports}
    )
    return DiscoveryError(
        f"{problem}. End the address with one of the pods' ports, by name or number: "
        f"{', '.join(listed) or 'the Service lists none'}"
    )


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
    """One of a Service's ports. Its number is the pods' in a slice, and else the Service's own."""

    name: str = ""
    port: int | None = None


class _ServiceSpec(msgspec.Struct):
    """The ports on which a Service is called."""

    ports: list[_Port] = []


class _Service(msgspec.Struct):
    """A Service, of which only the ports are read."""

    spec: _ServiceSpec


class _Slice(msgspec.Struct, rename="camel"):
    """Some of a Service's pods, by one kind of address."""

    metadata: _Named
    address_type: str = ""
    endpoints: list[_Endpoint] | None = None
    ports: list[_Port] | None = None

    @property
    def ready_endpoints(self) -> list[_Endpoint]:
        return [
            each
            for each in self.endpoints or ()
            if each.addresses and each.conditions.ready is not False
            if not each.conditions.terminating
        ]

    def port_named(self, name: str) -> int | None:
        return next((port.port for port in self.ports or () if port.name == name), None)

    def port_for(self, number: int) -> int | None:
        """The pods' port for the `number` in an address, if this slice leaves no doubt of it."""
        numbers = [port.port for port in self.ports or () if port.port]
        if not numbers or number in numbers:
            return number
        return numbers[0] if len(numbers) == 1 else None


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
