"""Which of the files that lines name a job reads, and what it says of those it cannot use."""

import os

import pytest

from limpet.tools.batch.errors import BatchError
from limpet.tools.batch.job import Job
from limpet.tools.batch.media_files import MediaFiles
from limpet.tools.batch.source import open_source
from tests.batch.jobs import asking, jsonl, line, picture
from tests.batch.pdfs import pdf
from tests.bodies import b64, image, image_part, png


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
    with pytest.raises(BatchError, match="is a PDF, and this job renders none"):
        plan([asking(picture(f"data:application/pdf;base64,{b64(pdf(1))}"))])
    for body in bad:
        with pytest.raises(
            BatchError, match=r"line 1: .* is a local file, and this job reads none"
        ):
            plan([body])


@pytest.mark.parametrize(
    ("field", "content", "cause"),
    [
        ("image_url", b"<!DOCTYPE html><title>Not found</title>", "a web page, but .* a picture"),
        ("image_url", b'<?xml version="1.0"?><svg/>', "an SVG drawing"),
        ("image_url", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("image_url", b"PK\3\4" + image(1), "an Office document"),
        ("image_url", b"\0\0\0\x18ftypmp42", "a video or a sound, but"),
        ("image_url", "Größe und Gewicht der Ware".encode(), "text, but"),
        ("video_url", png(1, "a"), "a PNG picture, but its part needs a video"),
        ("audio_url", b"\xff\xd8\xff\xe0", "a JPEG picture, but its part needs a sound"),
    ],
)
def test_a_file_that_is_not_what_its_part_needs_is_named(folder, field, content, cause):
    (folder.path / "a.png").write_bytes(content)
    crowd = [asking(picture("missing.png"))] * 200
    folder.write([*crowd, asking({"type": field, field: {"url": "a.png"}})])
    with pytest.raises(BatchError, match=f"line 201: .*'a.png' is .*{cause}"), folder.plan():
        pass


async def test_a_file_that_an_engine_may_read_is_named_and_sent(rig, folder):
    await rig.start(1)
    files = {"odd.tga": image(1), "cut.png": png(1, "a"), "whole": png(1, "IEND")}
    for name, content in files.items():
        (folder.path / name).write_bytes(content)
    folder.write(asking(picture(name)) for name in files)
    run = await folder.run("--dry-run")
    assert "2 files:\n'odd.tga' is in no format" in run.said
    assert "'cut.png' seems to be cut short" in run.said
    assert (await folder.run_in_process()).succeeded == 3


def test_a_name_with_an_accent_is_found_in_either_spelling(folder):
    (folder.path / "caf\u00e9.png").write_bytes(image(1))
    folder.write([asking(picture("cafe\u0301.png"))])
    with folder.plan() as job:
        assert job.load(0).body == asking(image_part(image(1)))
