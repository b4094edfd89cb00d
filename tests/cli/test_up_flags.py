"""What `limpet up` would start, for a given command line."""

import re
import shlex

import pytest

VLLM = "org/model --backend vllm"


def passed_on(plan):
    return plan.engines[0].command[3:-4]


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--enforce-eager --max_model_len=32k -q fp8 -O3 --dtype half --seed -1",
        "--allowed-local-media-path /videos --allowed-media-domains a.test",
        "--max-model-len -1 --chat-template '- a b' --response-role '--port 1' --x=--port --y ''",
        "-cc.mode=3 --limit-mm-per-prompt.image 2 --mm-processor-kwargs.sizes+ 1,2 -dc '{}'",
        """--limit-mm-per-prompt '{"audio": {"count": 1}}' --hf-overrides '{"a": "b=c d"}'""",
        "--served-model-name a 'b c' --lora-modules x=1 y=2 --hf-token --tokenizer t -dcp 2",
    ],
)
def test_other_flags_reach_vllm_verbatim_and_in_order(up, flags):
    plan = up(f"--port 1 {flags} --backend vllm --policy sticky {flags} --model=org/model")
    assert plan.engines[0].command[1:3] == ["serve", "org/model"]
    assert passed_on(plan) == shlex.split(flags) * 2


@pytest.mark.parametrize(
    ("flags", "gpus"),
    [
        ("", "7 6 5 4 GPU-a"),
        ("-dp=2", "7 6"),
        ("--data_parallel_size 1", "7"),
        ("-tp 2 -dcp 2", "7,6 5,4"),
        ("-tp=4 --tensor_parallel_size=2 --engines 1", "7,6"),
        ("--tensor-parallel 2 -pp 2", "7,6,5,4"),
        ("--pipeline-parallel-size 2 -pcp 2", "7,6,5,4"),
        ("-t 3", "7,6,5"),
    ],
)
def test_each_engine_gets_gpus_of_its_own(up, flags, gpus):
    plan = up(f"--backend vllm org/model {flags}", CUDA_VISIBLE_DEVICES="7,6,5,4,GPU-a")
    assert [",".join(engine.share.gpus) for engine in plan.engines] == gpus.split()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (f"{VLLM} -dp 8 -tp 2", "16 needed (2 for each engine), but CUDA_VISIBLE_DEVICES lists 8"),
        (f"{VLLM} -tp 16", "too few GPUs"),
        (f"{VLLM} -tp 0", "-tp: must be a whole number"),
        (f"{VLLM} -pp", "-pp: must be a whole number"),
        (f"{VLLM} -dp", "needs a value"),
        (f"{VLLM} -dpl 2", "limpet route"),
        (f"{VLLM} --data_parallel_supervisor_port=1", "limpet route"),
        (f"{VLLM} -n2", "limpet route"),
        (f"{VLLM} --distributed-executor-backend ray", "limpet route"),
        (f"{VLLM} --engine http://me:hunter2@a", "limpet route"),
        (f"{VLLM} -asc 4", "-asc cannot be used"),
        (f"{VLLM} --uds /a", "loopback"),
        (f"{VLLM} --headl", "loopback"),
        (f"{VLLM} --ssl-cert-reqs 2", "the router ends TLS"),
        (f"{VLLM} --device-ids 1", "CUDA_VISIBLE_DEVICES"),
        (f"{VLLM} --api-k=hunter2", "write --api-k in full: --api-key"),
        (f"{VLLM} --data-parallel 2", "in full"),
        (f"{VLLM} --mm-cache-gb 1", "--mm-cache-gb is for the built-in engine"),
        (f"{VLLM} --limit-mm-per-prompt image=many", "image=1,video=1"),
        (f"{VLLM} --allowed-origins '[*]'", "not a JSON list"),
        (f"{VLLM} --admin-key a hunter2", "named twice"),
        (f"{VLLM} --api-key hunter2 --engine-api-key hunter2", "must differ"),
        (f"{VLLM} --metrics-key hunter2 --engine-api-key hunter2", "and --metrics-key"),
        (f"{VLLM} --metrics-key hunter2 --api-key hunter2", "--metrics-key must differ"),
        ("--backend vllm", "name the model"),
        ("--backend sglang", "'builtin' or 'vllm'"),
        ("-tp 2", "No such option: -tp. vLLM's flags need --backend vllm"),
        ("--api-kye=hunter2", "Did you mean --api-key?"),
    ],
)
def test_a_mistake_is_named(up, arguments, cause):
    line = up(arguments)
    assert cause in line
    assert "hunter2" not in line


def test_a_missing_vllm_is_named(up, stand_in_vllm, monkeypatch):
    monkeypatch.setenv("PATH", str(stand_in_vllm.parent))
    monkeypatch.setattr("sysconfig.get_path", lambda _: str(stand_in_vllm.parent))
    stand_in_vllm.unlink()
    assert "vLLM is missing" in up(VLLM)


