"""Passes a trainer's weight updates on, and works out which servers took every part.

A server that took a whole update is given its version, and states that from then on. So every
router can tell which servers hold the newest weights, and not only the one that the trainer uses.
"""

import asyncio
import json
import logging
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from ..fleet.served_model import OpenUpdate, ServedModel, Server
from ..fleet.weight_versions import DEFAULT
from ..http.errors import Refusal
from .broadcast import Caller, FleetCall, Result
from .ranks import Ranks

log = logging.getLogger(__name__)

_START = "/start_weight_update"
_START_DRAFT = "/start_draft_weight_update"
_PART = "/update_weights"
_FINISH = "/finish_weight_update"
_SET_VERSION = "/update_weight_version"
# These two match the name of the worker's method in a `/collective_rpc`.
_LOADS_WEIGHTS = re.compile(r"(re)?load_weights|update_(weight|named_param)")
_SETS_ONE_TENSOR = re.compile(r"update_(weight|named_param)$")
_NOT_NAMED = "it lacks the last weight update, so it was not given that update's version"


@dataclass(frozen=True)
class Weights:
    """Promises that a server gets an update's version only if it took all of that update."""

    caller: Caller
    ranks: Ranks

    async def update(
        self, call: FleetCall, model: ServedModel, servers: list[Server]
    ) -> list[Result]:
        """Passes on a call for which `is_update` holds, and records its effect."""
        if call.route == _SET_VERSION:
            return await self._name(call, model, servers)
        if call.route == _FINISH:
            return await self._finish(call, model, servers)
        results = await self.ranks.pass_on(call, model, servers)
        took_it = _succeeded(results)
        if call.route in (_START, _START_DRAFT):
            up_to_date = _up_to_date(servers)
            # New weights for the draft model do not make up for missing those of the model itself.
            in_step = took_it if call.route == _START else took_it & up_to_date
            if took_it:
                model.open_update = OpenUpdate(in_step, up_to_date)
        elif model.open_update and call.fields.get("method") != "reload_weights":
            _record_part(model, model.open_update, took_it)
        elif took_it:
            # A reload replaces every weight, so it also ends an update that a trainer abandoned.
            model.open_update = None
            await self._conclude(model, servers, _with_all_tensors(call, model, results))
        return results

    async def vouch_for(self, server: Server) -> None:
        """Takes the operator's word that the server holds the newest weights, and stamps it."""
        if server.is_away:
            raise Refusal(409, "engine_is_out", f"{server.name} is {server.engine.state}.")
        await self.caller.check_for_restart(server)  # Only a later restart takes the word back.
        model = server.model
        newest = model.versions.newest
        if len(newest) == 1:
            [version] = newest
            if error := await self._stamp(server, version):
                message = f"{server.name} took no weight version: {error}"
                raise Refusal(502, "engine_failed", message)
            server.weights.version = version
            server.weights.is_unread = False
            server.judge()
        elif newest:
            # Several versions may be the newest, so this chooses the one that the server holds.
            chosen = server.weights.version
            servers = model.servers if chosen in newest else [server]
            alike = [each for each in servers if each.weights.version == chosen]
            model.on_update(alike)
            await asyncio.gather(*map(self.correct, alike))

    async def correct(self, server: Server) -> None:
        """Gives the server its `correction`, if it needs one and can be reached."""
        version = correction(server)
        if version and not server.is_away and (error := await self._stamp(server, version)):
            log.warning("%s took no weight version: %s", server.name, error)

    async def _finish(
        self, call: FleetCall, model: ServedModel, servers: list[Server]
    ) -> list[Result]:
        """A server that missed a part gets the call too, but without the trainer's version."""
        update = model.open_update or OpenUpdate(_up_to_date(servers), set())
        name = call.text("weight_version")
        fields = {key: value for key, value in call.fields.items() if key != "weight_version"}
        unnamed = call if name is None else replace(call, body=json.dumps(fields).encode())
        calls = (self.caller.send(call if s in update.in_step else unnamed, s) for s in servers)
        with _ignoring_readings(servers):
            results = await asyncio.gather(*calls)
        if took_it := _succeeded(results):
            model.open_update = None
            name = name or update.name
            # If every server refused every part, the weights are as they were.
            if name or update.has_taken_part or not update.has_refused_part:
                _forget_tensors(model)
                await self._conclude(model, servers, update.in_step & took_it, name)
        return results

    async def _name(
        self, call: FleetCall, model: ServedModel, servers: list[Server]
    ) -> list[Result]:
        """Gives the trainer's version to the servers that hold the weights that it stands for."""
        name = call.text("new_version")
        if name is None:
            return await self.caller.pass_on(call, servers)  # The engines will refuse it.
        if model.open_update:
            # A server may yet miss a part, so the name is given when the update is finished.
            model.open_update.name = name
            return [Result(each, 200, {"success": True, "new_version": name}) for each in servers]
        holders = _up_to_date(servers)
        with _ignoring_readings(servers):
            results = await self.caller.pass_on(call, holders)
        if _succeeded(results):
            await self._conclude(model, servers, holders, name)
        by_server = {result.server: result for result in results}
        return [by_server.get(each) or Result(each, error=_NOT_NAMED) for each in servers]

    async def _conclude(
        self,
        model: ServedModel,
        servers: list[Server],
        holders: set[Server],
        name: str | None = None,
    ) -> None:
        """Records a finished update, and has each server state the version that it now holds."""
        with _ignoring_readings(servers):
            # If a server cannot state a version, only its start time shows when it loses the
            # update. So that time is read along with the server's first update.
            mute = (each for each in holders if not each.weights.has_route)
            first_timers = (each for each in mute if each.weights.version in (None, DEFAULT))
            await asyncio.gather(*map(self.caller.check_for_restart, first_timers))
            model.on_update(holders, name)
        await asyncio.gather(*map(self.correct, servers))

    async def _stamp(self, server: Server, version: str) -> str | None:
        """Has the server state that version, if it has the route. Returns the error, if any."""
        if not server.weights.has_route:
            return None
        with _ignoring_readings([server]):
            result = await self.caller.post(server, _SET_VERSION, {"new_version": version})
            if not result.error:
                server.weights.stated = version
        return None if result.lacks_route else result.error


