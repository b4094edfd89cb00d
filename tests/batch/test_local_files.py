"""Which of the files that lines name a job reads, and what it says of those it cannot use."""

import os

import pytest

from limpet.tools.batch.errors import BatchError
from limpet.tools.batch.job import Job
from limpet.tools.batch.media_files import MediaFiles
from limpet.tools.batch.source import open_source
from tests.batch.jobs import jsonl, line
from tests.bodies import image, image_part, user


def asking(*parts):
    return {"model": "m", "messages": [user(*parts, "What is this?")]}


def picture(url):
    return {"type": "image_url", "image_url": {"url": str(url)}}


def test_an_uploaded_job_never_touches_the_disk_for_a_line(tmp_path, monkeypatch):
    (path := tmp_path / "a.png").write_bytes(image(1))
    bad = [
        *(asking(picture(url)) for url in ("a.png", "a", path, path.as_uri(), f" FILE:{path}")),
        asking(picture("a.pdf#page=1")),
        asking(picture("./" * 600 + "a.png")),
        asking({"type": "file", "file": {"file_data": "a.pdf"}}),
        asking({"type": "input_audio", "input_audio": {"data": path.as_uri()}}),
        asking({"type": "image", "source": {"type": "url", "url": path.as_uri()}}),
        {"model": "m", "text": "What is this?", "image_data": [str(path)]},
        {"model": "m", "file_url": "a.wav"},
    ]
    good = [
        asking(image_part(image(1)), picture("https://example.com/a.png")),
        asking({"type": "text", "text": path.as_uri()}),
        asking({"type": "document", "source": {"type": "text", "data": "See a.png."}}),
    ]

    def plan(bodies):
        (tmp_path / "in.jsonl").write_bytes(jsonl(line(n, each) for n, each in enumerate(bodies)))
        with (
            open_source(str(tmp_path / "in.jsonl"), None) as source,
            monkeypatch.context() as patch,
        ):
            for name in ("open", "stat", "lstat", "readlink"):
                patch.delattr(os, name)
            return Job(source, MediaFiles(tmp_path, reads_local_files=False), lambda _: None)

    assert len(plan(good)) == len(good)
    for body in bad:
        with pytest.raises(
            BatchError, match=r"line 1: .* is a local file, and this job reads none"
        ):
            plan([body])
