"""Works out who is in the fleet, from flags, the config file, DNS and the admin API."""

from collections.abc import Iterator, Sequence

from ..config.address import EngineAddress
from ..config.settings import RouterSettings
from .discovery import follow_name
from .fleet import Fleet
from .location import Location, Source, locate
from .supervisor import Supervisor


class Membership:
    """Merges the sources of addresses, and keeps the fleet equal to the result."""

    def __init__(self, fleet: Fleet, settings: RouterSettings) -> None:
        self._fleet = fleet
        self._settings = settings
        # Of two addresses with one name, the first counts.
        self._addresses: dict[Source, list[EngineAddress]] = {
            "admin": [],
            "flag": settings.engine,
            "config": [],
        }
        self._removed: set[str] = set()
        self._ips: dict[str, list[str]] = {}
        self._lookups = Supervisor(self._follow)
        self._update()

    def __contains__(self, name: str) -> bool:
        """Whether it is the name of a server, or of a `dns+` address."""
        return name in self._fleet.servers or any(name == a.name for _, a in self._active())

    def configure(self, addresses: Sequence[EngineAddress], source: Source = "config") -> None:
        self._addresses[source] = list(addresses)
        self._update()

    def add(self, address: EngineAddress) -> None:
        self._addresses["admin"].append(address)
        self._removed.discard(address.name)
        self._update()

    def remove(self, name: str) -> None:
        """It stays out until `add`, or until the file or DNS drops it and lists it again."""
        self._addresses["admin"] = [a for a in self._addresses["admin"] if a.name != name]
        self._removed.add(name)
        self._update()

    def close(self) -> None:
        self._lookups.close()

    async def _follow(self, host: str) -> None:
        def on_change(ips: list[str]) -> None:
            self._ips[host] = ips
            self._update()

        await follow_name(host, self._settings.health_interval, on_change)

    def _update(self) -> None:
        hosts = {a.url.raw_host or "" for _, a in self._active() if a.follows_dns}
        self._lookups.run_for(hosts)
        self._ips = {host: ips for host, ips in self._ips.items() if host in hosts}
        locations: dict[str, Location] = {}
        for location in self._locations():
            locations.setdefault(location.name, location)
        given = {address.name for addresses in self._addresses.values() for address in addresses}
        self._removed &= given | locations.keys()
        self._fleet.become(each for name, each in locations.items() if name not in self._removed)

    def _active(self) -> Iterator[tuple[Source, EngineAddress]]:
        for source, addresses in self._addresses.items():
            yield from ((source, each) for each in addresses if each.name not in self._removed)

    def _locations(self) -> Iterator[Location]:
        for source, address in self._active():
            if not address.follows_dns:
                yield locate(address, source, self._settings)
                continue
            for ip in self._ips.get(address.url.raw_host or "", ()):
                yield locate(address, source, self._settings, ip)
