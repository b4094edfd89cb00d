import asyncio

import pytest

BODY = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}


@pytest.fixture
async def engine(start):
    return await start(api_key=["first-key", "second,key"])


async def test_only_a_right_key_gets_in(engine, caplog):
    for header, status in [
        ("Bearer first-key", 200),
        ("bearer second,key", 200),
        ("Bearer first-ke", 401),
        ("Bearer first-keyé", 401),
        ("Basic first-key", 401),
        ("Bearer ", 401),
        (None, 401),
    ]:
        headers = {"Authorization": header} if header else {}
        for method, path in [("POST", "/v1/chat/completions"), ("GET", "/v1/models")]:
            async with engine.http.request(method, path, json=BODY, headers=headers) as response:
                assert response.status == status
                assert ("invalid_api_key" in await response.text()) == (status == 401)
    assert "first-ke" not in caplog.text


async def test_health_and_metrics_need_no_key(engine):
    for path in ("/health", "/metrics"):
        async with engine.http.get(path) as response:
            assert response.status == 200


async def test_the_refusal_does_not_wait_for_the_body(engine):
    reader, writer = await asyncio.open_connection("127.0.0.1", engine.url.rpartition(":")[2])
    writer.write(b"POST /v1/chat/completions HTTP/1.1\r\nHost: x\r\nContent-Length: 9999\r\n\r\n")
    reply = await asyncio.wait_for(reader.readuntil(b"}}"), 20)
    writer.close()
    assert reply.startswith(b"HTTP/1.1 401")
