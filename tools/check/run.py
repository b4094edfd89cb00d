"""Runs a whole check, in an order and at a pace that a fleet in production can bear."""

import asyncio
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from math import ceil
from typing import Any

import aiohttp
from rich.progress import Progress

from limpet.router.scheduler.sent_files import NO_FILE_YET
from limpet.router.telemetry.status_schema import decode_status
from limpet.tools.errors import CommandError
from limpet.tools.reporting.tables import progress_bar

from .cache_verdicts import has_prefix_hits
from .client import Client, KeyRefused, RequestFailed
from .inspection import identify, inspect, inspect_later, scrape
from .measurements import Measurements, Routing
from .settings import CheckSettings
from .subjects import RouterView, Subject, behind_router, by_address
from .times import OwnFile, Timer
from .trials import Trials

_ENGINES_PER_REQUEST, _MOST_AT_ONCE = 8, 16
_MOST_FILLED = 3
_PICTURES_ROUTED = 4


async def measure(
    settings: CheckSettings, model: str | None, router: RouterView | None
) -> Measurements:
    """Checks the router's engines, or with no router those in `settings`."""
    async with _session() as session:
        subjects = await _find_subjects(session, settings, router)
        with progress_bar() as progress:
            await _inspect_all(subjects, model, progress)
            routing, lacks_key = None, bool(router and await _lacks_client_key(router, session))
            # With ranks missing, some pictures have a home that refuses them.
            if router and not (lacks_key or any(each.is_missing_rank for each in subjects)):
                routing = await _watch_routing(router, router.client(session), model)
            if settings.other_tokens:
                chosen = _one_of_each_kind(subjects)
                for subject in progress.track(chosen, description="After other images"):
                    await inspect_later(subject, settings)
        if router:
            await _note_names(router, session, subjects)
    records = [subject.record for subject in subjects]
    has_admin_key = bool(router and router.admin_key)
    return Measurements(
        records, routing, router is not None, settings.other_tokens > 0, has_admin_key, lacks_key
    )


async def time_one_engine(
    settings: CheckSettings, model: str | None, router: RouterView | None
) -> list[dict[str, Any]]:
    """Returns the lines of `--times-file`. Raises CommandError."""
    if router and not router.admin_key:
        # A router decides by itself which files go whole, and hides the size of the KV cache.
        raise CommandError("--times-file must reach an engine itself. Give --admin-key or --engine")
    samples = list(map(OwnFile.read, settings.sample))
    async with _session() as session:
        subjects = await _find_subjects(session, settings, router)
        subject = await _first_to_serve(subjects, model)
        try:
            is_vllm = subject.record.owner == "vllm"
            trials = Trials(subject.client, subject.record.model)
            timer = Timer(
                subject,
                takes_names=is_vllm and await trials.refuses_unknown_name(),
                kv_tokens=(await scrape(subject)).reading().kv_tokens,
            )
            with progress_bar() as progress:
                progress.add_task("Timing one engine", total=None)
                await timer.warm_up(samples)
                await timer.time_texts()
                await timer.time_files(samples)
                await timer.time_encoder_cache(samples, settings.other_seconds)
        except RequestFailed as error:
            raise CommandError(f"cannot time {subject.record.name}: {error}") from None
    return timer.lines


def _session() -> aiohttp.ClientSession:
    """No reuse: a server may close an idle connection just as a request is sent on it."""
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(force_close=True))


async def _find_subjects(
    session: aiohttp.ClientSession, settings: CheckSettings, router: RouterView | None
) -> list[Subject]:
    if router:
        return behind_router(router, router.client(session))
    return await by_address(session, settings)


async def _first_to_serve(subjects: Sequence[Subject], model: str | None) -> Subject:
    cause = "none is up, or serves that model"
    for subject in subjects:
        try:
            if not subject.record.failure:
                await identify(subject, model)
                if not subject.record.is_left_out:
                    return subject
        except RequestFailed as error:
            cause = f"{subject.record.name}: {error}"
    raise CommandError(f"there is no engine to time: {cause}")


async def _lacks_client_key(router: RouterView, session: aiohttp.ClientSession) -> bool:
    try:
        if router.admin_key and not router.key:
            await router.client(session).read("v1/models")
    except RequestFailed as error:
        return isinstance(error, KeyRefused)
    return False


async def _note_names(
    router: RouterView, session: aiohttp.ClientSession, subjects: Sequence[Subject]
) -> None:
    """Reads the status afresh, since the check's own pictures may be the first that it routed."""
    client = replace(router, key=router.key or router.admin_key).client(session)
    try:
        status = decode_status(await client.read("status.json"))
    except (RequestFailed, ValueError):
        return
    by_engine = {member.name: member.by_name for member in status.members if member.kind == "vllm"}
    for subject in subjects:
        record = subject.record
        if not (record.at_once and (names := by_engine.get(record.name))):
            continue
        if "image" in names.modalities:
            record.repeats_went_by_name = subject.client.engine is not None
        elif cause := _cause_for_images(names.why_not or ""):
            record.why_no_names = cause


def _cause_for_images(why_not: str) -> str | None:
    """The status gives one cause for the whole engine, or one for each kind of file."""
    for cause in why_not.split("; "):
        if cause != NO_FILE_YET and not cause.startswith(("audio: ", "video: ")):
            return cause.removeprefix("image: ")
    return None


async def _inspect_all(subjects: Sequence[Subject], model: str | None, progress: Progress) -> None:
    """A few engines may share one machine and slow each other, so those go one at a time."""
    slots = asyncio.Semaphore(min(_MOST_AT_ONCE, ceil(len(subjects) / _ENGINES_PER_REQUEST)))
    bar = progress.add_task("Timing each engine", total=len(subjects))

    async def in_turn(subject: Subject) -> None:
        async with slots:
            await inspect(subject, model)
        progress.advance(bar)

    await asyncio.gather(*map(in_turn, subjects))


def _one_of_each_kind(subjects: Sequence[Subject]) -> list[Subject]:
    """Other images push real ones out of an engine's caches, so few engines get them."""
    kinds: dict[object, Subject] = {}
    for subject in subjects:
        engine = subject.record
        if engine.at_once is None or engine.hides_ranks:
            continue
        if has_prefix_hits(engine, engine.at_once) is not False:
            kinds.setdefault((engine.model, engine.owner, engine.version), subject)
    return list(kinds.values())[:_MOST_FILLED]


async def _watch_routing(router: RouterView, client: Client, model: str | None) -> Routing:
    up = [member for member in router.members if member.healthy]
    listed = Counter(name for member in up for name in member.models)
    model = model or max(listed, key=listed.__getitem__, default=None)
    engines = sum(not member.models or model in member.models for member in up)
    visits = []
    for _ in range(_PICTURES_ROUTED if engines > 1 else 0):
        with suppress(RequestFailed):  # the engine's own check says why
            visits.append(await Trials(client, model).visit())
    return Routing(router.policy, engines, visits)
