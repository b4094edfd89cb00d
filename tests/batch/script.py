"""The steps of a script that was written for OpenAI's Batch API."""

import json

import openai

from tests.batch.jobs import jsonl
from tests.router.rig import CHAT
from tests.waiting import until


class Script:
    def __init__(self, router, key="unused", **options):
        self.client = openai.AsyncOpenAI(
            base_url=f"{router}/v1", api_key=key, max_retries=0, **options
        )
        self.files, self.batches = self.client.files, self.client.batches

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await self.client.close()

    async def upload(self, lines, **options):
        content = lines if isinstance(lines, bytes) else jsonl(lines)
        return await self.files.create(file=("job.jsonl", content), purpose="batch", **options)

    async def create(self, file_id, endpoint=CHAT, **options):
        return await self.batches.create(
            input_file_id=file_id, endpoint=endpoint, completion_window="24h", **options
        )

    async def submit(self, lines, **options):
        return await self.create((await self.upload(lines)).id, **options)

    async def until(self, batch, status):
        async def has_it():
            now = await self.batches.retrieve(batch.id)
            assert now.status in (
                status,
                "validating",
                "in_progress",
                "finalizing",
                "cancelling",
            ), now
            return now.status == status

        await until(has_it)
        return await self.batches.retrieve(batch.id)

    async def until_answered(self, batch, lines):
        async def has_them():
            return (await self.batches.retrieve(batch.id)).request_counts.completed >= lines

        await until(has_them)

    async def results(self, file_id):
        lines = list(map(json.loads, (await self.files.content(file_id)).content.splitlines()))
        by_id = {each["custom_id"]: each for each in lines}
        assert len(by_id) == len(lines)
        return by_id
