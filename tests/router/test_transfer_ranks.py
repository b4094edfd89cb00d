"""Each worker gets a rank of its own in a trainer's group, or no engine gets the call."""

import pytest

from tests.router.trainable import call, join, start, state_of, update

INIT, UPDATE, SIZE = "/init_weight_transfer_engine", "/update_weights", "/get_world_size"


def part_of(dp_size, first, local=1, address="127.0.0.1"):
    """The settings of one port of a server with external or hybrid balancing."""
    mode = "data_parallel_external_lb" if local == 1 else "data_parallel_hybrid_lb"
    return {
        mode: True,
        "data_parallel_size": dp_size,
        "data_parallel_rank": first,
        "data_parallel_size_local": local,
        "data_parallel_master_ip": address,
        "data_parallel_rpc_port": 29550,
    }


async def fleet(rig, *layouts):
    engines = await start(rig, "m" * len(layouts))
    for engine, layout in zip(engines, layouts, strict=True):
        engine.parallel |= layout
    return engines


def workers_of(engine):
    """The numbers that vLLM gives the workers which this port reaches."""
    parallel = engine.parallel
    first = parallel.get("data_parallel_rank", 0)
    count = parallel.get("data_parallel_size_local", parallel["data_parallel_size"])
    return range(first * parallel["world_size"], (first + count) * parallel["world_size"])


def init_infos(engines):
    return [engine.bodies(INIT)[-1]["init_info"] for engine in engines]


async def reason_for_refusing(rig, route, body=None):
    status, reply = await call(rig, route, body)
    assert (status, reply["error"]["code"]) == (409, "cannot_assign_ranks")
    assert not any(engine.bodies(route) for engine in rig.engines)
    return reply["error"]["message"]


LAYOUTS = {
    "a server for each replica": [{}, {}, {}],
    "internal balancing": [{"data_parallel_size": 2}, {"world_size": 1}],
    "a port for each rank": [part_of(2, 0), part_of(2, 1)],
    "two such servers and another": [*map(part_of, [2] * 4, [1, 0, 0, 1]), {}],
    "hybrid balancing": [{}, part_of(4, 0, local=2), part_of(4, 2, local=2)],
}


@pytest.mark.parametrize("layouts", LAYOUTS.values(), ids=LAYOUTS)
async def test_every_worker_has_a_rank_of_its_own_and_gets_that_ranks_entry(rig, layouts):
    engines = await fleet(rig, *layouts)
    size = (await call(rig, SIZE))[1]["world_size"]
    assert size == sum(len(workers_of(engine)) for engine in engines)
    await call(rig, INIT, {"init_info": {"rank_offset": 1, "world_size": size + 1}})
    offsets = [info["rank_offset"] for info in init_infos(engines)]
    ranks = [at + n for e, at in zip(engines, offsets, strict=True) for n in workers_of(e)]
    assert sorted(ranks) == list(range(1, size + 1))

    assert (await update(rig, [{"for": rank} for rank in range(1, size + 1)]))[0] == 200
    assert [each.weights[n]["for"] for each in engines for n in workers_of(each)] == ranks


async def test_one_replicas_size_and_the_results_of_all(rig):
    await fleet(rig, {}, {"data_parallel_size": 2})
    reply = await rig.admin("GET", f"models/m{SIZE}?include_dp=false")
    assert reply[1]["world_size"] == 2
    assert (await call(rig, "/collective_rpc", {"method": "x"}))[1]["results"] == [1, 1]


@pytest.mark.parametrize(
    "layouts",
    [[part_of(2, 0)], [part_of(2, 0, address="10.0.0.1"), part_of(2, 1, address="10.0.0.2")]],
)
async def test_part_of_a_server_is_refused(rig, layouts):
    await fleet(rig, *layouts)
    assert "no engine has rank 1" in await reason_for_refusing(rig, SIZE)
    body = {"init_info": {"rank_offset": 1, "world_size": 5}}
    assert "every port" in await reason_for_refusing(rig, INIT, body)


