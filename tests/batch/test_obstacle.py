"""What a running job gives as its reason for waiting."""

import asyncio
from itertools import count

from aiohttp import web

from limpet.tools.batch.job import Job
from limpet.tools.batch.media_files import MediaFiles
from limpet.tools.batch.results import Results
from limpet.tools.batch.run import run_job
from limpet.tools.batch.source import open_source
from tests.batch.jobs import jsonl, line
from tests.batch.replies import completion
from tests.waiting import until


async def test_a_success_does_not_hide_why_other_lines_wait(rig, tmp_path):
    gateway = await rig.new_engine("e0")
    shown = []
    arrivals = count(1)

    async def answer(request):
        if request.method == "GET":
            return web.Response(status=404)
        if next(arrivals) == 1:
            return web.json_response({}, status=429, headers={"Retry-After": "60"})
        await until(lambda: any(obstacle for _, obstacle in shown))
        return web.json_response(completion())

    def show(tally):
        shown.append((tally.succeeded, tally.obstacle))

    gateway.answer = answer
    (path := tmp_path / "in.jsonl").write_bytes(jsonl([line("a"), line("b")]))
    with open_source(str(path), None) as source, Results(tmp_path / "out", path.stat()) as results:
        job = Job(source, MediaFiles(tmp_path), lambda _: None)
        results.resume(job)
        numbers = results.lines_to_send(retry_failed=False)
        url = f"http://127.0.0.1:{gateway.port}"
        running = asyncio.create_task(run_job(job, numbers, results, url, {}, show))
        await until(lambda: sum(succeeded for succeeded, _ in shown) >= 2)
        running.cancel()
        await asyncio.wait([running])
    assert shown[-1] == (1, "the router answers 429")
