"""Works out who is in the fleet, from flags, the config file, DNS, Kubernetes and the admin API."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pydantic import SecretStr
from yarl import URL

from ..config.address import EngineAddress
from ..config.settings import RouterSettings
from .discovery import API_TIMEOUT, KubernetesService, Origin, follow_name
from .engine import Found, Location, Source, locate
from .fleet import Fleet
from .supervisor import Supervisor

log = logging.getLogger(__name__)

_LOOKUP_INTERVAL = 2  # This is in the fleet's time units.
_SHORTEST_API_TIMEOUT = 2  # This is in seconds, however much the router is sped up.


class Membership:
    """Merges the sources of addresses, and keeps the fleet equal to the result."""

    def __init__(self, fleet: Fleet, settings: RouterSettings) -> None:
        self.faults: dict[Origin, str] = {}  # Each says why a Service's pods cannot be followed.
        self._fleet = fleet
        self._settings = settings
        # Of two addresses with one name, the first counts.
        self._addresses: dict[Source, list[EngineAddress]] = {
            "admin": [],
            "flag": settings.engine,
            "config": [],
        }
        self._removed: set[str] = set()
        # An address may stand for many servers. These are those servers, by its origin.
        self._found: dict[Origin, list[Found]] = {}
        # If such an address has no server now, these are the models that its last ones served.
        self._last_models: dict[Origin, set[str]] = {}
        self._lookups = Supervisor(self._follow)
        self._update()

    def __contains__(self, name: str) -> bool:
        """Whether it is the name of a server, or of an address that stands for many."""
        return name in self._fleet.servers or any(name == a.name for _, a in self._active())

    def configure(self, addresses: Sequence[EngineAddress], source: Source = "config") -> None:
        self._addresses[source] = list(addresses)
        self._update()

    def set_engine_key(self, key: SecretStr | None) -> None:
        """Sets the key of each engine that has none in its address, from its next request on."""
        if key != self._settings.engine_api_key:
            self._settings = self._settings.model_copy(update={"engine_api_key": key})
            self._update()

    def add(self, address: EngineAddress) -> None:
        self._addresses["admin"].append(address)
        self._removed.discard(address.name)
        self._update()

    def remove(self, name: str) -> None:
        """The server stays out until `add`, or until its source drops it and lists it again."""
        self._addresses["admin"] = [a for a in self._addresses["admin"] if a.name != name]
        self._removed.add(name)
        self._update()

    def close(self) -> None:
        self._lookups.close()

    async def _follow(self, origin: Origin) -> None:
        def on_change(found: list[Found]) -> None:
            before = self._found.get(origin, [])
            if found != before:
                self._last_models[origin] = set() if found else self._models_at(before)
                self._found[origin] = found
                self._update()

        def on_fault(cause: str | None) -> None:
            fault = f"Cannot follow the pods of {origin.host}, so the last ones stand: {cause}."
            if not cause:
                self.faults.pop(origin, None)
            elif fault != self.faults.get(origin):
                log.error("%s", fault)
                self.faults[origin] = fault

        if origin.discovery == "k8s":
            timeout = max(_SHORTEST_API_TIMEOUT, API_TIMEOUT * self._fleet.time_unit)
            await KubernetesService(origin, timeout).follow(on_change, on_fault)
        else:
            await follow_name(origin.host, _LOOKUP_INTERVAL * self._fleet.time_unit, on_change)

    def _models_at(self, found: Sequence[Found]) -> set[str]:
        ips = {each.ip for each in found}
        there = (e for e in self._fleet.engines if e.endpoint.host in ips)
        return {model for engine in there if engine.listing for model in engine.listing.models}

    def _update(self) -> None:
        origins = {Origin.of(a) for _, a in self._active() if a.discovery}
        self._lookups.run_for(origins)
        for known in (self._found, self._last_models, self.faults):
            for origin in known.keys() - origins:
                del known[origin]
        locations: dict[str, Location] = {}
        for location in self._locations():
            locations.setdefault(location.name, location)
        given = {address.name for addresses in self._addresses.values() for address in addresses}
        self._removed &= given | locations.keys()
        self._fleet.expected_models = set().union(*self._last_models.values())
        self._fleet.become(each for name, each in locations.items() if name not in self._removed)

    def _active(self) -> Iterator[tuple[Source, EngineAddress]]:
        for source, addresses in self._addresses.items():
            yield from ((source, each) for each in addresses if each.name not in self._removed)

    def _locations(self) -> Iterator[Location]:
        urls: dict[str, URL] = {}
        for source, address in self._active():
            if not address.discovery:
                yield locate(address, source, self._settings)
            for found in self._found.get(Origin.of(address), ()):
                location = locate(address, source, self._settings, found)
                # Pods in two namespaces can have one name.
                if found.name and urls.setdefault(location.name, location.url) != location.url:
                    location = replace(location, name=f"{location.name}.{address.name}")
                yield location
