"""Numbers the workers of a model's servers as if they were those of one server.

A trainer and the workers, one for each GPU, form a group in which each needs a rank of its own.
Every vLLM deployment counts its workers from zero. So each gets a range of the ranks, in the order
of the fleet's engines, and a call that speaks of ranks is rewritten for that range. A call that
cannot be rewritten is refused before any server gets it, since a wrong rank hangs the trainer or
loads the wrong shard.
"""

import asyncio
import json
import logging
import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..fleet.served_model import ServedModel, Server
from ..http.errors import Refusal
from .broadcast import Caller, FleetCall, NotSent, Result

log = logging.getLogger(__name__)

# Trainers give their workers methods with these names, to join a group in a way of their own.
_JOINS_A_GROUP = re.compile(r"init_(weight_\w+|process_group|communicator|broadcaster)$")
_UNKNOWN = "unknown"  # This is the backend of a server whose `/server_info` fails.


class _Share(NamedTuple):
    """What one server says of its deployment, and of its own part in that."""

    server: Server
    size: int  # This counts the workers of the whole deployment.
    backend: str | None = _UNKNOWN
    dp_size: int = 1
    dp_ranks: range = range(1)  # The server's calls reach these data-parallel ranks.
    rendezvous: str = ""  # The servers of one deployment meet at this address.


@dataclass
class _Deployment:
    """Workers that vLLM numbers together. With external or hybrid balancing, it has many ports."""

    first_rank: int
    size: int
    dp_size: int
    shares: list[_Share] = field(default_factory=list)

    @property
    def missing_dp_ranks(self) -> set[int]:
        return set(range(self.dp_size)).difference(*(share.dp_ranks for share in self.shares))


class Ranks:
    """Promises that each worker gets a rank of its own, and keeps it until the next group forms."""

    def __init__(self, caller: Caller) -> None:
        self._caller = caller
        self._groups: dict[ServedModel, list[_Deployment]] = {}

    async def count_workers(self, servers: list[Server]) -> int:
        """Counts each deployment once, though each of its ports reports all of its workers."""
        return sum(each.size for each in await self._read_deployments(servers))

    async def join(
        self, call: FleetCall, model: ServedModel, servers: list[Server]
    ) -> list[Result]:
        """Passes `/init_weight_transfer_engine` on, with each deployment's own ranks."""
        info = call.fields.get("init_info")
        if not isinstance(info, dict):
            return await self._caller.pass_on(call, servers)  # The engines will refuse it.
        deployments = await self._read_deployments(servers)
        _require_one_backend(deployments)
        calls: dict[Server, FleetCall] = {}
        for index, deployment in enumerate(deployments):
            changes = _init_fields(info, deployments, index)
            own = _with_field(call, "init_info", info | changes) if changes else call
            calls |= {share.server: own for share in deployment.shares}
        self._groups[model] = deployments
        return await asyncio.gather(*(self._caller.send(calls[s], s) for s in servers))

    async def pass_on(
        self, call: FleetCall, model: ServedModel, servers: list[Server]
    ) -> list[Result]:
        """Passes a call on. If it lists an entry for each worker, a server gets only its own."""
        if _hides_ranks(call) and len(await self._read_deployments(servers)) > 1:
            raise _refusal(
                "This /collective_rpc would give the workers of every engine the same ranks. "
                "Use /init_weight_transfer_engine and /update_weights, or call each engine itself."
            )
        entries = call.fields.get("update_info")
        if not isinstance(entries, list):
            return await self._caller.pass_on(call, servers)

        # The list follows the ranks that the trainer was given, even if the fleet has changed.
        deployments = self._groups.get(model) or await self._read_deployments(servers)
        if len(entries) != (workers := sum(each.size for each in deployments)):
            raise _refusal(f"`update_info` lists {len(entries)} workers, but there are {workers}.")
        calls: dict[str, FleetCall] = {}
        for each in deployments:
            own = _with_field(call, "update_info", entries[each.first_rank :][: each.size])
            calls |= {share.server.name: own for share in each.shares}

        async def send(server: Server) -> Result:
            if server.name not in calls:
                return Result(server, error="it has no rank, since it joined after the trainer")
            return await self._caller.send(calls[server.name], server)

        return await asyncio.gather(*map(send, servers))

    async def _read_deployments(self, servers: list[Server]) -> list[_Deployment]:
        """Asks the servers how they are laid out. Raises unless each deployment is whole."""
        questions = (
            FleetCall("GET", "/get_world_size"),
            FleetCall("GET", "/get_world_size", "include_dp=false"),
            FleetCall("GET", "/server_info", "config_format=json"),
        )
        answers = await asyncio.gather(*(self._caller.pass_on(q, servers) for q in questions))
        sizes, replica_sizes, infos = answers
        for results in (sizes, replica_sizes):
            if any(each.error for each in results):
                raise NotSent(results)
        deployments = _group(list(map(_share_of, sizes, replica_sizes, infos)))
        for each in deployments:
            if missing := each.missing_dp_ranks:
                raise _refusal(
                    f"{each.shares[0].server.name} is part of a server with {each.dp_size} "
                    f"data-parallel ranks, and no engine has rank {min(missing)}. "
                    "Give the router every port of that server."
                )
        return deployments


