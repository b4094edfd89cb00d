import shutil

import pytest

from limpet.engine.model.loading import load_model
from limpet.engine.settings import EngineSettings
from limpet.router.dialects.metrics import Exposition
from limpet.tools.bench.pages import page_url
from tests.engine.harness import serving
from tests.engine.tiny_model import save_tiny_model
from tests.router.test_hit_rates import check_metrics
from tests.waiting import until


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
async def test_promtool_and_the_router_can_read_a_real_engines_metrics(tmp_path):
    settings = EngineSettings(model=str(save_tiny_model(tmp_path)), device="cpu")
    page = {"type": "image_url", "image_url": {"url": page_url(1)}}
    async with serving(load_model(settings), settings) as engine:
        for question in ("What?", "Why?"):
            text = {"type": "text", "text": question}
            await engine.say({"role": "user", "content": [page, text]})

        async def scrape_at_rest():  # an answer's memory is freed just after its last byte
            text = await (await engine.http.get("/metrics")).text()
            return Exposition(text.encode()).reading().kv_usage == 0 and text

        exposition = await until(scrape_at_rest)
    check_metrics(exposition)
    reading = Exposition(exposition.encode()).reading()
    counts = reading.counts
    assert (reading.mm_cache, reading.running, reading.waiting) == ("encoder", 0, 0)
    assert 0 < counts["cached_tokens"] < counts["prompt_tokens"] / 2
    assert (counts["mm_hits"], counts["mm_queries"]) == (1, 2)
