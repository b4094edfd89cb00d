"""Hears of each edit of the config file from the router, and keeps those that need a rollout."""

from limpet.router.admin.reloading import overridden_edit
from limpet.router.config.file import ConfigFile
from limpet.tools.sources import Given

from .aliases import Aliases
from .plan import ENGINE_NAMES, Planner, served_names


class Edits:
    """The router's `Follower` under `limpet up`.

    `pending` holds the newest edit of the engines' settings until the rollout takes it. `unapplied`
    has a sentence for each edited setting that a flag or a variable overrides.
    """

    names = ENGINE_NAMES

    def __init__(self, planner: Planner, aliases: Aliases, file: ConfigFile | None) -> None:
        self.pending: Given | None = None
        self.unapplied: list[str] = []
        self._planner = planner
        self._aliases = aliases
        self._last_settings = _engine_settings(file)
        self._overridden_at_start = planner.overridden(file)

    def on_edit(self, file: ConfigFile, aliases: dict[str, str]) -> None:
        """Raises SettingsError to make the router refuse the whole edit."""
        given = self._planner.read(file)
        self._aliases.record(file, served_names(given), aliases)
        overridden = self._planner.overridden(file) - self._overridden_at_start
        self.unapplied = sorted(overridden_edit(each.name, each.source) for each in overridden)
        settings = _engine_settings(file)
        if settings != self._last_settings:
            self._last_settings = settings
            self.pending = given

    def take(self) -> Given:
        given = self.pending
        assert given, "no edit is pending"
        self.pending = None
        return given


def _engine_settings(file: ConfigFile | None) -> dict[str, object]:
    return {name: file and file.values.get(name) for name in ENGINE_NAMES}
