"""Reading an input as people have it, and putting it in order."""

import gzip
import json
import os
import tracemalloc
from contextlib import contextmanager
from itertools import groupby
from random import Random

import pytest

from limpet.tools.batch.errors import BatchError
from limpet.tools.batch.job import Job
from limpet.tools.batch.media_files import MediaFiles
from limpet.tools.batch.source import open_source
from tests.batch.jobs import jsonl, line
from tests.bodies import chat, image, image_part, user

LINES = [line("a"), line("é", chat(text="Größe?"))]
CLEAN = "".join(f"{json.dumps(each, ensure_ascii=False)}\n" for each in LINES)
VARIANTS = {
    "byte-order marks": CLEAN.replace('{"custom', '\ufeff{"custom').encode(),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "blank lines": f"\n {CLEAN.replace('}}', '} }')}\t\n\n".encode(),
    "no last newline": CLEAN.rstrip().encode(),
    "UTF-16": CLEAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode("utf-8-sig")),
    "no method or url": jsonl({"custom_id": e["custom_id"], "body": e["body"]} for e in LINES),
    "a whole URL": CLEAN.replace('"/v1', '"https://example.com/v1').encode(),
    "an id in a bare body": jsonl({"custom_id": e["custom_id"], **e["body"]} for e in LINES),
}


@pytest.fixture
def read(tmp_path):
    @contextmanager
    def read(content, also_allowed=()):
        (tmp_path / "job").mkdir(exist_ok=True)
        (file := tmp_path / "job/in").write_bytes(content)
        with open_source(str(file), tmp_path) as source:
            yield Job(source, MediaFiles(source.folder, also_allowed), lambda _: None)

    return read


def by_path(path):
    return {"messages": [user({"type": "image_url", "image_url": {"url": str(path)}})]}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_as_people_save_it_is_the_same_job(read, variant):
    with read(CLEAN.encode()) as clean, read(VARIANTS[variant]) as job:
        assert job.digests == clean.digests
        assert [job.load(n) for n in (0, 1)] == [
            (e["custom_id"], e["url"], e["body"]) for e in LINES
        ]


@pytest.mark.parametrize(
    ("body", "route"),
    [
        ({"prompt": "Hi"}, "/v1/completions"),
        ({"input": ["Hi"]}, "/v1/embeddings"),
        ({"messages": [], "encoding_format": "float"}, "/v1/embeddings"),
        ({"input": [user("Hi")]}, "/v1/responses"),
        ({"query": "a", "documents": ["b"]}, "/v1/rerank"),
    ],
)
def test_a_bare_body_gets_its_line_number_and_its_route(read, body, route):
    with read(b"\n" + jsonl([body])) as job:
        assert job.load(0) == ("2", route, body)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "holds no request"),
        (json.dumps(LINES, indent=1).encode(), r"line 1: it begins a JSON array(.*\n){10}and"),
        (CLEAN.encode("latin-1"), "line 2: .*UTF-8"),
        (gzip.compress(CLEAN.encode())[:-9], "gzip data is damaged or cut short"),
        (jsonl([{"input": "Hi"}]), "could be for /v1/embeddings or /v1/responses"),
        (jsonl([line("a") | {"method": "GET"}]), "must be POST"),
        (jsonl([line("a", url="/sleep")]), "never forwarded"),
        (jsonl([line(1), line("1")]), "line 2: line 1 has the same custom_id"),
        (jsonl([by_path("none.png")]), "'none.png': No such file"),
        (b'{"prompt": "Cut', "Unterminated string starting at character 12"),
        (jsonl([{"input": [user({"type": "input_image", "file_id": "f"})]}]), "file_id. Give"),
        (
            jsonl([line("a", {"file_url": "https://example.com/a"}, "/v1/audio/transcriptions")]),
            "Download the sound",
        ),
        (b"1\n" * 50, "and 40 more"),
    ],
)
def test_a_bad_input_gets_its_cause(read, content, cause):
    with pytest.raises(BatchError, match=cause), read(content):
        pass


def test_nothing_outside_the_folder_is_read_unless_it_is_allowed(read, tmp_path):
    (secret := tmp_path / "job-2/secret.png").parent.mkdir()
    secret.write_bytes(image(1))
    (tmp_path / "job").mkdir()
    (tmp_path / "job/link.png").symlink_to(secret)
    (tmp_path / "job/up").symlink_to(tmp_path)
    for path in (secret, "../job-2/secret.png", "link.png", "up/job-2/secret.png"):
        with pytest.raises(BatchError, match="outside"), read(jsonl([by_path(path)])):
            pass
        with read(jsonl([by_path(path)]), [secret.parent]) as job:
            assert job.load(0).body == {"messages": [user(image_part(image(1)))]}
    os.mkfifo(tmp_path / "job/pipe.png")
    with pytest.raises(BatchError, match="not a regular file"), read(jsonl([by_path("pipe.png")])):
        pass


def test_a_file_is_one_image_by_any_path_or_inline(read, tmp_path):
    (tmp_path / "job").mkdir()
    for name in ("a.png", "copy.png"):
        (tmp_path / "job" / name).write_bytes(image(1))
    with read(
        jsonl([by_path("a.png"), by_path("./copy.png"), chat(*map(image, range(200)))])
    ) as job:
        assert job.order.distinct_images() == 200


def test_an_input_that_changes_stops_the_job(read, tmp_path):
    with read(CLEAN.encode()) as job:
        (tmp_path / "job/in").write_bytes(CLEAN.replace("What", "Whom").encode())
        with pytest.raises(BatchError, match="changed while it ran, at line 1"):
            job.load(0)


def long_text(name):
    return f"{name} is a long text. " * 600


def page(name):
    return image_part(image(name))


def conversation(group, turns):
    turn = (
        [user(page(f"{group} {n}"), "And?"), {"role": "assistant", "content": "Yes"}]
        for n in range(turns + 1)
    )
    return [message for pair in turn for message in pair][:-1]


SHAPES = {
    "an image, then a question": lambda group, n: [user(page(group), f"Question {n}")],
    "a question, then an image": lambda group, n: [user(f"Question {n}", page(group))],
    "a long question, then an image": lambda group, n: [user(long_text(n), page(group))],
    "a logo first": lambda group, n: [user(page("logo"), page(group), f"Question {n}")],
    "a common first page": lambda group, n: [user(page(group), page(f"{group} {n}"))],
    "pages in any order": lambda group, n: [user(*[page(group), page(f"{group} b")][:: (-1) ** n])],
    "a long system prompt": lambda group, n: [
        {"role": "system", "content": long_text(group)},
        user(page(f"{group} {n}")),
    ],
    "a document after a common prompt": lambda group, n: [
        user(long_text("rules"), long_text(group), f"Question {n}")
    ],
    "a conversation": conversation,
}


@pytest.mark.parametrize("shape", SHAPES)
def test_requests_that_share_a_piece_run_together(read, shape):
    asks = [(group, n) for n in range(4) for group in range(40)]
    Random(0).shuffle(asks)
    with read(jsonl({"messages": SHAPES[shape](*ask)} for ask in asks)) as job:
        order = list(job.order.planned())
    assert sorted(order) == list(range(160))
    assert len(list(groupby(asks[number][0] for number in order))) == 40


def test_a_job_with_no_repeats_keeps_its_order_and_few_bytes_for_a_line(read):
    content = jsonl(chat(image(number, 30)) for number in range(3000))
    tracemalloc.start()
    with read(content) as job:
        assert list(job.order.planned()) == list(range(3000))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 400 * 3000
