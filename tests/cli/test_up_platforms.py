"""What `limpet up` would start, for a given build and version of vLLM."""

from functools import partial

import pytest

from limpet.tools.up.devices import physical_cores

VLLM = "org/model --backend vllm"

# The two ways in which vLLM declares a flag.
FLAGS_OF_0_32 = {
    "vllm/engine/arg_utils.py": 'add("--shutdown-timeout")\nadd("--gpu-memory-utilization")\n',
    "vllm/entrypoints/launchers/cli_args.py": (
        "class Args:\n    disable_access_log_for_endpoints: str | None = None\n"
    ),
}
FLAGS_OF_0_35 = FLAGS_OF_0_32 | {"vllm/entrypoints/cli_args.py": 'add("--encoder-cache-size")'}
QUIET = "--disable-access-log-for-endpoints=/health,/v1/models,/metrics"
DETAILS = {"vllm/entrypoints/cli_args.py": "class Args:\n    enable_prompt_tokens_details: bool"}
POLICY = {"vllm/engine/arg_utils.py": 'add("--scheduling-policy")'}
AMDSMI = "def amdsmi_init(): pass\ndef amdsmi_get_processor_handles(): return range(4)\n"
PLUGIN = {"vllm-0.dist-info/entry_points.txt": "[vllm.platform_plugins]\nnpu = npu:register\n"}


def flags(plan):
    return plan.engines[0].command[3:-4]


def each(plan, variable):
    return [(child.environment | child.share.environment()).get(variable) for child in plan.engines]


@pytest.fixture
def two_sockets(tmp_path, monkeypatch, stand_in_vllm, install_vllm):
    """A CPU build on two NUMA nodes of four cores. CPUs n and n + 8 are threads of one core."""
    for cpu in range(16):
        folder = tmp_path / f"cpu{cpu}"
        (folder / f"node{cpu % 8 // 4}").mkdir(parents=True)
        (folder / "topology").mkdir()
        (folder / "topology/thread_siblings_list").write_text(f"{cpu % 8},{cpu % 8 + 8}\n")
    monkeypatch.setattr(
        "limpet.tools.up.vllm.devices.physical_cores", partial(physical_cores, tmp_path)
    )
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(range(16)), raising=False)
    install_vllm("0.32.0+cpu", FLAGS_OF_0_32)


@pytest.mark.usefixtures("two_sockets")
class TestOnACpu:
    def test_each_engine_gets_whole_cores_of_one_node_though_the_machine_has_gpus(self, up):
        plan = up(f"{VLLM} -dp 4")
        cores = [sorted(child.share.cores) for child in plan.engines]
        assert cores == [[0, 1, 8, 9], [2, 3, 10, 11], [4, 5, 12, 13], [6, 7, 14, 15]]
        assert each(plan, "CPU_VISIBLE_MEMORY_NODES") == ["0", "0", "1", "1"]
        assert each(plan, "OMP_NUM_THREADS") == ["2"] * 4

    def test_engines_that_outnumber_the_cores_share_them(self, up):
        assert {len(child.share.cores) for child in up(f"{VLLM} -dp 11").engines} == {2}

    @pytest.mark.parametrize(
        ("given", "variables", "added"),
        [
            ("", {}, ["0.6"]),
            ("-dp 4", {}, ["0.3"]),
            ("-dp 1 -tp 2", {}, ["0.6"]),
            ("", {"CPU_VISIBLE_MEMORY_NODES": "1"}, ["0.3"]),
            ("", {"VLLM_CPU_KVCACHE_SPACE": "4"}, []),
            ("--kv-cache-memory 1G", {}, []),
            ("--gpu_memory_utilization 0.1", {}, []),
        ],
    )
    def test_a_nodes_engines_split_its_memory_unless_it_is_sized(self, up, given, variables, added):
        pairs = [word.partition("=") for word in flags(up(f"{VLLM} {given}", **variables))]
        assert [value for name, _, value in pairs if name == "--gpu-memory-utilization"] == added

    def test_the_users_threads_and_nodes_are_kept(self, up):
        theirs = {
            "OMP_NUM_THREADS": "1",
            "VLLM_CPU_OMP_THREADS_BIND": "nobind",
            "CPU_VISIBLE_MEMORY_NODES": "1",
        }
        plan = up(VLLM, **theirs)
        assert all(each(plan, name) == [value] * 2 for name, value in theirs.items())
        assert [min(child.share.cores) for child in plan.engines] == [4, 6]
        assert "names no NUMA node" in up(VLLM, CPU_VISIBLE_MEMORY_NODES="2")

    def test_the_users_lists_of_cores_are_dealt_out(self, up):
        lists = {"VLLM_CPU_OMP_THREADS_BIND": "0-1|2,3|4|5"}
        assert each(up(VLLM, **lists), *lists) == ["0-1", "2,3", "4", "5"]
        assert each(up(f"{VLLM} -tp 2", **lists), *lists) == ["0-1|2,3", "4|5"]
        assert "needs 5 lists of cores" in up(f"{VLLM} -dp 5", **lists)