async def test_nccl_m2n_keeps_the_count_of_the_trainers_ranks(rig):
    engines = await start(rig)
    info = {"rank_offset": 4, "world_size": 12, "dst_mesh_dims": [4, 2]}
    for given, expected in ((None, [None, 6, 8]), (6, [6, 8, 10])):
        await call(rig, INIT, {"init_info": info | {"worker_rank_offset": given}})
        assert init_infos(engines) == [info | {"worker_rank_offset": each} for each in expected]


async def test_sharded_rdt_numbers_the_replicas(rig):
    engines = await start(rig)
    info = {"trainer_actor_names": ["a"], "num_consumers": 6, "workers_per_replica": 0}
    reason = await reason_for_refusing(rig, INIT, {"init_info": info})
    assert "workers_per_replica=2 and num_consumers=6" in reason
    info["workers_per_replica"] = 2
    engines[0].parallel["world_size"] = 1
    assert "of one size" in await reason_for_refusing(rig, INIT, {"init_info": info})
    engines[0].parallel["world_size"] = 2
    await call(rig, INIT, {"init_info": info})
    assert init_infos(engines) == [info | {"replica_rank": n, "num_replicas": 3} for n in range(3)]


async def test_a_backend_without_ranks_gets_the_call_as_it_is(rig):
    engines = await start(rig)
    await call(rig, INIT, {"init_info": {"packed": True}})
    assert init_infos(engines) == [{"packed": True}] * 3


async def test_a_group_that_could_never_form_is_refused(rig):
    _, second = await start(rig, "mm")
    body = {"init_info": {"rank_offset": 1, "world_size": 3}}
    assert "no room for 4 workers" in await reason_for_refusing(rig, INIT, body)
    body["init_info"]["world_size"] = 5
    second.transfer = None
    assert "e1 was started without" in await reason_for_refusing(rig, INIT, body)
    second.transfer = {"backend": "ipc"}
    assert "different backends" in await reason_for_refusing(rig, INIT, body)


async def test_only_a_server_with_several_ranks_must_show_its_settings(rig):
    _, second = await fleet(rig, {}, {"data_parallel_size": 2})
    body = {"init_info": {"rank_offset": 1, "world_size": 7}}
    second.refuses = [SIZE]
    assert (await call(rig, INIT, body))[0] == 502
    second.refuses = ["/server_info"]
    assert "does not say which it serves" in await reason_for_refusing(rig, INIT, body)
    second.parallel["data_parallel_size"] = 1
    assert (await call(rig, INIT, body))[0] == 200


@pytest.mark.parametrize(
    "body",
    [
        {"method": "init_weight_update_group", "args": ["10.0.0.1", 29500, 1, 5]},
        {"method": "join", "kwargs": {"rank_offset": 1}},
        {"method": "update_weights", "args": [[{}, {}]]},
        {"method": "update_weights", "kwargs": {"update_info": [{}, {}]}},
    ],
)
async def test_ranks_in_a_workers_own_method_suit_only_one_server(rig, body):
    await start(rig, "mm")
    assert "the same ranks" in await reason_for_refusing(rig, "/collective_rpc", body)
    await rig.admin("DELETE", "engines/e1")
    assert (await call(rig, "/collective_rpc", body))[0] == 200


async def test_a_list_follows_the_ranks_that_were_given_though_the_fleet_changes(rig):
    _, second = await start(rig, "mm")
    body = {"update_info": [{}] * 2}
    assert "lists 2 workers, but there are 4" in await reason_for_refusing(rig, UPDATE, body)
    await call(rig, INIT, {"init_info": {"rank_offset": 1, "world_size": 5}})
    await rig.admin("DELETE", "engines/e0")
    await rig.until_healthy(1)
    joiner = await join(rig, "e2")
    await rig.until_healthy(2)
    await update(rig, [1, 2, 3, 4])
    assert (second.weights, joiner.weights) == ([3, 4], 0)
    assert await state_of(rig, -1) == "stale"
