"""Follows the addresses of a DNS name."""

import asyncio
import logging
import socket
from collections.abc import Callable

from .location import Found

log = logging.getLogger(__name__)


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
            ips, has_failed = await look_up(name), False
        except (OSError, UnicodeError) as error:
            if not has_failed:
                log.warning(
                    "Cannot look up %s (%s); keeping its %d addresses", name, error, len(known)
                )
            ips, has_failed = known, True
        if ips and ips != known:
            on_change(known := ips)
        await asyncio.sleep(interval)
