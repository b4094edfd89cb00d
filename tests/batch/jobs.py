"""Input files, and the real `limpet batch` run on them."""

import asyncio
import json
from contextlib import closing, contextmanager
from dataclasses import dataclass

from limpet.tools.batch.job import Job
from limpet.tools.batch.media_files import MediaFiles
from limpet.tools.batch.results import Results
from limpet.tools.batch.run import run_job
from limpet.tools.batch.source import open_source
from tests.bodies import chat, image, user
from tests.cli.process import LIMPET, environment
from tests.router.rig import CHAT


def line(custom_id, body=None, url=CHAT):
    body = chat(image(custom_id), name=custom_id) if body is None else body
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def asking(*parts):
    return {"model": "m", "messages": [user(*parts, "What is this?")]}


def picture(url):
    return {"type": "image_url", "image_url": {"url": str(url)}}


def jsonl(lines):
    return "".join(f"{json.dumps(each)}\n" for each in lines).encode()


@dataclass
class Run:
    status: int
    said: str


class Folder:
    """Holds `in.jsonl` and `out.jsonl`."""

    def __init__(self, path, rig):
        self.path, self._rig = path, rig
        self.input, self.output = path / "in.jsonl", path / "out.jsonl"

    def write(self, lines):
        self.input.write_bytes(jsonl(lines))

    @property
    def results(self):
        lines = list(map(json.loads, self.output.read_bytes().splitlines()))
        by_id = {each["custom_id"]: each for each in lines}
        assert len(by_id) == len(lines)
        return by_id

    @contextmanager
    def plan(self):
        with (
            open_source(str(self.input), self.path) as source,
            closing(MediaFiles(self.path)) as files,
        ):
            yield Job(source, files, lambda _: None)

    async def start(self, *flags, before=()):
        files = "-i", self.input, "-o", self.output, "--router", self._rig.router.url
        process = await asyncio.create_subprocess_exec(
            *(*before, LIMPET, "batch", *files, *flags),
            env=environment(),
            cwd=self.path,
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        self._rig.callback(lambda: process.returncode is None and process.kill())
        return process

    async def run(self, *flags, given=b"", before=()):
        said, _ = await (process := await self.start(*flags, before=before)).communicate(given)
        assert b"Traceback" not in said, said.decode()
        return Run(process.returncode, said.decode())

    async def run_in_process(self):
        """For a test on a virtual clock, which another process would not share."""
        with (
            open_source(str(self.input), self.path) as source,
            Results(self.output, source.identity) as results,
        ):
            results.resume(job := Job(source, MediaFiles(self.path), lambda _: None))
            numbers = job.order.planned()
            return await run_job(job, numbers, results, self._rig.router.url, {}, lambda _: None)
