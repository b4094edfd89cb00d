"""Hours of made-up samples go through `promtool test rules`."""

import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

FOLDER = Path(__file__).parents[2] / "docker" / "prometheus"
ROUTERS = ("r0", "r1")

needs_promtool = pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")


def promtool(*arguments):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def on(router, metric, values, **labels):
    """A sample each minute: `1x9` is 1 ten times, and `0+60x9` climbs by 60 nine times."""
    labels |= {"job": "limpet-router", "instance": router}
    pairs = ",".join(f'{name}="{value}"' for name, value in labels.items())
    return {f"{metric}{{{pairs}}}": values}


def on_both(metric, values, **labels):
    return on("r0", metric, values, **labels) | on("r1", metric, values, **labels)


def health(values, engine="a"):
    return on_both("limpet_engine_healthy", values, engine=engine)


def trouble(values):
    return on("r0", "limpet_model_trouble", values, model="m")


def queue(values):
    return on("r0", "limpet_queued_requests", values)


def climbing(before, after, change_at=60):
    return f"0+{before}x{change_at} {before * change_at + after}+{after}x{89 - change_at}"


def prompts(before, after):
    """Of 100 tokens a minute, those that were cached go from `before` to `after`."""
    cached = on_both("limpet_cached_prompt_tokens_total", climbing(before, after), engine="a")
    return cached | on_both("limpet_prompt_tokens_total", "0+100x90", engine="a")


def traffic(before, after, lookups=100, requests=100, cache="mm", change_at=60, mm="encoder"):
    """Counts are for each minute, and the hits go from `before` to `after`."""
    hits = climbing(before, after, change_at)
    return (
        on_both("limpet_cache_hits_total", hits, engine="a", cache=cache)
        | on_both("limpet_cache_queries_total", f"0+{lookups}x90", engine="a", cache=cache)
        | on_both("limpet_engine_info", "1x90", engine="a", mm_cache=mm)
        | on("r0", "limpet_requests_total", f"0+{requests}x90")
    )


def without(series, word):
    return {name: values for name, values in series.items() if word not in name}


CALM = (
    on_both("up", "1x90")
    | on_both("limpet_queued_requests", "0x90")
    | health("1x90", "a")
    | health("1x90", "b")
    | on_both("limpet_engine_drained", "0x90", engine="a")
    | on_both("limpet_engine_drained", "0x90", engine="b")
)
DRAINED = on_both("limpet_engine_drained", "1x90", engine="a")
ASLEEP = on_both("limpet_engine_asleep", "1x90", engine="a")
ASLEEP_TOO = on_both("limpet_engine_asleep", "1x90", engine="b")
ENGINE_DOWN = 'alertname="LimpetEngineDown",engine="a"'
ROUTER_DOWN = 'alertname="LimpetRouterDown"'
NO_ENGINE = [f'alertname="LimpetNoEngineUp",instance="{router}"' for router in ROUTERS]
COLLAPSED = 'alertname="LimpetHitRateCollapsed"'

