"""Which engines serve which model. An engine that is down keeps the models that it last listed."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Any, Generic, Protocol, TypeVar

from ..http.errors import Refusal
from .engine import Engine, State
from .fleet import Fleet

_NAMES_SHOWN, _NAMES_KEPT = 50, 4096


class _HasState(Protocol):
    """An engine, as the router or a reader of its status knows it."""

    @property
    def state(self) -> str: ...


E = TypeVar("E", bound=_HasState)


class ModelIndex(Generic[E]):
    """The rule for which engines may serve a model, applied to a fleet at one moment.

    `models_of` gives an engine's models, or None if it has yet to list them. `former` names models
    that the fleet once had.
    """

    def __init__(
        self,
        engines: Sequence[E],
        models_of: Callable[[E], Collection[str] | None],
        former: Iterable[str] = (),
    ) -> None:
        wildcards = [engine for engine in engines if not models_of(engine)]  # may serve any model
        self.listed = _group_by_model(engines, models_of)
        joined = {id(each): each for each in self.listed.values()}
        joined = {key: wildcards + each for key, each in joined.items()}
        self._by_model = {model: joined[id(each)] for model, each in self.listed.items()}
        self.models = set(self._by_model)
        self.is_mixed = any(len(serving) < len(engines) for serving in self._by_model.values())
        self.is_all_listed = not wildcards

        takes_any = any(models_of(engine) is not None for engine in wildcards)
        may_grow = not self._by_model or any(engine.state == State.LISTING for engine in engines)
        self._for_other_names = wildcards if takes_any or may_grow else None
        # A former model can only come back on an engine that has yet to say what it serves.
        self._by_model |= dict.fromkeys(set(former) - self.models, wildcards)
        self._longest = max(map(len, self._by_model), default=0)

    def get(self, model: str) -> Sequence[E] | None:
        """Its engines, as the same object each time, or None if the fleet has never had it."""
        if (engines := self._by_model.get(model)) is not None:
            return engines
        found = (self._by_model.get(name) for name in _other_names(model, self._longest))
        return next((each for each in found if each is not None), self._for_other_names)

    def describe_models(self) -> str:
        names = sorted(self.models)
        known = ", ".join(names[:_NAMES_SHOWN]) + (", ..." if names[_NAMES_SHOWN:] else "")
        return f"The models are: {known}."


def _group_by_model(
    engines: Sequence[E], models_of: Callable[[E], Collection[str] | None]
) -> dict[str, list[E]]:
    """Models with the same engines share one list, so that adapters add little to the work."""
    alike: defaultdict[int, list[E]] = defaultdict(list)  # by the identity of their models
    for engine, models in (listed := [(engine, models_of(engine)) for engine in engines]):
        alike[id(models)].append(engine)
    groups: defaultdict[str, list[int]] = defaultdict(list)
    for key, models in {id(models): models for _, models in listed}.items():
        for model in models or ():
            groups[model].append(key)
    members = cache(lambda *keys: [engine for key in keys for engine in alike[key]])
    return {model: members(*keys) for model, keys in groups.items()}


def _other_names(model: str, longest: int) -> Iterator[str]:
    """Ollama lists `eye` as `eye:latest`. SGLang takes `base:adapter`, and may list only `base`."""
    yield f"{model}:latest"
    model = model[: longest + 1]
    while model := model.rpartition(":")[0]:
        yield model


class Catalog:
    """Keeps a `ModelIndex` of the fleet up to date, so that a lookup takes constant time."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._ever_listed: dict[str, None] = {}  # the latest last
        self._aliases: dict[str, set[str]] = {}  # each with the one model that the fleet then had
        self._rebuild()
        fleet.observers.append(self._rebuild)

    @property
    def is_mixed(self) -> bool:
        """Whether a request can reach an engine that lacks its model."""
        return self._index.is_mixed

    @property
    def listed(self) -> Mapping[str, Sequence[Engine]]:
        """Each model, and the engines that list it. Many models may share one sequence."""
        return self._index.listed

    def serves(self, model: str | None, *, may_be_alias: bool) -> bool:
        """Whether a new request for it has any engine to wait for."""
        if model is None:
            return True
        if (engines := self._index.get(model)) is not None:
            return bool(engines) or not self._fleet.engines or model in self._fleet.expected_models
        if not may_be_alias or len(self._index.models) != 1:
            return False
        # Engines may accept aliases that they do not list. With one model there is no wrong engine
        # to choose, so the name is left to them. But an engine that is starting may bring another.
        if self._index.is_all_listed:
            self._aliases.pop(model, None)
            self._aliases[model] = self._index.models
            _trim(self._aliases)
        return self._is_alias(model)

    def may_be_resolved(self, model: str | None) -> bool:
        """Whether it is a name that nobody lists, but that an engine may find as an adapter."""
        return bool(self._resolvers) and self._is_unlisted(model)

    def is_unknown(self, model: str | None) -> bool:
        """A request that is already waiting ends only then, and not when its engines leave."""
        return not self._resolvers and self._is_unlisted(model)

    def engines_for(self, model: str | None) -> Sequence[Engine]:
        """Those that may serve it, whether or not they can now. Raises a Refusal if unknown."""
        if model is None:
            return self._fleet.engines
        if (engines := self._index.get(model)) is not None:
            return engines
        if self._is_alias(model):
            return self._fleet.engines
        if self._resolvers:
            return self._resolvers
        raise self.not_found(model)

    def pool_of(self, model: str | None) -> str | None:
        """The same name for all models whose requests compete for any engine."""
        if not self._pools:
            names = {id(self._index.get(name)): name for name in sorted(self._index.models)}
            for name in names.values():
                engines = self._index.get(name) or ()
                joined = {self._pools[engine] for engine in engines if engine in self._pools}
                linked = [e for e, pool in self._pools.items() if pool in joined] if joined else []
                self._pools |= dict.fromkeys((*linked, *engines), min(joined, default=name))
        return next(map(self._pools.get, self.engines_for(model)), None)

    def not_found(self, model: str) -> Refusal:
        message = f"No engine serves the model {model[:200]!r}. {self._index.describe_models()}"
        return Refusal(404, "model_not_found", message)

    def _is_unlisted(self, model: str | None) -> bool:
        return model is not None and self._index.get(model) is None and not self._is_alias(model)

    def _is_alias(self, model: str) -> bool:
        return self._aliases.get(model) == self._index.models

    def _rebuild(self) -> None:
        listings = dict.fromkeys(engine.listing for engine in self._fleet.engines if engine.listing)
        for model in dict.fromkeys(model for each in listings for model in each.bases):
            self._ever_listed.pop(model, None)
            self._ever_listed[model] = None
        _trim(self._ever_listed)
        self.contexts_differ = len({each.context for each in listings}) > 1
        # Where vLLM has adapters, a resolver may load a further one when a request first names it.
        adapted = {each.bases for each in listings if len(each.bases) < len(each.models)}
        akin = {each for each in listings if each.kind == "vllm" and each.bases in adapted}
        self._resolvers = [engine for engine in self._fleet.engines if engine.listing in akin]
        self._pools: dict[Engine, str] = {}  # made when first needed
        self._index = ModelIndex(
            self._fleet.engines,
            lambda engine: engine.listing.models if engine.listing else None,
            self._ever_listed,
        )


def _trim(names: dict[str, Any]) -> None:
    for name in list(islice(names, max(0, len(names) - _NAMES_KEPT))):
        del names[name]
