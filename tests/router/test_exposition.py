"""Each kind of engine's metrics, as the router reads them."""

import pytest

from limpet.router.dialects.metrics import Exposition
from limpet.router.telemetry.cache_stats import cached_share
from tests.router.test_growth import count_lines


def vllm_rank(rank, cached=None, caching=True, size=1000):
    labels = f'engine="{rank}",model_name="a,engine=\\"7\\" }} 1"'
    config = (
        f'_block_size_resolved="True",block_size="32",enable_prefix_caching="{caching}",'
        f'engine="{rank}",hash_block_size="8",kv_cache_size_tokens="{size}"'
    )
    return (
        f"vllm:num_requests_running{{{labels}}} {rank + 1}.0\n"
        f"vllm:num_requests_waiting{{{labels}}} 3.0\n"
        f'vllm:num_requests_waiting_by_reason{{{labels},reason="capacity"}} 99.0\n'
        f"vllm:kv_cache_usage_perc{{{labels}}} {(rank + 1) / 4}\n"
        f"vllm:prompt_tokens_total{{{labels}}} 100.0\n"
        f"vllm:prompt_tokens_created{{{labels}}} 1.7e+09\n"
        f"vllm:cache_config_info{{{config}}} 1.0\n"
    ) + ("" if cached is None else f"vllm:prompt_tokens_cached_total{{{labels}}} {cached}.0\n")


VLLM = vllm_rank(0, cached=10) + vllm_rank(1, cached=50)
BUILT_IN = """\
limpet_engine_prefix_cache_queries_total 80.0
limpet_engine_prefix_cache_hits_total 20.0
limpet_engine_kv_cache_bytes 1e+06
limpet_engine_kv_cache_capacity_bytes 4e+06
limpet_engine_requests_running 2.0
limpet_engine_requests_waiting 1.0
"""
SGLANG_COLD = """\
sglang:prompt_tokens_total{is_streaming="true",model_name="m"} 60.0
sglang:prompt_tokens_total{is_streaming="false",model_name="m"} 40.0
sglang:num_running_reqs{dp_rank="0",priority="",tp_rank="0"} 5.0
sglang:num_running_reqs{dp_rank="0",priority="1",tp_rank="0"} 2.0
sglang:num_running_reqs{dp_rank="0",priority="",tp_rank="1"} 5.0
sglang:num_running_reqs{dp_rank="1",priority="",tp_rank="0"} 1.0
sglang:num_queue_reqs{dp_rank="0",tp_rank="0"} 4.0
sglang:token_usage{dp_rank="0",tp_rank="0"} 0.5
sglang:max_total_num_tokens{dp_rank="0",tp_rank="0"} 900.0
sglang:max_total_num_tokens{dp_rank="0",tp_rank="1"} 900.0
"""
SGLANG = f"""{SGLANG_COLD}\
sglang:cached_tokens_total{{cache_source="device",model_name="m"}} 30.0
sglang:cached_tokens_total{{cache_source="host",model_name="m"}} 10.0
"""
OLD_LLAMA_CPP = """\
llamacpp:prompt_tokens_total 25
llamacpp:requests_processing 1
llamacpp:requests_deferred 0
"""
LLAMA_CPP = f"{OLD_LLAMA_CPP}llamacpp:prompt_tokens_cached_total 75\n"
NIM = """\
gpu_cache_usage_perc{model_name="m"} 0.125
num_requests_running{model_name="m"} 6.0
num_requests_waiting{model_name="m"} 0.0
prompt_tokens_total{model_name="m"} 500.0
"""

# Kind, share not computed, running, waiting, KV usage and KV tokens.
CASES = {
    "vLLM": (VLLM, None, ("vllm", 0.3, 3, 6, 0.375, 2000)),
    "one rank of it": (VLLM, 1, ("vllm", 0.5, 2, 3, 0.5, 1000)),
    "a rank that it lacks": (VLLM, 2, (None,) * 6),
    "an old vLLM": (vllm_rank(0, size=None), None, ("vllm", None, 1, 3, 0.25, None)),
    "the same, not caching": (vllm_rank(0, caching=False), 0, ("vllm", 0, 1, 3, 0.25, 1000)),
    "built-in": (BUILT_IN, None, ("limpet", 0.25, 2, 1, 0.25, None)),
    "SGLang": (SGLANG, None, ("sglang", 0.4, 6, 4, 0.5, 900)),
    "before its first hit": (SGLANG_COLD, None, ("sglang", 0, 6, 4, 0.5, 900)),
    "its counters have no rank": (SGLANG, 0, ("sglang", None, 5, 4, 0.5, 900)),
    "llama.cpp": (LLAMA_CPP, None, ("llama.cpp", 0.75, 1, 0, None, None)),
    "an old llama.cpp": (OLD_LLAMA_CPP, None, ("llama.cpp", None, 1, 0, None, None)),
    "NIM 1": (NIM, None, ("nim", None, 6, 0, 0.125, None)),
    "a web page": ("<html>\n\xff", None, (None,) * 6),
}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(("text", "rank", "expected"), CASES.values(), ids=CASES)
def test_a_reading(text, rank, expected, newline):
    read = Exposition(text.replace("\n", newline).encode("latin-1")).reading(rank)
    load = read.running, read.waiting, read.kv_usage, read.kv_tokens
    assert (read.kind, cached_share(read.counts), *load) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (VLLM, ({0, 1}, True, 32)),
        (vllm_rank(3, caching=False), ({3}, False, 32)),
        (SGLANG, ({0, 1}, None, None)),
        (BUILT_IN, (set(), None, None)),
    ],
)
def test_ranks_and_cache_settings(text, expected):
    exposition = Exposition(text.encode())
    read = exposition.reading()
    assert (exposition.ranks, read.prefix_caching, read.block_size) == expected


@pytest.mark.parametrize("value", ["NaN", "+Inf", "-1", "1e300", "many"])
def test_a_value_that_is_no_count_is_left_out(value):
    read = Exposition(LLAMA_CPP.replace(" 75", f" {value}").replace(" 1\n", f" {value}\n").encode())
    assert (read.reading().counts, read.reading().running) == ({}, None)


def test_lines_that_it_does_not_use_cost_no_python():
    def steps(buckets):
        text = (VLLM + 'vllm:request_prompt_tokens_bucket{le="1.0"} 0.0\n' * buckets).encode()
        return count_lines(lambda: Exposition(text).reading())

    steps(0)  # compiles the patterns of the labels
    assert steps(1000) < steps(0) + 100  # a garbage collection may add a few
