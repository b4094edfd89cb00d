import gc
import resource

import uvloop
from hypothesis import settings

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")

_, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 10240), most_files))


def pytest_collection_finish():
    """Spares the garbage collector all that the tests import, torch among it.

    Each full collection would otherwise stop a test, and its servers, for tenths of a second.
    """
    gc.freeze()


def pytest_asyncio_loop_factories():
    return {"uvloop": uvloop.new_event_loop}
