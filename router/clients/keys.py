"""Reads the router's keys and its named clients from the settings, the config file and key files.

No error message quotes a path or a variable's name, since a key may have been written in its place.
"""

import os
from collections.abc import Iterator
from pathlib import Path

from pydantic import BaseModel, SecretStr, ValidationError

from ..config.errors import SettingsError
from ..config.file import ConfigFile
from ..config.key import check_key
from ..config.settings import KEYS, ClientSettings, RouterSettings

_LARGEST_KEY_FILE = 8192  # far more than any key

NamedKeys = dict[SecretStr, ClientSettings]


class _Listed(BaseModel):
    """The clients of a config file."""

    clients: list[ClientSettings] | None = None


def with_keys_from(file: ConfigFile | None, settings: RouterSettings) -> RouterSettings:
    """Returns `settings` with the file's keys, unless they are overridden. Raises SettingsError."""
    if file is None:
        return settings
    keys = {name: getattr(settings, name) for name in KEYS}
    from_file = [
        n for n in KEYS if n not in settings.overrides and n not in settings.config_ignores
    ]
    for name in from_file:
        keys[name] = file.values.get(name)
    if not isinstance(keys["api_key"], list):
        keys["api_key"] = [keys["api_key"]] if keys["api_key"] else []
    try:
        checked = RouterSettings.model_validate(keys)
    except ValidationError as error:
        # An error about two equal keys names no setting, so point at the file's first key.
        place = [name for name in file.values if name in from_file][:1]
        raise file.explain(error, otherwise_at=tuple(place)) from None
    return settings.model_copy(update={name: getattr(checked, name) for name in KEYS})


def require_separate_engine_key(settings: RouterSettings, named: NamedKeys | None) -> None:
    """Refuses an engine key that a client also holds, since that client could bypass the router."""
    own = {*settings.api_key, *(named or ()), settings.admin_key, settings.metrics_key}
    if settings.engine_api_key and settings.engine_api_key in own:
        others = "--api-key, --admin-key and --metrics-key, and from each client's key"
        raise SettingsError(f"--engine-api-key must differ from {others}")


def read_named_keys(settings: RouterSettings, file: ConfigFile | None) -> NamedKeys | None:
    """Returns each client by its key, or None if `clients` is set nowhere. Raises SettingsError."""
    if not (settings.clients or (file and "clients" in file.values)):
        return None
    named: NamedKeys = {}
    names: set[str] = set()
    for client, source, index in _entries(settings, file):
        try:
            if client.name in names:
                raise ValueError("this name is given twice")
            # An unfilled template must not allow every model.
            if source and client.models is None and "models" in client.model_fields_set:
                raise ValueError("models: none is listed; to allow all, leave it out")
            key = _key_of(client, source)
            if key in named:
                raise ValueError(f"its key is also that of {named[key].name}")
            if key in settings.api_key or key in (settings.admin_key, settings.metrics_key):
                others = "--api-key, --admin-key and --metrics-key"
                raise ValueError(f"its key must differ from {others}")
        except ValueError as error:
            cause = f"clients: {client.name}: {error}"
            fault = source.fault(("clients", index), cause) if source else SettingsError(cause)
            raise fault from None
        names.add(client.name)
        named[key] = client
    return named


def key_files(settings: RouterSettings, file: ConfigFile | None) -> list[Path]:
    entries = _entries(settings, file)
    return [_path(each.api_key_file, source) for each, source, _ in entries if each.api_key_file]


def read_key_file(path: Path) -> str:
    """Returns the key in a file, or raises ValueError with the reason why it cannot be read."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_KEY_FILE + 1)
    except OSError as error:
        raise ValueError(f"cannot read its api_key_file: {error.strerror}") from None
    except UnicodeError:
        raise ValueError("its api_key_file is not UTF-8 text") from None
    if len(text) > _LARGEST_KEY_FILE:
        raise ValueError("its api_key_file is too long to be a key")
    return text.strip()


def _entries(
    settings: RouterSettings, file: ConfigFile | None
) -> Iterator[tuple[ClientSettings, ConfigFile | None, int]]:
    """Yields each client, the config file that lists it if any, and its index in that list."""
    yield from ((client, None, index) for index, client in enumerate(settings.clients))
    if file:
        try:
            listed = _Listed.model_validate(file.values).clients or []
        except ValidationError as error:
            raise file.explain(error) from None
        yield from ((client, file, index) for index, client in enumerate(listed))


def _key_of(client: ClientSettings, source: ConfigFile | None) -> SecretStr:
    if client.api_key:
        return client.api_key
    if client.api_key_file:
        if not (text := read_key_file(_path(client.api_key_file, source))):
            raise ValueError("its api_key_file is empty")
    elif not (text := os.environ.get(client.api_key_env or "", "").strip()):
        raise ValueError("the variable that its api_key_env names is empty or not set")
    return check_key(SecretStr(text))


def _path(written: str, source: ConfigFile | None) -> Path:
    """A relative path in a config file starts from that file's folder."""
    return (source.path.parent if source else Path()) / os.path.expanduser(written)