def is_update(call: FleetCall) -> bool:
    if call.route == "/collective_rpc":
        return bool(_LOADS_WEIGHTS.match(str(call.fields.get("method"))))
    return call.route in (_START, _START_DRAFT, _PART, _FINISH, _SET_VERSION)


def correction(server: Server) -> str | None:
    """Returns the version that it must state, for other routers to judge it as this one does.

    A server that took the newest weights needs their version. One that missed them needs `default`
    if it states their version all the same, because the trainer has used that name before.
    """
    weights = server.weights
    newest = server.model.versions.newest
    if weights.version == weights.stated or weights.open_calls or not weights.has_route:
        return None
    if weights.version in newest:
        return weights.version
    return DEFAULT if weights.stated in newest else None


@contextmanager
def _ignoring_readings(servers: Sequence[Server]) -> Iterator[None]:
    """A reading of a version that overlaps the block may show either side of a change."""
    held = [server.weights for server in servers]
    for weights in held:
        weights.open_calls += 1
    try:
        yield
    finally:
        for weights in held:
            weights.open_calls -= 1
            weights.known_at = time.monotonic()


def _record_part(model: ServedModel, update: OpenUpdate, took_it: set[Server]) -> None:
    if took_it:
        update.has_taken_part = True
        update.in_step &= took_it
        model.on_update(update.in_step)
    else:
        # Every server keeps its earlier weights for this part, so those must have been alike.
        update.has_refused_part = True
        update.in_step &= update.up_to_date


def _with_all_tensors(
    call: FleetCall, model: ServedModel, results: Sequence[Result]
) -> set[Server]:
    """Returns the servers that have taken the latest call for every tensor so far."""
    names = _tensors_in(call)
    if not names:
        _forget_tensors(model)
        return _succeeded(results)
    model.sent_tensors |= names
    for result in results:
        missed = result.server.weights.missed_tensors
        if not missed and result.server.is_behind:
            missed |= model.sent_tensors
        if result.error:
            missed |= names
        else:
            missed -= names
    return {server for server in _succeeded(results) if not server.weights.missed_tensors}


def _forget_tensors(model: ServedModel) -> None:
    """Call this after an update of all weights, which makes up for any tensor that was missed."""
    model.sent_tensors.clear()
    for server in model.servers:
        server.weights.missed_tensors.clear()


def _tensors_in(call: FleetCall) -> set[str]:
    """Returns the tensors that a call names. A call that names none is taken to hold them all."""
    match call.fields:
        case {"update_info": {"names": [*names]}}:
            return set(map(str, names))
        case {"args": [str(name), *_]} | {"kwargs": {"name": str(name)}}:
            if _SETS_ONE_TENSOR.match(call.text("method") or ""):
                return {name}
    return set()


def _up_to_date(servers: Sequence[Server]) -> set[Server]:
    return {server for server in servers if not server.is_behind}


def _succeeded(results: Sequence[Result]) -> set[Server]:
    return {result.server for result in results if not result.error}
