"""Keeps the engines, keys, clients and aliases as the config file and the key files have them."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Protocol

from pydantic import BaseModel, SecretStr, TypeAdapter, ValidationError

from ..clients.keys import (
    key_files,
    read_key_file,
    read_named_keys,
    require_separate_engine_key,
    with_keys_from,
)
from ..clients.registry import Keyring
from ..config.errors import SettingsError
from ..config.file import ConfigFile, check_names, parse_config, read_bytes
from ..config.settings import KEYS, Addresses, Aliases, RouterSettings
from ..fleet.membership import Membership

log = logging.getLogger(__name__)

_RELOADED = {"engines", "clients", "aliases", *KEYS}
_NOT_IN_A_FILE = {"engine", "config", "config_ignores", "config_overrides"}
_NAMES = {*RouterSettings.model_fields, "engines"} - _NOT_IN_A_FILE


class _Sections(BaseModel):
    """The parts of a config file that are checked again at each edit, one at a time."""

    engines: Addresses = []
    aliases: Aliases = {}


class Follower(Protocol):
    """A part outside the router, such as `limpet up`, that starts engines and acts on edits."""

    @property
    def names(self) -> Collection[str]:
        """The settings that the follower acts on, in place of the router."""

    @property
    def unapplied(self) -> list[str]:
        """A sentence for each edit of those settings that is not in force."""

    def on_edit(self, file: ConfigFile, aliases: dict[str, str]) -> None:
        """Is called at the start and after each edit. Raises SettingsError to refuse an edit."""


@dataclass(frozen=True)
class _Snapshot:
    """What the files held at one moment. A file that could not be read has its error here."""

    config: bytes | str = field(repr=False)
    keys: dict[Path, str] = field(repr=False)


@dataclass(frozen=True)
class _Config:
    """All that the files say, checked and ready to apply."""

    file: ConfigFile | None = field(repr=False)
    keyring: Keyring
    engine_key: SecretStr | None
    aliases: dict[str, str]
    engines: Addresses | None


class Reloader:
    """Follows the files. A broken edit changes nothing, and stays in `fault` until mended.

    All that takes longer for a larger file runs in a thread, and only the result is applied on the
    event loop. `unapplied` has a sentence for each part of a sound edit that is not in force.
    """

    def __init__(
        self,
        membership: Membership,
        settings: RouterSettings,
        on_clients: Callable[[Keyring, dict[str, str]], None],
        follower: Follower | None = None,
    ) -> None:
        """Raises SettingsError if the files are not fit to start with."""
        self.fault: str | None = None
        self.unapplied: list[str] = []
        self._path = settings.config
        self._membership = membership
        self._settings = settings
        self._on_clients = on_clients
        self._follower = follower
        self._has_engines = False
        self._has_asked_for_key = False
        content = read_bytes(self._path) if self._path else b""
        file = self._parse(content)
        self._running = file
        # This is a field, so that a `watch` that failed and is started again carries on from it.
        self._handled = _Snapshot(content, _read_keys(key_files(settings, file)))
        self._first = self._check(file)
        self._apply(self._first)

    async def watch(self, interval: float) -> None:
        """A change counts once two readings agree, so that a half-written file is never used."""
        latest = self._handled
        while True:
            await asyncio.sleep(interval / 2)
            earlier = latest
            latest = await asyncio.to_thread(self._read)
            if earlier == latest != self._handled:
                self._handled = latest
                await self._reload(latest.config)

    def _read(self) -> _Snapshot:
        keys = _read_keys(self._handled.keys)
        try:
            return _Snapshot(read_bytes(self._path) if self._path else b"", keys)
        except SettingsError as error:
            return _Snapshot(str(error), keys)

    async def _reload(self, content: bytes | str) -> None:
        try:
            self._apply(await asyncio.to_thread(self._load, content))
        except SettingsError as error:
            # A broken edit must not hold up the rotation of a key file.
            with suppress(SettingsError):
                running = await asyncio.to_thread(self._check, self._running)
                self._on_clients(running.keyring, running.aliases)
            log.error("Keeping the running engines and clients: %s", error)
            self.fault = str(error)
        else:
            log.info("Reloaded %s", self._path or "the key files")
            self.fault = None
            for sentence in self.unapplied:
                log.warning("%s", sentence)

    def _load(self, content: bytes | str) -> _Config:
        file = self._parse(content)
        self._follow_key_files(file)
        return self._check(file)

    def _parse(self, content: bytes | str) -> ConfigFile | None:
        if isinstance(content, str):
            raise SettingsError(content)
        return parse_config(self._path, content) if self._path else None

    def _follow_key_files(self, edited: ConfigFile | None) -> None:
        """Also watches the key files of an edit that fails, since one may be yet to come."""
        paths = {*key_files(self._settings, self._running), *key_files(self._settings, edited)}
        known = self._handled.keys
        keys = {path: known[path] for path in paths & known.keys()}
        self._handled = _Snapshot(self._handled.config, keys | _read_keys(paths - known.keys()))

    def _check(self, file: ConfigFile | None) -> _Config:
        """Checks the files and applies nothing. Raises SettingsError for the first fault."""
        ignored = self._settings.config_ignores
        if file:
            check_names(file, _NAMES | ignored)
        engines = self._engines_of(file) if file and "engines" not in ignored else None
        aliases = self._aliases_of(file)
        settings = with_keys_from(file, self._settings)
        named = read_named_keys(settings, file)
        if self._follower:
            require_separate_engine_key(settings, named)
        return _Config(file, Keyring(settings, named), settings.engine_api_key, aliases, engines)

    def _apply(self, config: _Config) -> None:
        if config.file and self._follower:
            self._follower.on_edit(config.file, config.aliases)
        self._on_clients(config.keyring, config.aliases)
        if not self._follower:  # A follower gives each engine its key as it starts it.
            self._membership.set_engine_key(config.engine_key)
        if config.engines is not None:
            self._has_engines = True
            self._membership.configure(config.engines)
        self._has_asked_for_key |= config.keyring.asks_for_key
        self._running = config.file
        self.unapplied = list(self._find_unapplied(config))

    def _find_unapplied(self, config: _Config) -> Iterator[str]:
        if not (config.file and self._first.file):
            return
        settings = self._settings
        follower = self._follower
        left_to_others = follower.names if follower else settings.config_ignores
        yield from _unapplied_edits(settings, self._first.file, config.file, left_to_others)

        flagged = {each.name: each for each in settings.engine}
        for engine in config.engines or ():
            is_overridden = flagged.get(engine.name, engine) != engine
            if is_overridden and engine not in (self._first.engines or ()):
                yield overridden_edit(f"the engine {engine.name}", "--engine")

        if self._has_asked_for_key and not config.keyring.asks_for_key:
            yield (
                "The config lists no key for clients, so all are refused. "
                "To ask for no key, restart the router."
            )
        if follower:
            yield from follower.unapplied
            if self._has_asked_for_key and not (config.engine_key or settings.engine_api_key):
                yield (
                    "The engines were started with no key, so their ports are a way round the "
                    "router's. Set engine_api_key, which restarts them one at a time."
                )

    def _aliases_of(self, file: ConfigFile | None) -> dict[str, str]:
        if not file or (listed := file.values.get("aliases")) is None:
            return self._settings.aliases
        try:
            own = _Sections.model_validate({"aliases": listed}).aliases
            return _Sections(aliases=own | self._settings.aliases).aliases
        except ValidationError as error:
            raise file.explain(error) from None

    def _engines_of(self, file: ConfigFile) -> Addresses | None:
        if file.values.get("engines") is None:
            if self._has_engines:
                raise file.fault(
                    ("engines",), "no engines are listed; for none, write `engines: []`"
                )
            return None
        try:
            return _Sections.model_validate({"engines": file.values["engines"]}).engines
        except ValidationError as error:
            raise file.explain(error) from None


def _unapplied_edits(
    settings: RouterSettings, first: ConfigFile, edited: ConfigFile, left_to_others: Collection[str]
) -> list[str]:
    """Returns a sentence for each setting that was edited, but is not in force.

    No sentence quotes a value, which may be a key.
    """
    sentences = []
    overrides = settings.overrides
    for name in sorted({*first.values, *edited.values}.difference(left_to_others)):
        written = edited.values.get(name)
        if written == first.values.get(name) or (name in _RELOADED and name not in overrides):
            continue
        if name in overrides and written is None:
            continue  # The file no longer contradicts the flag.
        try:
            if name in RouterSettings.model_fields and _is_in_force(settings, name, written):
                continue
        except (ValidationError, OSError):
            sentences.append(_not_in_force(name, "its value is not valid"))
            continue
        if name in overrides:
            sentences.append(overridden_edit(name, overrides[name]))
        else:
            sentences.append(_not_in_force(name, "it needs a restart"))
    return sentences


def overridden_edit(name: str, source: str) -> str:
    return _not_in_force(name, f"{source} overrides the file")


def _not_in_force(name: str, cause: str) -> str:
    return f"The edit of {name} is not in force, since {cause}."


def _is_in_force(settings: RouterSettings, name: str, written: Any) -> bool:
    """Compares what the text means, so that writing out a default changes nothing."""
    field = RouterSettings.model_fields[name]
    if written is None:
        return bool(getattr(settings, name) == field.default)
    if isinstance(field.default, list) and isinstance(written, str):
        written = [written]
    kind: Any = Annotated[field.annotation, field]
    return bool(getattr(settings, name) == TypeAdapter(kind).validate_python(written))


def _read_keys(paths: Iterable[Path]) -> dict[Path, str]:
    keys = {}
    for path in paths:
        try:
            keys[path] = read_key_file(path)
        except ValueError as error:
            keys[path] = str(error)
    return keys
