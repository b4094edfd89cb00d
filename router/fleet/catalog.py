"""Finds the pool that a model's name stands for.

An engine that is down keeps the models that it last listed. An engine that lists none, or has yet
to be asked, is a *wildcard*: it may serve any name.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import islice
from typing import Any, Generic, Protocol, TypeVar

from ..http.errors import Refusal
from .engine import Engine, State
from .fleet import Fleet
from .pool import OTHER_MODEL, EngineGroup, ModelPool

_NAMES_SHOWN = 50
_NAMES_KEPT = 4096


class _HasState(Protocol):
    """An engine, as the router or a reader of its status knows it."""

    @property
    def state(self) -> str: ...


E = TypeVar("E", bound=_HasState)


class ModelIndex(Generic[E]):
    """The rule for which engines may serve a name, applied to a fleet at one moment.

    `models_of` gives an engine's models, or None if it has yet to list them. `former` names the
    models that the fleet once had. `limpet where` applies the same rule to a router's status.
    """

    def __init__(
        self,
        engines: Sequence[E],
        models_of: Callable[[E], frozenset[str] | None],
        former: Iterable[str] = (),
    ) -> None:
        self.wildcards = [engine for engine in engines if not models_of(engine)]
        self.groups = _group_by_engines(engines, models_of)
        self.models = {name for names, _ in self.groups for name in names}
        # A former model can only come back on an engine that has yet to say what it serves.
        self.former = set(former) - self.models
        self._longest = max(map(len, self.models | self.former), default=0)

        takes_any = any(models_of(engine) is not None for engine in self.wildcards)
        may_grow = not self.models or any(engine.state == State.LISTING for engine in engines)
        self.takes_other_names = takes_any or may_grow

    def known_name(self, model: str) -> str | None:
        """The listed or former model that this name stands for, if there is one."""
        names = _spellings(model, self._longest)
        return next((name for name in names if name in self.models or name in self.former), None)

    def get(self, model: str) -> Sequence[E] | None:
        """The engines that may serve this name, or None if the fleet has never had it."""
        if (name := self.known_name(model)) is None and not self.takes_other_names:
            return None
        return self.wildcards + next((each for names, each in self.groups if name in names), [])

    def describe_models(self) -> str:
        names = sorted(self.models)
        known = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if names[_NAMES_SHOWN:] else "")
        return f"The models are: {known}."


def _group_by_engines(
    engines: Sequence[E], models_of: Callable[[E], frozenset[str] | None]
) -> list[tuple[list[str], list[E]]]:
    """Each set of engines with the models that exactly those list. Adapters add little work."""
    alike = defaultdict[frozenset[str], list[E]](list)
    for engine in engines:
        alike[models_of(engine) or frozenset()].append(engine)
    lists_of = defaultdict[str, list[frozenset[str]]](list)
    for models in alike:
        for name in models:
            lists_of[name].append(models)
    names_of = defaultdict[tuple[frozenset[str], ...], list[str]](list)
    for name in sorted(lists_of):
        names_of[tuple(lists_of[name])].append(name)
    return [(names, [e for each in key for e in alike[each]]) for key, names in names_of.items()]


def _spellings(model: str, longest: int) -> Iterator[str]:
    """Ollama lists `eye` as `eye:latest`. SGLang takes `base:adapter`, and may list only `base`."""
    yield model
    yield f"{model}:latest"
    model = model[: longest + 1]
    while model := model.rpartition(":")[0]:
        yield model


class Catalog:
    """Owns the pools, and updates them after each change of the fleet."""

    def __init__(self, fleet: Fleet) -> None:
        self.listed: dict[str, ModelPool] = {}  # the models that some engine lists, by name
        self.any_model = ModelPool(OTHER_MODEL)  # for a request that names none
        self.unlisted = ModelPool(OTHER_MODEL)  # the wildcards, for a name that nobody lists
        # Where vLLM has adapters, a resolver may load a further one when a request first names it.
        self.resolvers = ModelPool(OTHER_MODEL)
        self._fleet = fleet
        self._bases: dict[str, ModelPool] = {}  # every base model ever listed, the latest last
        self._guessed: dict[str, ModelPool] = {}  # unlisted names that a fleet's only model took
        self._members: dict[frozenset[Engine], frozenset[Engine]] = {}
        self._rebuild()
        fleet.observers.append(self._rebuild)

    @property
    def pools(self) -> list[ModelPool]:
        former = (self._bases[name] for name in self._index.former)
        return [*self.listed.values(), *former, self.any_model, self.unlisted, self.resolvers]

    def find(self, model: str | None, *, may_guess: bool) -> ModelPool | None:
        """The pool for a new request, or None if there is no engine for it to wait for.

        Engines may accept names that they do not list. In a fleet of one model there is no wrong
        engine to choose, so with `may_guess`, such a name is left for them to judge.
        """
        pool = self._look_up(model)
        is_expected = model is None or model in self._fleet.expected_models
        if pool and (pool.engines or is_expected or not self._fleet.engines):
            return pool
        if not (may_guess and model and self.only and pool in (None, self.unlisted)):
            return None
        # An engine that is still starting may turn out to serve a name that is new to the fleet.
        if not self._index.wildcards:
            self._guessed.pop(model, None)
            self._guessed[model] = self.only
            _trim(self._guessed)
        return self.only if self._guessed.get(model) is self.only else None

    def find_resolvers(self, model: str | None) -> ModelPool | None:
        """The last resort for a name that the fleet has never had: it may be a new adapter's."""
        return self.resolvers if self.resolvers.engines and not self._look_up(model) else None

    def follow(self, model: str | None, pool: ModelPool) -> ModelPool | None:
        """The pool for a request that was resolved to `pool` before the fleet last changed.

        It gets None only if its name has become unknown, and not because its engines have left.
        """
        found = self._look_up(model)
        if found and (found is not self.unlisted or found.engines):
            return found
        if self.only and self.only in (pool, self._guessed.get(model or "")):
            return self.only
        return found or self.find_resolvers(model)

    def reported_as(self, pool: ModelPool | None) -> ModelPool:
        """The pool under whose name a request counts. A fleet's only model takes every name."""
        is_listed = pool and self.listed.get(pool.name) is pool
        return pool if pool and is_listed else self.only or self.unlisted

    def is_former(self, model: str | None) -> bool:
        """Whether the fleet once had this model, and now has no engine that may."""
        pool = self._look_up(model)
        return bool(pool and not pool.engines)

    def peers_of(self, engine: Engine) -> Sequence[Engine]:
        """This engine, and all that share a model with it. Wildcards are each other's peers."""
        return self._peers_by_models(_models_of(engine) or frozenset())

    def not_found(self, model: str | None) -> Refusal:
        name = (model or "")[:200]
        message = f"No engine serves the model {name!r}. {self._index.describe_models()}"
        return Refusal(404, "model_not_found", message)

    def _look_up(self, model: str | None) -> ModelPool | None:
        if model is None:
            return self.any_model
        if pool := self.listed.get(model):
            return pool
        if name := self._index.known_name(model):
            return self.listed.get(name) or self._bases[name]
        return self.unlisted if self._index.takes_other_names else None

    def _rebuild(self) -> None:
        engines = self._fleet.engines
        listings = dict.fromkeys(engine.listing for engine in engines if engine.listing)
        for name in (name for listing in listings for name in listing.bases):
            pool = self._bases.pop(name, None) or self.listed.get(name) or ModelPool(name)
            self._bases[name] = pool
        _trim(self._bases)
        self._index = ModelIndex(engines, _models_of, self._bases)
        self._update_pools()

        adapted = {each.bases for each in listings if len(each.bases) < len(each.models)}
        akin = {each for each in listings if each.kind == "vllm" and each.bases in adapted}
        self.resolvers.engines = self._group(e for e in engines if e.listing in akin)
        self.any_model.engines = self._group(engines)
        self._set_turn_keys()

        self.only = next(iter(self.listed.values())) if len(self.listed) == 1 else None
        # Whether a request could reach an engine that lacks its model.
        self.is_mixed = any(len(pool.engines) < len(engines) for pool in self.listed.values())
        self.contexts_differ = len({each.context for each in listings}) > 1
        self._peers_by_models = cache(self._engines_sharing)

    def _update_pools(self) -> None:
        index = self._index
        before = self.listed
        self._earlier_members = self._members
        self._members = {}
        self.listed = {}
        for names, engines in index.groups:
            listed_by = EngineGroup(engines)
            group = self._group(index.wildcards + engines)
            for name in names:
                pool = self._bases.get(name) or before.get(name) or ModelPool(name)
                pool.engines = group
                pool.listed_by = listed_by
                self.listed[name] = pool
        self.unlisted.engines = self._group(index.wildcards)
        self.unlisted.listed_by = EngineGroup(e for e in index.wildcards if e.listing)
        for name in index.former:
            self._bases[name].engines = self.unlisted.engines
            self._bases[name].listed_by = EngineGroup()

    def _group(self, engines: Iterable[Engine]) -> EngineGroup:
        """Equal sets of engines get the same `members` object, from one change to the next too.

        The queue looks its lines up by that set, and comparing two copies would cost a step for
        each engine, for each request that waits.
        """
        group = EngineGroup(engines)
        members = self._earlier_members.get(group.members, group.members)
        group.members = self._members.setdefault(members, members)
        return group

    def _set_turn_keys(self) -> None:
        """Joins the models that share an engine, directly or through another model."""
        keys: dict[Engine, str] = {}
        for (name, *_), _ in self._index.groups:
            engines = self.listed[name].engines
            joined = {keys[engine] for engine in engines if engine in keys}
            linked = [engine for engine, key in keys.items() if key in joined] if joined else []
            keys |= dict.fromkeys((*linked, *engines), min(joined, default=name))
        for pool in self.pools:
            pool.turn_key = keys.get(pool.engines[0]) if pool.engines else None

    def _engines_sharing(self, models: frozenset[str]) -> Sequence[Engine]:
        if not models:
            return self._index.wildcards
        groups = (engines for names, engines in self._index.groups if not models.isdisjoint(names))
        return list(dict.fromkeys(engine for engines in groups for engine in engines))


def _models_of(engine: Engine) -> frozenset[str] | None:
    return engine.listing.names if engine.listing else None


def _trim(names: dict[str, Any]) -> None:
    for name in list(islice(names, max(0, len(names) - _NAMES_KEPT))):
        del names[name]
