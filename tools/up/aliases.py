"""Moves the operator's aliases to a new model as a rollout brings up engines for it."""

import asyncio

from limpet.router.admin.changeover import Changeover
from limpet.router.config.file import ConfigFile

from .plan import Models


class Aliases:
    """Decides which version of the config file's aliases is in force.

    An edit may change the model and point the aliases at the new one. The earlier aliases then stay
    in force until enough engines serve the new model.
    """

    def __init__(self, first: Models) -> None:
        self.in_use = first  # the model whose aliases are in force
        self._coming: Models | None = None  # the next model, while neither model has an engine
        self._by_model: dict[Models, dict[str, str]] = {first: {}}
        self._edited = asyncio.Event()

    def record(self, file: ConfigFile, models: Models, aliases: dict[str, str]) -> None:
        """Keeps the aliases of an edit. Raises SettingsError if one names a model that it drops."""
        for alias, model in aliases.items():
            if model in self.in_use and model not in models:
                cause = f"{alias} would stand for a model that no engine serves; change it too"
                raise file.fault(("aliases", alias), cause)
        self._by_model[models] = aliases
        self._edited.set()

    def steer(self, target: Models, old_engines: int, new_engines: int) -> None:
        """Switches to the target's aliases once it has as many engines as the model in use."""
        if new_engines and new_engines >= old_engines:
            self.in_use = target
        # If neither model has an engine, requests for an alias wait to see which one will answer.
        self._coming = None if old_engines or self.in_use == target else target

    def publish(self, changeover: Changeover) -> None:
        now = self._by_model[self.in_use]
        coming = self._by_model[self._coming or self.in_use]
        changeover.set_aliases(now, None if coming == now else coming)

    async def publish_edits(self, changeover: Changeover) -> None:
        """Gives the router the aliases in force after each edit, until it is cancelled."""
        while True:
            await self._edited.wait()
            self._edited.clear()
            self.publish(changeover)
