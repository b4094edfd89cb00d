"""Passes a trainer's weight updates on, and works out which servers took every part."""

import asyncio
import json
import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from weakref import WeakKeyDictionary

from ..fleet.engine import Engine
from ..fleet.listing import Model
from .broadcast import Caller, FleetCall, Result
from .restarts import Restarts
from .weights import SET_VERSION, Weights

_START = "/start_weight_update"
_START_DRAFT = "/start_draft_weight_update"
_PART = "/update_weights"
_FINISH = "/finish_weight_update"
_LOADS_WEIGHTS = re.compile(r"(re)?load_weights|update_(weight|named_param)")  # a worker's method
_SETS_ONE_TENSOR = re.compile(r"update_(weight|named_param)$")
_NOT_NAMED = "it lacks the last weight update, so it was not given that update's version"


@dataclass
class _OpenUpdate:
    """An update that has been started and not yet finished."""

    in_step: set[Engine]
    up_to_date: set[Engine]  # These held the newest weights when it started.
    name: str | None = None  # The trainer's own version for it.
    has_taken_part: bool = False
    has_refused_part: bool = False


@dataclass
class _Tensors:
    """The tensors that a trainer sends one call at a time, with no start or finish around them."""

    names: set[str] = field(default_factory=set)
    missed: WeakKeyDictionary[Engine, set[str]] = field(default_factory=WeakKeyDictionary)


def is_update(call: FleetCall) -> bool:
    if call.route == "/collective_rpc":
        return bool(_LOADS_WEIGHTS.match(str(call.fields.get("method"))))
    return call.route in (_START, _START_DRAFT, _PART, _FINISH, SET_VERSION)


class Updates:
    """Promises that a server gets an update's version only if it took all of that update."""

    def __init__(self, caller: Caller, weights: Weights, restarts: Restarts) -> None:
        self._caller = caller
        self._weights = weights
        self._restarts = restarts
        self._open: dict[Model, _OpenUpdate] = {}
        self._tensors = defaultdict[Model, _Tensors](_Tensors)
        restarts.listeners.append(self._on_restart)

    def is_open(self, model: Model) -> bool:
        return model in self._open

    async def make(self, call: FleetCall, model: Model, servers: list[Engine]) -> list[Result]:
        if call.route == SET_VERSION:
            return await self._name(call, model, servers)
        if call.route == _FINISH:
            return await self._finish(call, model, servers)
        results = await self._caller.pass_on(call, servers)
        took_it = _succeeded(results)
        if call.route in (_START, _START_DRAFT):
            up_to_date = self._up_to_date(servers)
            # New weights for the draft model do not make up for missing those of the model itself.
            in_step = took_it if call.route == _START else took_it & up_to_date
            if took_it:
                self._open[model] = _OpenUpdate(in_step, up_to_date)
        elif model in self._open and call.fields.get("method") != "reload_weights":
            self._on_part(model, took_it)
        elif took_it:
            # A reload replaces every weight, so it also ends an update that a trainer abandoned.
            self._open.pop(model, None)
            await self._conclude(model, servers, self._with_all_tensors(call, model, results))
        return results

    def _on_part(self, model: Model, took_it: set[Engine]) -> None:
        update = self._open[model]
        if took_it:
            update.has_taken_part = True
            update.in_step &= took_it
            self._weights.on_update(model, update.in_step)
        else:
            # Every server keeps its earlier weights for this part, so those must have been alike.
            update.has_refused_part = True
            update.in_step &= update.up_to_date

    async def _finish(self, call: FleetCall, model: Model, servers: list[Engine]) -> list[Result]:
        update = self._open.get(model) or _OpenUpdate(self._up_to_date(servers), set())
        name = _text(call.fields.get("weight_version"))
        fields = {key: value for key, value in call.fields.items() if key != "weight_version"}
        unnamed = call if name is None else replace(call, body=json.dumps(fields).encode())
        calls = (
            self._caller.pass_on(call if server in update.in_step else unnamed, [server])
            for server in servers
        )
        with self._weights.changing(servers):
            results = [result for [result] in await asyncio.gather(*calls)]
        if took_it := _succeeded(results):
            self._open.pop(model, None)
            name = name or update.name
            if name or update.has_taken_part or not update.has_refused_part:
                self._tensors.pop(model, None)
                await self._conclude(model, servers, update.in_step & took_it, name)
        return results

    async def _name(self, call: FleetCall, model: Model, servers: list[Engine]) -> list[Result]:
        """Gives the trainer's version to the servers that hold the weights that it stands for."""
        name = _text(call.fields.get("new_version"))
        if name is None:
            return await self._caller.pass_on(call, servers)  # The engines will refuse it.
        if update := self._open.get(model):
            # A server may yet miss a part, so the name is given when the update is finished.
            update.name = name
            return [Result(each, 200, {"success": True, "new_version": name}) for each in servers]
        holders = self._up_to_date(servers)
        with self._weights.changing(servers):
            results = await self._caller.pass_on(call, holders)
        if _succeeded(results):
            await self._conclude(model, servers, holders, name)
        by_server = {result.server: result for result in results}
        return [by_server.get(each) or Result(each, error=_NOT_NAMED) for each in servers]

    async def _conclude(
        self, model: Model, servers: list[Engine], holders: set[Engine], name: str | None = None
    ) -> None:
        with self._weights.changing(servers):
            # Only its start time shows when a server that states no version loses the update.
            unknown = (each for each in holders if self._weights.needs_start_time(each))
            await asyncio.gather(*map(self._restarts.check, unknown))
            self._weights.on_update(model, holders, name)
        await asyncio.gather(*map(self._weights.restate, servers))

    def _with_all_tensors(
        self, call: FleetCall, model: Model, results: Sequence[Result]
    ) -> set[Engine]:
        """Returns the servers that have taken the latest call for every tensor so far."""
        if not (names := _tensors_in(call)):
            self._tensors.pop(model, None)
            return _succeeded(results)
        tensors = self._tensors[model]
        tensors.names |= names
        for server, _, _, error, _ in results:
            if server not in tensors.missed and self._weights.is_behind(server):
                tensors.missed[server] = set(tensors.names)
            missed = tensors.missed.pop(server, set())
            if missed := missed | names if error else missed - names:
                tensors.missed[server] = missed
        return _succeeded(results).difference(tensors.missed)

    def _up_to_date(self, servers: Collection[Engine]) -> set[Engine]:
        return {server for server in servers if not self._weights.is_behind(server)}

    def _on_restart(self, server: Engine) -> None:
        for update in self._open.values():
            update.in_step.discard(server)
        for tensors in self._tensors.values():
            tensors.missed.pop(server, None)  # It is behind, so it then counts as missing them all.


def _succeeded(results: Sequence[Result]) -> set[Engine]:
    return {result.server for result in results if not result.error}


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) else None


def _tensors_in(call: FleetCall) -> set[str]:
    """Returns the tensors that a call names. One that names none is taken to hold them all."""
    match call.fields:
        case {"update_info": {"names": [*names]}}:
            return set(map(str, names))
        case {"method": str(method), "args": [str(name), *_]} | {
            "method": str(method),
            "kwargs": {"name": str(name)},
        } if _SETS_ONE_TENSOR.match(method):
            return {name}
    return set()
