"""Keeps the engines, named clients and aliases as the config file and the key files have them."""

import asyncio
import logging
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from pydantic import BaseModel, ValidationError

from ..config.aliases import Aliases
from ..config.client_keys import NamedKeys, key_files, read_key_file, read_named_keys
from ..config.errors import SettingsError
from ..config.file import ConfigFile, check_names, parse_config, read_bytes
from ..config.settings import Addresses, RouterSettings
from .membership import Membership

log = logging.getLogger(__name__)

_NAMES = {*RouterSettings.model_fields, "engines"} - {"engine", "config", "config_ignores"}


class _Engines(BaseModel):
    """The engines of a config file."""

    engines: Addresses


class _Aliases(BaseModel):
    """The aliases of a config file."""

    aliases: Aliases


class Follower(Protocol):
    """Somebody else who acts on edits of the config file."""

    @property
    def names(self) -> Collection[str]:
        """The settings that it follows."""

    def on_edit(self, file: ConfigFile, aliases: dict[str, str]) -> None:
        """Also called at the start. Raises SettingsError to refuse the whole edit."""


@dataclass(frozen=True)
class _Reading:
    """What the files held at one moment or, for one that could not be read, why not."""

    config: bytes | str = field(repr=False)
    keys: dict[Path, str] = field(repr=False)


class Reloader:
    """Follows the files. A broken edit changes nothing, and stays in `fault` until mended."""

    def __init__(
        self,
        membership: Membership,
        settings: RouterSettings,
        on_clients: Callable[[NamedKeys | None, dict[str, str]], None],
        follower: Follower | None = None,
    ) -> None:
        """Raises SettingsError if the files are not fit to start with."""
        self._path = path = settings.config
        self._membership = membership
        self._settings = settings
        self._on_clients, self._follower = on_clients, follower
        self._live = {"engines", "clients", "aliases"} - self._settings.config_ignores
        self._has_engines = False
        self.fault: str | None = None
        content = read_bytes(path) if path else b""
        self._first = self._running = self._parse(content)
        # Kept here, so that a restarted `watch` carries on.
        self._handled = _Reading(content, _read_keys(key_files(self._settings, self._first)))
        self._key_files = set(self._handled.keys)
        self._apply(self._first)

    async def watch(self, interval: float) -> None:
        """A change counts once two readings agree, so that a half-written file is never used."""
        latest = self._handled
        while True:
            await asyncio.sleep(interval / 2)
            earlier, latest = latest, await asyncio.to_thread(self._read)
            if earlier == latest != self._handled:
                self._handled = latest
                self._reload(latest.config)

    def _read(self) -> _Reading:
        keys = _read_keys(self._key_files)
        try:
            return _Reading(read_bytes(self._path) if self._path else b"", keys)
        except SettingsError as error:
            return _Reading(str(error), keys)

    def _parse(self, content: bytes | str) -> ConfigFile | None:
        if isinstance(content, str):
            raise SettingsError(content)
        return parse_config(self._path, content) if self._path else None

    def _reload(self, content: bytes | str) -> None:
        try:
            self._follow_key_files(file := self._parse(content))
            self._apply(file)
        except SettingsError as error:
            log.error("Keeping the running engines and clients: %s", error)
            self.fault = str(error)
            with suppress(SettingsError):  # a broken edit must not hold up a key's rotation
                self._on_clients(*self._names_in(self._running))
            return
        self.fault = None
        log.info("Reloaded %s", self._path or "the key files")
        if file and self._first:
            live = self._live.union(self._follower.names if self._follower else ())
            for name in sorted((file.values.keys() | self._first.values.keys()) - live):
                if file.values.get(name) != self._first.values.get(name):
                    log.warning("The new value of %s takes effect at the next start", name)

    def _follow_key_files(self, edited: ConfigFile | None) -> None:
        """Also those of an edit that may fail, since what it lacks may be a file yet to come."""
        paths = {*key_files(self._settings, self._running), *key_files(self._settings, edited)}
        known = self._handled.keys
        keys = {path: known[path] for path in paths & known.keys()}
        self._handled = _Reading(self._handled.config, keys | _read_keys(paths - known.keys()))
        self._key_files = paths

    def _apply(self, file: ConfigFile | None) -> None:
        """Checks everything before it changes anything."""
        if file:
            check_names(file, _NAMES | self._settings.config_ignores)
        addresses = self._engines_of(file) if file and "engines" in self._live else None
        named, aliases = self._names_in(file)
        if file and self._follower:
            self._follower.on_edit(file, aliases)
        self._on_clients(named, aliases)
        if addresses is not None:
            self._has_engines = True
            self._membership.configure(addresses)
        self._running = file

    def _names_in(self, file: ConfigFile | None) -> tuple[NamedKeys | None, dict[str, str]]:
        aliases = self._settings.aliases
        if file and (listed := file.values.get("aliases")) is not None:
            try:
                own = _Aliases.model_validate({"aliases": listed}).aliases
                aliases = _Aliases(aliases=own | aliases).aliases
            except ValidationError as error:
                raise file.explain(error) from None
        return read_named_keys(self._settings, file), aliases

    def _engines_of(self, file: ConfigFile) -> Addresses | None:
        if file.values.get("engines") is None:
            if self._has_engines:
                raise file.fault(
                    ("engines",), "no engines are listed; for none, write `engines: []`"
                )
            return None
        try:
            return _Engines.model_validate(file.values).engines
        except ValidationError as error:
            raise file.explain(error) from None


def _read_keys(paths: Iterable[Path]) -> dict[Path, str]:
    keys = {}
    for path in paths:
        try:
            keys[path] = read_key_file(path)
        except ValueError as error:
            keys[path] = str(error)
    return keys