# Each case names every alert that fires at any time in its 90 minutes.
CASES = {
    "all is well": (CALM | traffic(90, 90), []),
    "an engine dies": (CALM | health("1x9 0x80"), [ENGINE_DOWN]),
    "one router cannot reach it": (
        CALM | on("r1", "limpet_engine_healthy", "0x90", engine="a"),
        [ENGINE_DOWN],
    ),
    "an engine restarts": (CALM | health("1x9 0x2 1x77"), []),
    "an engine is drained": (CALM | health("0x90") | DRAINED, []),
    "every engine is out for 3 minutes": (
        CALM | health("1x9 0x2 1x77", "a") | health("1x9 0x2 1x77", "b"),
        NO_ENGINE,
    ),
    "an engine sleeps": (CALM | health("0x90") | ASLEEP, []),
    "every engine sleeps": (
        CALM | health("0x90", "a") | health("0x90", "b") | ASLEEP | ASLEEP_TOO,
        [],
    ),
    "a model fails": (
        CALM | trouble("0x9 2x19 0x60"),
        ['alertname="LimpetModelFailing",model="m"'],
    ),
    "some of a model's requests fail": (
        CALM | trouble("0x9 1x19 0x60"),
        ['alertname="LimpetModelDegraded",model="m"'],
    ),
    "a few requests fail once": (CALM | trouble("0x9 1 0x79"), []),
    "the routers know of no engine": (without(CALM, "engine"), NO_ENGINE),
    "a router dies": (CALM | on("r0", "up", "1x9 0x80"), [f'{ROUTER_DOWN},instance="r0"']),
    "a router restarts": (CALM | on("r0", "up", "1x9 0 1x79"), []),
    "an edit stays broken": (
        CALM | on("r0", "limpet_config_broken", "0x9 1x80"),
        ['alertname="LimpetConfigBroken",instance="r0"'],
    ),
    "an edit is mended at once": (CALM | on("r0", "limpet_config_broken", "0x9 1 0x79"), []),
    "no router is found": ({}, [ROUTER_DOWN]),
    "hits collapse": (CALM | traffic(90, 10), [f'{COLLAPSED},cache="mm"']),
    "only a processor cache's hits collapse": (
        CALM | traffic(90, 10, mm="processor") | prompts(90, 90),
        [],
    ),
    "prompts are computed again, though every lookup hits": (
        CALM | traffic(90, 90, cache="prefix") | prompts(90, 10),
        [f'{COLLAPSED},cache="prefix"'],
    ),
    "lookups miss, but prompts are not computed": (
        CALM | traffic(90, 0, cache="prefix") | prompts(90, 90),
        [],
    ),
    "prefix hits collapse, where no engine counts its prompts": (
        CALM | traffic(90, 0, cache="prefix"),
        [f'{COLLAPSED},cache="prefix"'],
    ),
    "hits collapse in a flood of new images": (
        CALM
        | traffic(90, 90)
        | on_both("limpet_cache_queries_total", "0+100x60 16000+10000x29", engine="a", cache="mm"),
        [f'{COLLAPSED},cache="mm"'],
    ),
    "hits sag": (CALM | traffic(90, 60), []),
    "nothing ever repeats": (CALM | traffic(0, 0), []),
    "little ever repeated": (CALM | traffic(15, 0), []),
    "only the first few requests repeated": (CALM | traffic(90, 0, change_at=2), []),
    "too few images to judge, though both routers report them": (
        CALM | traffic(4, 0, lookups=4),
        [],
    ),
    "many tokens but too few requests": (CALM | traffic(90, 0, requests=2, cache="prefix"), []),
    "the queue grows": (
        CALM | queue("0x9 0+5x80"),
        ['alertname="LimpetQueueGrowing",instance="r0"'],
    ),
    "one burst is worked off": (CALM | queue("0x9 200-20x9 0x70"), []),
    "a batch job holds the queue level": (CALM | queue("0x9 50x80"), []),
    "a short queue grows": (CALM | queue("0x9 0+2x4 0x75"), []),
}


@needs_promtool
@pytest.mark.parametrize(("series", "alerts"), CASES.values(), ids=CASES)
def test_what_fires(tmp_path, series, alerts):
    fired = 'count_over_time(ALERTS{alertstate="firing"}[90m])'
    check = {
        "expr": f"count by (alertname, instance, engine, cache, model) ({fired})",
        "eval_time": "90m",
        "exp_samples": [{"labels": f"{{{labels}}}", "value": 1} for labels in alerts],
    }
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [check],
    }
    rules = {"rule_files": [str(FOLDER / "alerts.yml")], "evaluation_interval": "30s"}
    (tmp_path / "test.yml").write_text(yaml.safe_dump(rules | {"tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yml")


# Debian builds promtool without Kubernetes discovery, so it cannot parse kubernetes.yml.
@needs_promtool
@pytest.mark.parametrize("name", ["prometheus.yml", "vllm.yml"])
def test_a_configuration_loads_the_rules(name):
    assert "1 rule files found" in promtool("check", "config", FOLDER / name)


def test_so_does_the_one_for_kubernetes():
    assert yaml.safe_load((FOLDER / "kubernetes.yml").read_text())["rule_files"] == ["alerts.yml"]
