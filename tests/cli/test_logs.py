"""`--log-level`"""

import logging

import pytest

from limpet.cli.logs import set_log_level
from limpet.tools.sources import Given
from tests.cli.process import Server, get


@pytest.mark.parametrize(
    ("level", "ours", "libraries"),
    [("Debug", logging.DEBUG, logging.WARNING), ("ERROR", logging.ERROR, logging.ERROR)],
)
def test_libraries_never_log_below_warnings(caplog, level, ours, libraries):
    for restored_afterwards in (None, "limpet"):
        caplog.set_level(logging.INFO, restored_afterwards)
    set_log_level(Given({"log_level": level}))
    assert logging.getLogger("limpet.router").getEffectiveLevel() == ours
    assert logging.getLogger("aiohttp.client").getEffectiveLevel() == libraries


def test_a_level_in_the_file_quiets_the_router(tmp_path):
    (file := tmp_path / "limpet.yaml").write_text("log-level: WARNING\nengines: []")
    with Server("route", "--config", file) as router:
        router.wait_for(lambda: get(f"{router.url}/health")[0] == 200)
        assert (router.stop(), router.output) == (0, "")
