"""Finds a way to each engine: by its own address, or through a router."""

import json
import re
import ssl
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Protocol
from urllib.parse import quote

import aiohttp
from pydantic import SecretStr
from yarl import URL

from limpet.router.config.address import EngineAddress
from limpet.router.config.errors import SettingsError
from limpet.router.config.settings import RouterSettings, engine_tls_context
from limpet.router.fleet.discovery import DiscoveryError, KubernetesService, Origin, look_up
from limpet.router.fleet.engine import Engine, Found, locate
from limpet.router.http.headers import SESSION_ID
from limpet.router.media.hints import read_hints
from limpet.router.placement.rendezvous import Ranked, rank

from .client import Client
from .measurements import EngineRecord
from .settings import CheckSettings

_SESSIONS_TRIED_PER_ENGINE = 100


@dataclass(frozen=True)
class Subject:
    """An engine under check: the way to it, and what has been learnt of it."""

    record: EngineRecord
    client: Client
    rank: int | None = None
    models: Sequence[str] = ()  # as a router lists them

    @property
    def is_missing_rank(self) -> bool:
        found = self.record.ranks_found
        return self.rank is not None and found is not None and self.rank >= found


class Member(Ranked, Protocol):
    """An engine in a router's status."""

    @property
    def state(self) -> str: ...

    @property
    def healthy(self) -> bool: ...

    @property
    def models(self) -> Sequence[str]: ...


@dataclass(frozen=True)
class RouterView:
    """A running router, as its status describes it."""

    url: URL
    key: SecretStr | None
    policy: str
    members: Sequence[Member]
    cache_salt: str | None  # that of the key, which gives it homes of its own
    admin_key: SecretStr | None = None

    def client(self, session: aiohttp.ClientSession) -> Client:
        headers = {"Authorization": f"Bearer {self.key.get_secret_value()}"} if self.key else {}
        # One Authorization header cannot hold both the URL's password and a key.
        if self.key and self.url.user:
            headers = {"x-api-key": self.key.get_secret_value()}
        return Client(session, self.url, headers, ssl.create_default_context(), "--api-key")

    def tunnel(self, client: Client, engine: str, admin_key: SecretStr) -> Client:
        """To one engine's own routes. A client's key is for an engine that checks it itself."""
        url = URL(
            f"{str(self.url).rstrip('/')}/admin/engines/{quote(engine, safe='')}/direct",
            encoded=True,
        )
        headers = {**client.headers, "x-api-key": admin_key.get_secret_value()}
        return replace(client, url=url, headers=headers, key_flag="--admin-key")


async def by_address(session: aiohttp.ClientSession, settings: CheckSettings) -> list[Subject]:
    """Names engines and calls them just as a router with the same flags would."""
    router = RouterSettings(
        data_parallel_size=settings.data_parallel_size,
        engine_api_key=settings.engine_api_key,
        engine_ca_file=settings.engine_ca_file,
    )
    tls, subjects = engine_tls_context(router), []
    for address in settings.engine:
        for found in await _servers_at(address):
            server = locate(address, "flag", router, found)
            for number in range(server.ranks) if server.ranks else [None]:
                engine, tls_name = Engine(server, number), server.endpoint.tls_name
                client = Client(
                    session, server.url, engine.headers, tls, "--engine-api-key", tls_name
                )
                record = EngineRecord(engine.name, server.name, server.ranks)
                subjects.append(Subject(record, client, number))
    return subjects


async def _servers_at(address: EngineAddress) -> Sequence[Found | None]:
    host = address.url.raw_host or ""
    try:
        if address.discovery == "k8s":
            return await KubernetesService(Origin.of(address)).look_up()
        return await look_up(host) if address.discovery else [None]
    except DiscoveryError as error:
        raise SettingsError(f"cannot list the pods of {host}: {error}") from None
    except (OSError, UnicodeError):
        return [None]  # its first request then reports that it cannot be reached


def behind_router(router: RouterView, client: Client) -> list[Subject]:
    sessions = _sessions_by_home(router.members, router.cache_salt)
    places = [_server_and_rank(member.name) for member in router.members]
    ranks = Counter(server for server, number in places if number is not None)
    subjects = []
    for member, (server, number) in zip(router.members, places, strict=True):
        record = EngineRecord(member.name, server, ranks.get(server))
        if not member.healthy:
            record.failure = f"it is {'drained' if member.state == 'up' else member.state}"
        elif router.admin_key:
            direct = router.tunnel(client, member.name, router.admin_key)
            subjects.append(Subject(record, direct, number, member.models))
            continue
        elif member.name not in sessions or (router.policy != "sticky" and len(places) > 1):
            record.failure = "this router cannot be made to choose it. Give --admin-key"
        headers = {**client.headers, SESSION_ID: sessions.get(member.name, "")}
        pinned = replace(client, headers=headers, engine=member.name)
        subjects.append(Subject(record, pinned, number, member.models))
    return subjects


def _server_and_rank(name: str) -> tuple[str, int | None]:
    ranked = re.fullmatch(r"(.+)@(\d{1,4})", name)
    return (ranked[1], int(ranked[2])) if ranked else (name, None)


def _sessions_by_home(members: Sequence[Member], cache_salt: str | None) -> dict[str, str]:
    """A session id for each engine, found with the router's own hashing and no request."""
    sessions: dict[str, str] = {}
    body = json.dumps({"cache_salt": cache_salt}).encode()
    for number in range(_SESSIONS_TRIED_PER_ENGINE * len(members)):
        session = f"limpet-check-{number}"
        key = read_hints(body, session_id=session).session or 0
        sessions.setdefault(rank(key, members)[0].name, session)
        if len(sessions) == len(members):
            break
    return sessions
