"""Looks inside a body, within the byte budget and without stalling other requests."""

import asyncio
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from multidict import CIMultiDictProxy

from ..clients.media_names import Unscoped, may_hold_names, read_unscoped
from ..clients.scope import Scope
from ..clients.scoped_body import Scoped, scope_body
from ..config.settings import MIB, RouterSettings
from ..http.codings import BROKEN_CODING, DECODER_MEMORY, Decoder, decoders_for
from ..http.errors import Refusal
from ..media.aliases import model_of, rename_model
from ..media.hints import RoutingHints, read_hints
from ..media.lists import PromptList, split
from ..media.multipart import is_form
from ..media.skeleton import Buffer, Skeleton
from ..messages import Room
from .body_reader import check_size

T = TypeVar("T")
Headers = CIMultiDictProxy[str]

# A body within both of these sizes is parsed on the event loop, and a larger one in a thread.
_LIGHT_STRUCTURE = 64 * 1024
_LIGHT_BODY = 2 * MIB
_COPIES_TO_SPLIT = 2  # of a list's prompts, while they are sorted into groups

# Few threads, since each competes with the event loop for the GIL.
_THREADS = ThreadPoolExecutor(2, "inspector")


class Inspector:
    """Inflates and parses bodies. It reserves the memory for that before it takes any."""

    def __init__(self, settings: RouterSettings) -> None:
        self._limit = int(settings.max_body_mb * MIB)
        header = settings.session_header
        self._session_header = None if header.lower() == "none" else header
        self._sends_whole = settings.send_whole
        self._immutable_urls = () if settings.send_whole else settings.immutable_url

    async def rename(
        self, given: Headers, body: Buffer, reservation: Room, aliases: Mapping[str, str]
    ) -> tuple[str, bytes] | None:
        """If the body names an alias, returns it and an uncompressed copy with the real name."""

        def resolve(
            skeleton: Skeleton, content_type: str, _: str | None
        ) -> tuple[str, bytes] | None:
            if (alias := model_of(skeleton, content_type)) not in aliases:
                return None
            try:
                return alias, rename_model(skeleton.body, content_type, alias, aliases[alias])
            except ValueError as error:
                message = f"The body names an alias, but {error}."
                raise Refusal(400, "unreadable_body", message) from None

        size = reservation.size
        renamed = None
        if plain := await self._inflate(given, body, reservation):
            renamed = await self._parse(resolve, given, plain, reservation)
        # The copy is made before it is counted, or every body would have to reserve twice its size.
        if renamed:
            size = len(renamed[1])
        await reservation.grow_to(size)
        reservation.shrink_to(size)
        return renamed

    async def read_unscoped(
        self, given: Headers, body: Buffer, reservation: Room, route: str, may_have_vllm: bool
    ) -> Unscoped:
        """Reads a body that any engine but vLLM will get unchanged."""
        size = reservation.size
        plain = await self._inflate(given, body, reservation)
        if plain is None:
            # vLLM ignores `Content-Encoding`, and so might read these bytes all the same.
            read = Unscoped(RoutingHints(is_unread=True), hides_names=may_hold_names(body))
        elif self._sends_whole:
            read = Unscoped(await self._parse(read_hints, given, plain, reservation))
        else:
            with_names = partial(
                read_unscoped,
                route=route,
                may_have_vllm=may_have_vllm,
                immutable_urls=self._immutable_urls,
            )
            read = await self._parse(with_names, given, plain, reservation)
        if read.template and plain is not body:  # A compressed body is passed on as it is.
            read = Unscoped(read.hints, hides_names=read.template.has_own_names)
        if read.template and (written := read.template.written) > _LIGHT_STRUCTURE:
            size += written
            await reservation.grow_to(size)
        reservation.shrink_to(size)
        return read

    async def scope(
        self, given: Headers, body: Buffer, reservation: Room, route: str, scope: Scope
    ) -> Scoped:
        """Rewrites a body to keep its client's caches apart, and resizes the reservation to fit."""
        if (plain := await self._inflate(given, body, reservation)) is None:
            raise Refusal(400, "unreadable_body", "The body is not what its Content-Encoding says.")
        read = partial(scope_body, route=route, scope=scope, immutable_urls=self._immutable_urls)
        scoped = await self._parse(read, given, plain, reservation)
        template = scoped.template
        if not template.slots and not any(isinstance(each, slice) for each in template.pieces):
            template.source = b""  # All of it has been written out again.
        size = template.written + len(template.source)
        await reservation.grow_to(size)
        reservation.shrink_to(size)
        return scoped

    async def split(
        self, given: Headers, body: Buffer, reservation: Room, route: str, most_parts: int
    ) -> PromptList | None:
        """Divides a list of prompts. The reservation grows by what reading that list takes."""
        plain = await self._inflate(given, body, reservation) or b""
        await reservation.grow_to(reservation.size + _COPIES_TO_SPLIT * len(plain))
        return await in_thread(split, plain, route, most_parts)

    async def _parse(
        self,
        read: Callable[[Skeleton, str, str | None], T],
        given: Headers,
        body: Buffer,
        reservation: Room,
    ) -> T:
        session_id = given.get(self._session_header, "") if self._session_header else None
        content_type = given.get("content-type", "")
        # Finding a skeleton is quick, and its size tells whether the rest will be.
        is_light = len(body) <= _LIGHT_BODY
        skeleton = Skeleton(body) if is_light else await in_thread(Skeleton, body)
        if skeleton.size > _LIGHT_STRUCTURE and not is_form(content_type):
            await reservation.grow_to(reservation.size + skeleton.working_memory)
        elif is_light:
            return read(skeleton, content_type, session_id)
        return await in_thread(read, skeleton, content_type, session_id)

    async def _inflate(self, given: Headers, body: Buffer, reservation: Room) -> Buffer | None:
        """Decompresses a body, or returns None if it is broken. `--max-body-mb` applies."""
        if codings := given.getall("content-encoding", None):
            try:
                for decoder in decoders_for(",".join(codings)):
                    body = await self._decode(body, decoder, reservation)
            except BROKEN_CODING:
                return None
        return body

    async def _decode(self, packed: Buffer, decoder: Decoder, reservation: Room) -> Buffer:
        plain = bytearray()
        held = reservation.size
        await reservation.grow_to(held + DECODER_MEMORY)
        for piece in decoder(packed):
            plain += piece
            check_size(len(plain), self._limit)
            # Twice, for the decoder's window and for the room that a bytearray takes to grow.
            await reservation.grow_to(held + DECODER_MEMORY + 2 * len(plain))
            await asyncio.sleep(0)
        reservation.shrink_to(held + len(plain))
        return plain


async def in_thread(work: Callable[..., T], *arguments: object) -> T:
    return await asyncio.get_running_loop().run_in_executor(_THREADS, work, *arguments)
