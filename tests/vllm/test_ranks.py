"""`limpet route --data-parallel-size` in front of one real `vllm serve -dp 2`."""

import pytest

from tests.cli.process import Server, eventually
from tests.vllm.fleets import FLAGS, MODEL, QUESTION, ask, engine_of, metric, picture, vllm_serve


@pytest.fixture(scope="module")
def server():
    with vllm_serve(MODEL, *FLAGS, "-dp", "2", "--api-server-count", "1") as url:
        yield url


def test_each_image_is_served_by_the_rank_that_the_router_names(server):
    with Server("route", "--engine", server, "--data-parallel-size", 2) as router:
        router.wait_until_ready()

        def finished():
            """Answers of 4 tokens, which leaves out any probe that a slow rank was sent."""
            name = "vllm:request_params_max_tokens_bucket"
            return [metric(server, name, engine=rank, le="5.0") for rank in "01"]

        def rank_of(seed):
            expected = finished()
            # A client's own header must not override the router's choice.
            headers = {"X-data-parallel-rank": "0"}
            reply = ask(router.url, picture(seed), QUESTION, extra_headers=headers)
            expected[rank := int(engine_of(reply).rpartition("@")[2])] += 1
            eventually(lambda: finished() == expected)
            return rank

        homes = {}
        while len(set(homes.values())) < 2:
            assert len(homes) < 30, "one rank got every image"
            homes[len(homes)] = rank_of(len(homes))
        assert {seed: rank_of(seed) for seed in homes} == homes
        assert metric(server, "vllm:prefix_cache_hits_total", engine="1") > 0