@pytest.mark.parametrize(
    ("flags", "variables", "warning"),
    [
        ("--no-enable-prefix-caching", {}, "turns off a cache"),
        ("--disable_prefix_caching", {}, "turns off a cache"),
        ("--mm-processor-cache-gb=0.0", {}, "turns off a cache"),
        ("-ep", {}, "every expert"),
        ("", {"VLLM_SERVER_DEV_MODE": "1"}, "VLLM_SERVER_DEV_MODE is set"),
        ("--mm-processor-cache-gb 8 -ep -dp 1", {"VLLM_SERVER_DEV_MODE": "0"}, ""),
    ],
)
def test_a_costly_choice_is_obeyed_with_a_warning(
    up, guarded_vllm, caplog, flags, variables, warning
):
    caplog.set_level("WARNING", "limpet")
    plan = up(f"{VLLM} {flags}", **variables)
    assert passed_on(plan) == [guarded_vllm, *flags.removesuffix("-dp 1").split()]
    assert variables.items() <= plan.engines[0].environment.items()
    assert warning in caplog.text if warning else not caplog.text


def test_engines_share_no_port_buffer_or_compile_cache(up):
    variables = {
        "VLLM_PORT": "20000",
        "VLLM_CACHE_ROOT": "/cache",
        "VLLM_OBJECT_STORAGE_SHM_BUFFER_NAME": "buffer",
    }
    engines = up(f"{VLLM} -dp 2", VLLM_DP_SIZE="2", **variables).engines
    assert [[engine.environment[name] for name in variables] for engine in engines] == [
        ["20000", "/cache/engine-0", "buffer-engine-0"],
        ["20100", "/cache/engine-1", "buffer-engine-1"],
    ]
    assert "VLLM_DP_SIZE" not in engines[0].environment


def test_variables_and_a_config_file_reach_vllm_unless_a_flag_beats_them(up, tmp_path):
    config = tmp_path / "limpet.yaml"
    config.write_text("backend: vllm\nmodel: m\nengines: 3\nserved_model_name: [a, b]\ndtype: half")
    plan = up(
        f"--config {config} --dtype auto",
        LIMPET_LIMIT_MM_PER_PROMPT="audio=2",
        LIMPET_DATA_PARALLEL_SIZE="4",
    )
    assert shlex.join(passed_on(plan)) == (
        """--limit-mm-per-prompt '{"audio": 2}' --served-model-name a b --dtype auto"""
    )
    assert (plan.model, len(plan.router.engine)) == ("a", 3)
    assert plan.router.data_parallel_size is None
    assert "engines" in plan.router.config_ignores


@pytest.mark.parametrize("backend", ["builtin", "vllm"])
def test_engines_get_a_key_of_their_own(up, backend):
    def engine_key(flags):
        plan = up(f"m --backend {backend} -dp 2 {flags}", LIMPET_API_KEY="hunter2")
        key, engine = plan.router.engine_api_key.get_secret_value(), plan.engines[1]
        assert plan.router.data_parallel_size is None
        assert key in engine.environment["VLLM_API_KEY" if backend == "vllm" else "LIMPET_API_KEY"]
        assert key not in str(engine.command)
        assert "hunter2" not in f"{engine.command} {engine.environment}"
        return key

    assert engine_key("") != engine_key("")
    assert engine_key("--engine-api-key chosen") == "chosen"


def test_vllms_own_key_variable_still_guards_the_fleet(up):
    plan = up(VLLM, VLLM_API_KEY="theirs")
    assert plan.engines[0].environment["VLLM_API_KEY"] == "theirs"
    assert plan.router.engine_api_key is None
    assert plan.needs_key


@pytest.mark.parametrize("origins", ["""'["https://a", "https://b"]'""", "https://a https://b"])
def test_origins_are_the_routers_in_either_form(up, origins):
    plan = up(f"{VLLM} --allowed-origins {origins} --host 127.0.0.2")
    assert plan.router.allowed_origins == ["https://a", "https://b"]
    assert plan.router.host == "127.0.0.2"
    assert passed_on(plan) == []


def test_origins_and_the_operators_keys_do_not_reach_built_in_engines(up):
    keys = {"LIMPET_ADMIN_KEY": "hunter1", "LIMPET_METRICS_KEY": "hunter2", "A_KEY": "hunter2"}
    plan = up("m -dp 1 --allowed-origins https://page.test", **keys)
    assert plan.router.allowed_origins == ["https://page.test"]
    assert not re.search("hunter|page.test", str(plan.engines[0].environment))


def test_the_log_level_reaches_the_engines(up, monkeypatch):
    monkeypatch.setattr("limpet.cli.up.set_log_level", lambda _: None)
    plan = up("m -dp 1 --log-level ERROR")
    assert plan.router.log_level == "error"
    assert plan.engines[0].environment["LIMPET_LOG_LEVEL"] == "ERROR"
    assert passed_on(up(f"{VLLM} --log-level error")) == ["--log-level", "ERROR"]
    assert passed_on(up(VLLM, LIMPET_LOG_LEVEL="debug")) == []


@pytest.mark.parametrize("nodes", ["0 0 1 1", "[0,0,1,1]"])
def test_each_engine_gets_its_own_part_of_what_goes_by_gpu(up, nodes):
    flags = f"--numa-bind --numa-bind-nodes {nodes} --numa_bind_cpus 0-3 4,5 6 7"
    plan = up(f"{VLLM} -dp 2 -tp 2 {flags} --mm-shm-cache-buffer-name=pages")
    assert [" ".join(engine.command[3:-4]) for engine in plan.engines] == [
        f"-tp 2 --numa-bind --mm-shm-cache-buffer-name pages-engine-{number} "
        f"--numa-bind-nodes {number} {number} --numa-bind-cpus {cpus}"
        for number, cpus in enumerate(["0-3 4,5", "6 7"])
    ]
