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
