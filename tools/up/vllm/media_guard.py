"""Has vLLM load `limpet_media`, so that clients' URLs reach no private address."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from limpet.engine.settings import EngineSettings
from limpet.router.config.errors import SettingsError
from limpet.tools.sources import Given, variable

from .extensions.limpet_media.addresses import parse_host
from .install import VllmInstall

log = logging.getLogger(__name__)

_EXTENSIONS = Path(__file__).with_name("extensions")
_CONNECTOR = "VLLM_MEDIA_CONNECTOR"
_SETTING = "allow_media_host"


class MediaGuard(NamedTuple):
    """What to add to vLLM's command line and to its environment."""

    flags: list[str]
    variables: dict[str, str]


def media_guard(vllm: VllmInstall, given: Given, inherited: Mapping[str, str]) -> MediaGuard:
    if inherited.get(_CONNECTOR, "limpet") != "limpet":
        cause = f"{_CONNECTOR} names another connector"
        if source := given.source(_SETTING):
            raise SettingsError(f"{source} has no effect, since {cause}")
        log.warning("Clients' media URLs may reach private addresses, since %s", cause)
        return MediaGuard([], {})
    if not vllm.takes_media_connectors():
        raise SettingsError(
            "this vLLM is too old, or unknown, so clients' media URLs could reach private "
            f"addresses. Upgrade it, or set {_CONNECTOR}=http if you trust every client"
        )
    listed = given.parse(EngineSettings, only=[_SETTING]).allow_media_host
    try:  # vLLM would find a bad one only after it had loaded the model.
        hosts = [parse_host(host) for host in listed]
    except ValueError as error:
        raise SettingsError(str(error)) from None
    path = filter(None, [inherited.get("PYTHONPATH"), str(_EXTENSIONS)])
    return MediaGuard(
        ["--middleware=limpet_media.connector.Loader"],
        {
            _CONNECTOR: "limpet",
            "PYTHONPATH": os.pathsep.join(path),
            variable(_SETTING): " ".join(hosts),
        },
    )
