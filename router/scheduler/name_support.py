"""Finds out whether an engine can safely be sent a file by its name alone.

It can if it refuses a name that it cannot know, as a cache miss. An engine that dropped such a part
in silence would answer a question without its picture. So the router asks, with a random name, once
for each route and kind of file, when a request first has such a file for that engine.
"""

import asyncio
import json
from dataclasses import dataclass
from math import inf
from secrets import token_hex

from multidict import CIMultiDict

from ..clock import Clock
from ..dialects.answers import BUSY, OK, is_cache_miss
from ..fleet.engine import Engine
from ..http.headers import KEY_HEADERS, PROBE_ID, REQUEST_ID
from ..upstream.call import fetch
from ..upstream.errors import Died, Unreachable
from ..upstream.pool import ConnectionPool

MODALITIES = {
    "image_url": "image",
    "video_url": "video",
    "audio_url": "audio",
    "input_audio": "audio",
}

_TIMEOUT = 30
# Requests wait for a probe only in its first seconds. After that they go as to any other engine.
_LONGEST_WAIT = 2
_ASK_AGAIN_AFTER = 30  # if the reply said nothing about names
_SAYS_NOTHING = (401, 403, 404, 429, 500, 502, BUSY, 504)
_TAKES_NO_AUDIO = b"At most 0 audio"


@dataclass(slots=True)
class _Finding:
    """What one engine said about one kind of file on one route."""

    probe: asyncio.Task[None] | None = None  # while the question is open
    why_not: str | None = "it has yet to say whether it refuses an unknown name"
    asked_at: float = 0
    expires: float = inf


class NameSupport:
    """What one engine has shown since it last started."""

    def __init__(self, engine: Engine, clock: Clock, connections: ConnectionPool) -> None:
        self._engine = engine
        self._clock = clock
        self._connections = connections
        self._findings: dict[tuple[str, str], _Finding] = {}
        self._shown: dict[str, frozenset[str]] = {}  # the fields that are known safe, by route

    def close(self) -> None:
        for finding in self._findings.values():
            if finding.probe:
                finding.probe.cancel()

    def by_modality(self) -> dict[str, str | None]:
        """For each kind of file that has been tried: None if some route takes it, or why not."""
        found: dict[str, str | None] = {}
        for (_, field), finding in self._findings.items():
            modality = MODALITIES[field]
            found[modality] = found.get(modality, finding.why_not) and finding.why_not
        return found

    def assume(self, route: str, field: str) -> None:
        """Takes it as shown, for a simulated engine that cannot be asked."""
        self._findings[route, field] = _Finding(why_not=None)

    async def fields_on(
        self, route: str, fields: frozenset[str], headers: CIMultiDict[str]
    ) -> frozenset[str]:
        """Returns those of the fields whose files may go under a name on this route."""
        if self._shown.get(route, frozenset()) >= fields:
            return fields
        findings = {
            field: self._find(route, field, headers) for field in fields & MODALITIES.keys()
        }
        for finding in findings.values():
            if finding.probe and (left := finding.asked_at + _LONGEST_WAIT - self._clock.now()) > 0:
                await asyncio.wait([finding.probe], timeout=left)
        shown = frozenset([field for field, finding in findings.items() if not finding.why_not])
        self._shown[route] = shown.union(self._shown.get(route, ()))
        return shown

    def _find(self, route: str, field: str, headers: CIMultiDict[str]) -> _Finding:
        finding = self._findings.get((route, field))
        if finding is None or self._clock.now() >= finding.expires:
            finding = self._findings[route, field] = _Finding(asked_at=self._clock.now())
            # An engine that wants its clients' own keys gets that of the request at hand.
            keys = CIMultiDict((name, headers[name]) for name in KEY_HEADERS if name in headers)
            finding.probe = asyncio.create_task(self._probe(finding, route, field, keys))
        return finding

    async def _probe(
        self, finding: _Finding, route: str, field: str, keys: CIMultiDict[str]
    ) -> None:
        modality = MODALITIES[field]
        status, reply = await self._ask(route, field, keys)
        if not (is_cache_miss(reply) and f"Cache miss for {modality} ".encode() in reply):
            verb = "took" if status == OK else f"gave a {status}, and no cache miss, for"
            finding.why_not = f"it {verb} a name that it cannot know"
        elif modality == "video":
            # vLLM adds a video's sound only if the payload is there, and says nothing otherwise.
            status, reply = await self._ask(route, "audio_url", keys)
            has_no_sound = status == 400 and _TAKES_NO_AUDIO in reply
            finding.why_not = None if has_no_sound else "its model may use a video's sound"
        else:
            finding.why_not = None
        if status in _SAYS_NOTHING:
            finding.why_not = _Finding().why_not
            finding.expires = self._clock.now() + _ASK_AGAIN_AFTER
        finding.probe = None

    async def _ask(self, route: str, field: str, keys: CIMultiDict[str]) -> tuple[int, bytes]:
        engine = self._engine
        part = {"type": field, field: None, "uuid": token_hex(32)}
        request: dict[str, object] = {"messages": [{"role": "user", "content": [part]}]}
        if route == "/v1/chat/completions":
            request["max_tokens"] = 1
        elif route == "/v1/responses":
            if field == "image_url":
                part |= {"type": "input_image", "detail": "auto"}
            request = {"input": request["messages"], "max_output_tokens": 1, "store": False}
        if engine.listing and engine.listing.bases:
            request["model"] = min(engine.listing.bases)
        headers = CIMultiDict([*keys.items(), (REQUEST_ID, PROBE_ID)])
        body = json.dumps(request).encode()
        try:
            return await fetch(self._connections, engine, route, _TIMEOUT, headers, "POST", body)
        except (Unreachable, Died, TimeoutError):
            return BUSY, b""
