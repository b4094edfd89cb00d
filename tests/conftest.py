import gc
import resource
from pathlib import Path

import uvloop
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

_, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 10240), most_files))

ENGINE_TESTS = Path(__file__).with_name("engine")
# Files that take over ten seconds. One that began last would leave the other process idle.
SLOW_FILES = {
    *("bench/test_chaos", "bench/test_engine", "bench/test_fleet", "bench/test_overhead"),
    *("bench/test_placement", "bench/test_sharing", "cli/test_up", "router/test_process"),
    "cli/test_rollout",
    *(
        "batch/test_command",
        "batch/test_fleet_use",
        "router/test_limits",
        "router/test_sick_engines",
    ),
    *("engine/test_batching", "engine/test_equals_generate", "engine/test_flood"),
    *("engine/test_memory", "engine/test_prompt_text", "engine/test_shutdown", "engine/test_video"),
}


def pytest_collection_modifyitems(items):
    """Runs the engine's tests last, and in each half the slow files first.

    The engine's reserve so much address space for KV memory that a later test in the same process
    may be unable to fork.
    """

    def place(item):
        name = f"{item.path.parent.name}/{item.path.stem}"
        return item.path.parent == ENGINE_TESTS, name not in SLOW_FILES

    items.sort(key=place)


def pytest_collection_finish():
    """Spares the garbage collector all that the tests import, torch among it.

    Each full collection would otherwise stop a test, and its servers, for tenths of a second.
    """
    gc.freeze()


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}