def _share_of(size: Result, replica_size: Result, info: Result) -> _Share:
    workers = size.field("world_size")
    if type(workers) is not int or workers < 1:
        raise _refusal(f"{size.server.name} does not say how many workers it has.")
    # `/server_info` fails where vLLM cannot list its packages. One replica is whole all the same.
    if info.error and replica_size.field("world_size") != workers:
        raise _refusal(
            f"{size.server.name} has several data-parallel ranks, and its /server_info "
            f"does not say which it serves: {info.error}"
        )
    share = _Share(size.server, workers)
    config = info.field("vllm_config")
    match config:
        case {"weight_transfer_config": None}:
            share = share._replace(backend=None)
        case {"weight_transfer_config": {"backend": str(backend)}}:
            share = share._replace(backend=backend)
    match config:
        case {"parallel_config": {"data_parallel_size": int(dp_size)} as parallel} if dp_size > 1:
            share = share._replace(dp_size=dp_size, dp_ranks=range(dp_size))
            if parallel.get("data_parallel_external_lb") or parallel.get("data_parallel_hybrid_lb"):
                first = parallel["data_parallel_rank"]
                dp_ranks = range(first, first + parallel["data_parallel_size_local"])
                address = "{data_parallel_master_ip}:{data_parallel_rpc_port}".format_map(parallel)
                share = share._replace(dp_ranks=dp_ranks, rendezvous=address)
    return share


def _group(shares: Sequence[_Share]) -> list[_Deployment]:
    """Puts each server in the first deployment of its kind that still lacks its ranks.

    Deployments on different machines may all meet at the same loopback address, so the address
    alone does not tell them apart.
    """
    deployments: list[_Deployment] = []
    by_kind = defaultdict[Hashable, list[_Deployment]](list)
    for share in shares:
        alike = by_kind[share.size, share.dp_size, share.rendezvous]
        deployment = next((d for d in alike if d.missing_dp_ranks.issuperset(share.dp_ranks)), None)
        if deployment is None:
            first_rank = sum(each.size for each in deployments)
            deployment = _Deployment(first_rank, share.size, share.dp_size)
            deployments.append(deployment)
            alike.append(deployment)
        deployment.shares.append(share)
    return deployments


def _require_one_backend(deployments: Sequence[_Deployment]) -> None:
    """If one server failed to join, the others and the trainer would wait for it."""
    names = {share.backend: share.server.name for each in deployments for share in each.shares}
    names.pop(_UNKNOWN, None)
    if None in names:
        raise _refusal(f"{names[None]} was started without --weight-transfer-config.")
    if len(names) > 1:
        first, second, *_ = names.values()
        raise _refusal(f"{first} and {second} have different backends in --weight-transfer-config.")


def _init_fields(
    info: dict[str, Any], deployments: Sequence[_Deployment], index: int
) -> dict[str, int]:
    """Returns the fields of `init_info` that place one deployment in the trainer's group.

    A backend is known by its fields, so one that a plugin derives from vLLM's is covered too. The
    trainer's group may be larger than the fleet, since it may call further servers itself.
    """
    workers = sum(each.size for each in deployments)
    if "trainer_actor_names" in info:  # This is the `sharded_rdt` backend.
        return _replica_fields(info, deployments, index) if len(deployments) > 1 else {}
    if "rank_offset" not in info:
        return {}  # Such backends as `ipc` and `sparse_disk` have no ranks.
    name = "rank_offset"
    offset = info[name]
    if "dst_mesh_dims" in info:  # With `nccl_m2n`, `rank_offset` counts the trainer's own ranks.
        name = "worker_rank_offset"
        offset = info.get(name) or offset
    if type(offset) is not int:
        raise _refusal(f"`{name}` must be a whole number.")
    if type(size := info.get("world_size")) is int and size < offset + workers:
        raise _refusal(
            f"A `world_size` of {size} has no room for {workers} workers from rank {offset} on. "
            "Ask /get_world_size for their number."
        )
    first_rank = deployments[index].first_rank
    return {name: offset + first_rank} if first_rank else {}


def _replica_fields(
    info: dict[str, Any], deployments: Sequence[_Deployment], index: int
) -> dict[str, int]:
    """The trainer's own side uses the two sizes as well, so the router cannot set them for it."""
    size = deployments[0].size
    if any(each.size != size for each in deployments):
        raise _refusal("The sharded_rdt backend needs engines that are all of one size.")
    first = info.get("replica_rank", 0)
    consumers = info.get("num_consumers")
    if not (
        info.get("workers_per_replica") == size
        and type(first) is int
        and type(consumers) is int
        and consumers >= (first + len(deployments)) * size
    ):
        raise _refusal(
            f"With the sharded_rdt backend, give the trainer workers_per_replica={size} "
            f"and num_consumers={size * len(deployments)}."
        )
    return {"replica_rank": first + index, "num_replicas": consumers // size}


def _hides_ranks(call: FleetCall) -> bool:
    """Whether it is a `/collective_rpc` with ranks in arguments that only the worker reads."""
    match call.fields:
        case {"method": str(method)} if _JOINS_A_GROUP.match(method):
            return True
        case {"kwargs": {"rank_offset": _} | {"update_info": list()}}:
            return True
        case {"method": "update_weights", "args": [[dict(), *_]]}:
            return True
    return False


def _with_field(call: FleetCall, name: str, value: object) -> FleetCall:
    return replace(call, body=json.dumps(call.fields | {name: value}).encode())


def _refusal(message: str) -> Refusal:
    # A trainer may be waiting for its group by now, and never show the reply.
    log.warning("A trainer's call is refused. %s", message)
    return Refusal(409, "cannot_assign_ranks", message)