def test_a_gpu_build_can_be_told_to_use_the_cpu(up):
    assert all(child.share.cores for child in up(VLLM, VLLM_TARGET_DEVICE="cpu").engines)


@pytest.mark.parametrize(
    ("variables", "gpus"),
    [
        ({}, ["0,1", "2,3"]),
        ({"HIP_VISIBLE_DEVICES": "3,1"}, ["3,1"]),
        ({"CUDA_VISIBLE_DEVICES": "2,3"}, ["2,3"]),
        ({"ROCR_VISIBLE_DEVICES": "1,2,3"}, ["0,1"]),
    ],
)
def test_on_rocm_each_engine_gets_its_gpus_in_both_variables(up, install_vllm, variables, gpus):
    install_vllm("0.35.0+rocm", {"amdsmi.py": AMDSMI})
    plan = up(f"{VLLM} -tp 2", **{"CUDA_VISIBLE_DEVICES": None, **variables})
    assert each(plan, "HIP_VISIBLE_DEVICES") == each(plan, "CUDA_VISIBLE_DEVICES") == gpus


@pytest.mark.parametrize(("version", "files"), [("0.35.0+xpu", {}), ("0.35.0+cpu", PLUGIN)])
def test_on_any_other_platform_vllm_picks_its_devices(
    up, install_vllm, stand_in_vllm, caplog, version, files
):
    install_vllm(version, files)
    no_nvidia = {"CUDA_VISIBLE_DEVICES": None, "PATH": str(stand_in_vllm.parent)}
    [child] = up(f"{VLLM} -tp 4", **no_nvidia).engines
    assert not child.share.environment()
    assert "picks its own devices" not in caplog.text
    assert len(up(f"{VLLM} -dp 2", **no_nvidia).engines) == 2
    assert "picks its own devices" in caplog.text


@pytest.mark.parametrize(
    ("declared", "given", "added"),
    [
        ({}, "", []),
        (POLICY, "", ["--scheduling-policy=priority"]),
        (POLICY, "--scheduling-policy fcfs", []),
        (DETAILS, "", ["--enable-prompt-tokens-details"]),
        (DETAILS, "--no-enable-prompt-tokens-details", []),
        (FLAGS_OF_0_32, "", ["--shutdown-timeout=8", QUIET]),
        (FLAGS_OF_0_35, "", ["--shutdown-timeout=8", QUIET, "--encoder-cache-size=32768"]),
        (FLAGS_OF_0_35, "--shutdown_timeout=0 --encoder-cache-s 9", [QUIET]),
        (FLAGS_OF_0_35, "--max-num-batched-tokens 65536", ["--shutdown-timeout=8", QUIET]),
        (FLAGS_OF_0_32, "--disable-access-log-for-endpoints /ping", ["--shutdown-timeout=8"]),
    ],
)
def test_a_default_is_added_if_vllm_knows_it_and_the_user_left_it(
    up, install_vllm, declared, given, added
):
    install_vllm("0.35.0", declared)
    assert flags(up(f"{VLLM} --shutdown-grace 7.5 {given}")) == added + given.split()


def test_the_probes_own_path_is_kept_out_of_the_log(up, install_vllm):
    install_vllm("0.32.0", FLAGS_OF_0_32)
    assert QUIET.replace("/health", "/ping") in flags(up(f"{VLLM} --health-path /ping"))


def test_vllm_is_recognised_behind_a_shim(up, install_vllm, stand_in_vllm):
    install_vllm("0.32.0", FLAGS_OF_0_32)
    real = stand_in_vllm.rename(stand_in_vllm.with_name("real"))
    stand_in_vllm.write_text(f'#!/bin/sh\necho "Activated"\nexec "{real}" "$@"\n')
    stand_in_vllm.chmod(0o755)
    assert QUIET in flags(up(VLLM))


def test_a_vllm_that_tells_nothing_is_run_as_asked(up, stand_in_vllm, caplog):
    stand_in_vllm.write_text("#!/bin/sh\necho 0.35.0\n")
    plan = up(VLLM)
    assert (len(plan.engines), flags(plan)) == (8, [])
    assert "Cannot tell which vLLM" in caplog.text
