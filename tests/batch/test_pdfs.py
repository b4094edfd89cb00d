"""A PDF in a picture's place stands for its pages."""

import asyncio
import json
import os
import sys
from functools import partial
from pathlib import Path

import pytest

from limpet.tools.batch.errors import BatchError
from limpet.tools.batch.pdf import Page, PageRenderer, PdfError
from tests.batch.jobs import asking, line, picture
from tests.batch.pdfs import page_in, pdf, picture_in
from tests.bodies import b64, user
from tests.cli.process import is_running
from tests.waiting import until

THREE_PAGES = pdf(3)
INLINE = f"data:application/pdf;base64,{b64(THREE_PAGES)}"


async def test_an_engine_gets_the_pages_that_a_line_names(rig, folder):
    [engine] = (await rig.start(1)).engines
    (path := folder.path / "a b.pdf").write_bytes(THREE_PAGES)
    cases = {
        "whole": ([picture("a b.pdf")], [1, 2, 3]),
        "one": ([picture("a b.pdf#page=2")], [2]),
        "two parts": ([picture("a b.pdf#page=2-3"), picture("a b.pdf#page=1-2")], [2, 3, 1, 2]),
        "file URL": ([picture(f"{path.as_uri()}#page=3")], [3]),
        "file part": ([{"type": "file", "file": {"file_data": INLINE}}], [1, 2, 3]),
    }
    folder.write(line(name, asking(*parts) | {"name": name}) for name, (parts, _) in cases.items())
    assert "150 dpi, up to 4 pages a request" in (await folder.run("--dry-run")).said
    assert (await folder.run()).status == 0
    assert len(engine.received) == len(cases)
    for body in (json.loads(got.body) for got in engine.received):
        *parts, question = body["messages"][0]["content"]
        urls = [part["image_url"]["url"] for part in parts]
        assert list(map(page_in, urls)) == cases[body["name"]][1]
        assert picture_in(urls[0]).size == pytest.approx((150, 300), abs=1)
        assert question["type"] == "text"

    assert "Earlier runs did 5" in (await folder.run()).said
    path.write_bytes(pdf(4))
    assert "differs from the input's" in (await folder.run()).said


async def test_each_api_gets_pages_in_its_own_parts(folder):
    (folder.path / "a.pdf").write_bytes(THREE_PAGES)
    responses = [
        {"type": "input_file", "file_url": "a.pdf#page=1-2"},
        {"type": "input_image", "image_url": "a.pdf#page=3", "detail": "low"},
    ]
    source = {"type": "base64", "media_type": "application/pdf", "data": b64(THREE_PAGES)}
    anthropic = {"messages": [user({"type": "document", "source": source})]}
    folder.write([{"input": [user(*responses)]}, line("a", anthropic, "/v1/messages")])
    with folder.plan() as job:
        first, second = [job.load(n, await job.render(n)).body for n in (0, 1)]
        assert job.order.distinct_images() == 3
    parts = first["input"][0]["content"]
    assert [(part["type"], page_in(part["image_url"]), part["detail"]) for part in parts] == [
        ("input_image", 1, "auto"),
        ("input_image", 2, "auto"),
        ("input_image", 3, "low"),
    ]
    parts = second["messages"][0]["content"]
    assert [page_in(part["source"]["data"]) for part in parts] == [1, 2, 3]
    assert {(part["type"], part["source"]["media_type"]) for part in parts} == {
        ("image", "image/jpeg")
    }


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (picture("a.pdf#page=4"), "has no page '4'.*#page=1-3"),
        (picture("a.pdf#page=0"), "has no page '0'"),
        (picture("a.pdf#page=3-2"), "has no page"),
        (picture("a.pdf#page=two"), "has no page"),
        (picture("long.pdf"), "101 pictures.*a line for each page"),
        (picture("cut.pdf"), "'cut.pdf' is a PDF that is damaged"),
        (picture("a.pdf") | {"uuid": "a"}, "a uuid names one picture"),
        (picture("https://example.com/a.pdf"), "Download it"),
        ({"type": "video_url", "video_url": {"url": "a.pdf"}}, "is a PDF, but .* needs a video"),
    ],
)
def test_a_pdf_that_cannot_be_sent_is_named(folder, part, cause):
    (folder.path / "a.pdf").write_bytes(THREE_PAGES)
    (folder.path / "cut.pdf").write_bytes(THREE_PAGES[:300])
    (folder.path / "long.pdf").write_bytes(pdf(101, (4, 4)))
    folder.write([asking(part)])
    with pytest.raises(BatchError, match=cause), folder.plan():
        pass


def test_without_the_extra_it_says_what_to_install(folder, monkeypatch):
    monkeypatch.setitem(sys.modules, "pypdfium2", None)
    folder.write([asking(picture(INLINE))])
    with pytest.raises(BatchError, match="`pdf` extra"), folder.plan():
        pass


async def test_a_page_is_rendered_once_and_one_that_crashes_fails_alone():
    poster = Page(1, 1, partial(bytes, pdf(1, (2000, 1500))))
    crashing = Page(2, 1, partial(os._exit, 1))
    renderer = PageRenderer()
    pages = map(renderer.data_url, (crashing, poster, poster))
    error, first, second = await asyncio.gather(*pages, return_exceptions=True)
    assert first is second is await renderer.data_url(poster)
    renderer.close()
    assert isinstance(error, PdfError)
    assert picture_in(first).size == (2450, 1838)


async def test_a_job_that_is_killed_leaves_no_process(rig, folder):
    [engine] = (await rig.start(1)).engines
    engine.hold()
    folder.write([asking(picture(INLINE))])
    process = await folder.start()
    await until(lambda: engine.open_requests)
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()  # noqa: ASYNC240
    assert children
    process.kill()
    await until(lambda: not any(map(is_running, children)))
