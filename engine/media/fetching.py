"""Downloads media for clients, without letting them reach private addresses (SSRF)."""

import asyncio
import re
from collections.abc import Iterable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from functools import partial
from urllib.parse import quote, urljoin, urlsplit

import aiohttp
from aiohttp import ClientSession
from yarl import URL

from ..errors import MediaError, StartupError
from ..records import MediaRef
from .addresses import NotPublicError, host_of, parse_host, public_socket
from .concurrency import all_or_none
from .sessions import Sessions

# For all of a request's downloads together.
MAX_BYTES = 256 * 2**20
MAX_SECONDS = 30.0
# For each URL.
MAX_REDIRECTS = 5

_REDIRECTS = {301, 302, 303, 307, 308}
# What a request line cannot hold, and a percent sign that starts no escape.
_NEEDS_ESCAPING = re.compile(r'[^!-~]+|["<>]|%(?![0-9A-Fa-f]{2})')


@dataclass
class _DownloadBudget:
    """Counts the bytes of all of one request's downloads, and refuses any past `MAX_BYTES`."""

    spent: int = 0

    def require_room(self, size: int) -> None:
        if self.spent + size > MAX_BYTES:
            raise MediaError(f"the request's remote files are over {MAX_BYTES / 2**20:g} MiB")


class Fetcher:
    """Owns the HTTP sessions for media. It connects only to public addresses and allowed hosts."""

    def __init__(self, allowed_hosts: Iterable[str]) -> None:
        try:
            self._allowed_hosts = set(map(parse_host, allowed_hosts))
        except ValueError as error:
            raise StartupError(str(error)) from None
        self._sessions = Sessions()

    async def fetch(self, media: Sequence[MediaRef], salt: bytes) -> dict[str, bytes]:
        """The bytes behind each remote URL among one request's items."""
        first_uses = {item.url: item for item in reversed(media) if item.is_remote}
        budget = _DownloadBudget()
        downloads = (self._fetch_one(item, salt, budget) for item in first_uses.values())
        files = await all_or_none(downloads)
        return dict(zip(first_uses, files, strict=True))

    async def close(self) -> None:
        await self._sessions.close()

    async def _fetch_one(self, item: MediaRef, salt: bytes, budget: _DownloadBudget) -> bytes:
        # No message repeats the URL, which may hold a password or a signature.
        try:
            async with asyncio.timeout(MAX_SECONDS):
                return await self._follow(_as_written(item.url.strip()), salt, budget)
        except MediaError as error:
            problem = str(error)
        except TimeoutError:
            problem = f"the download took more than {MAX_SECONDS:g} seconds"
        except aiohttp.ClientConnectorError as error:
            problem = _connection_problem(error)
        except ValueError:
            problem = "it is malformed, or redirects to a URL that is"
        except (aiohttp.ClientError, OSError):
            problem = "the server's reply is cut short or is not HTTP"
        raise MediaError(f"cannot fetch the URL: {problem}").at(item.param, item.kind)

    async def _follow(self, url: URL, salt: bytes, budget: _DownloadBudget) -> bytes:
        for _ in range(1 + MAX_REDIRECTS):
            async with (
                self._session_for(url, salt) as session,
                session.get(url, allow_redirects=False) as response,
            ):
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    return await _read(response, budget)
                url = _as_written(urljoin(str(url), response.headers["Location"]))
            if url.scheme not in ("http", "https"):
                raise MediaError("it redirects to a URL that is not http(s)")
        raise MediaError(f"it redirects more than {MAX_REDIRECTS} times")

    def _session_for(self, url: URL, salt: bytes) -> AbstractAsyncContextManager[ClientSession]:
        # A session keeps connections and DNS answers. If they were shared, a checked request could
        # reuse a connection that was opened unchecked, and a quick download would show that
        # another salt's request had just used the host.
        is_allowed = host_of(url) in self._allowed_hosts
        return self._sessions.use((is_allowed, salt), partial(_new_session, is_allowed))


def _new_session(may_be_private: bool) -> ClientSession:
    return ClientSession(
        connector=aiohttp.TCPConnector(
            limit=0, socket_factory=None if may_be_private else public_socket
        ),
        cookie_jar=aiohttp.DummyCookieJar(),
        headers={"User-Agent": "limpet", "Accept-Encoding": "identity"},
        trust_env=False,  # A proxy would make the connection, unchecked.
    )


def _as_written(text: str) -> URL:
    """yarl would respell the path and the query (`%28` as `(`), which breaks their signature."""
    parts = urlsplit(text)
    target = URL.build(path=_escape(parts.path), query_string=_escape(parts.query), encoded=True)
    return URL(text).join(target)


def _escape(text: str) -> str:
    # aiohttp keeps a header's bytes that are not UTF-8 as surrogates.
    return _NEEDS_ESCAPING.sub(lambda match: quote(match[0], errors="surrogateescape"), text)


async def _read(response: aiohttp.ClientResponse, budget: _DownloadBudget) -> bytes:
    if response.status != 200:
        raise MediaError(f"the server answered with status {response.status}")
    budget.require_room(response.content_length or 0)
    chunks = []
    async for chunk in response.content.iter_any():
        budget.require_room(len(chunk))
        budget.spent += len(chunk)
        chunks.append(chunk)
    return b"".join(chunks)


def _connection_problem(error: aiohttp.ClientConnectorError) -> str:
    host = error.host[:255]
    if isinstance(error, aiohttp.ClientSSLError):
        return f"{host} has no valid TLS certificate, or does not speak TLS"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return f"the name {host} does not resolve"
    if isinstance(error.os_error, NotPublicError):
        return f"{host} is not a public address; the operator can allow it with --allow-media-host"
    return f"cannot connect to {host}"
