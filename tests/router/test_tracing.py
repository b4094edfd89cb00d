"""Spans, as a collector receives them from a real router."""

import asyncio
import os
import socket
import sys
from pathlib import Path
from subprocess import PIPE

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tests.bodies import chat, encode, image
from tests.cli.process import Server
from tests.ports import free_port
from tests.router import test_lists
from tests.router.rig import CHAT, Rig, placed
from tests.waiting import PATIENCE, until

TRACE, PARENT = "1f" * 16, "2e" * 8
TRACEPARENT = f"00-{TRACE}-{PARENT}-01"


class Collector:
    """Receives OTLP over HTTP."""

    def __init__(self):
        self.exports, self.headers = [], []

    async def receive(self, request):
        self.headers.append(request.headers)
        self.exports.append(otlp.ExportTraceServiceRequest.FromString(await request.read()))
        return web.Response(content_type="application/x-protobuf")

    @property
    def batches(self):
        return [batch for export in self.exports for batch in export.resource_spans]

    @property
    def spans(self):
        return [span for batch in self.batches for each in batch.scope_spans for span in each.spans]


def attributes(holder):
    values = {each.key: each.value for each in holder.attributes}
    return {key: getattr(value, value.WhichOneof("value")) for key, value in values.items()}


@pytest.fixture(autouse=True)
def no_inherited_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
async def collector(monkeypatch):
    """Spans reach it when the router stops, since no batch is due before that."""
    collector = Collector()
    loop = asyncio.get_running_loop()
    listener = await loop.create_server(web.Server(collector.receive), "127.0.0.1", 0)
    port = listener.sockets[0].getsockname()[1]
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "http/protobuf")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")
    yield collector
    listener.close()


async def start_process(rig, **variables):
    rig.engines = [engine := await rig.new_engine("e0")]
    server = rig.enter_context(Server("route", f"--engine=127.0.0.1:{engine.port}", **variables))
    await asyncio.to_thread(server.wait_until_ready)
    await rig.use(server.url, 1)
    return server


async def test_a_span_joins_the_client_to_the_engine_and_tells_what_happened(collector):
    async def answer(request):
        return web.json_response({"usage": {"prompt_tokens": 70, "completion_tokens": 0}})

    async with Rig() as rig:
        [engine] = (await rig.start(1)).engines
        engine.answer = answer
        sent = [("traceparent", TRACEPARENT), ("tracestate", "a=1"), ("tracestate", "b=2")]
        reply = await rig.post(chat(image(1)), headers=[*sent, ("baggage", "team=ocr")])
    [span] = collector.spans
    assert (span.name, span.kind) == (f"POST {CHAT}", Span.SPAN_KIND_SERVER)
    assert (span.trace_id.hex(), span.parent_span_id.hex()) == (TRACE, PARENT)
    assert span.status.code == Status.STATUS_CODE_UNSET
    passed = engine.received[0].headers
    assert passed.getall("traceparent") == [f"00-{TRACE}-{span.span_id.hex()}-01"]
    assert (passed.getall("tracestate"), passed["baggage"]) == (["a=1,b=2"], "team=ocr")
    found = attributes(span)
    assert 0 <= found.pop("limpet.queued_seconds") < found.pop("limpet.first_byte_seconds")
    assert found == {
        "http.request.method": "POST",
        "http.route": CHAT,
        "http.response.status_code": 200,
        "url.path": CHAT,
        "url.scheme": "http",
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "m",
        "gen_ai.request.stream": False,
        "gen_ai.usage.input_tokens": 70,
        "gen_ai.usage.cache_read.input_tokens": 0,
        "gen_ai.usage.output_tokens": 0,
        "limpet.request.id": reply.headers["x-request-id"],
        "limpet.client": "anonymous",
        "limpet.priority": "normal",
        "limpet.engine": "e0",
        "limpet.reason": placed(reply)[1],
    }
    assert attributes(collector.batches[0].resource)["service.name"] == "limpet"


async def test_a_list_that_is_split_has_one_span(collector):
    async with Rig() as rig:
        await test_lists.start(rig, 2)
        await rig.post(test_lists.LIST, test_lists.COMPLETIONS)
    [span] = collector.spans
    assert {attributes(event)["limpet.engine"] for event in span.events} == {"e0", "e1"}
    assert all(span.span_id.hex() in e.received[0].headers["traceparent"] for e in rig.engines)


async def test_each_attempt_is_an_event_and_a_5xx_is_an_error(collector):
    async with Rig() as rig:
        for engine in (await rig.start(2)).engines:
            engine.fail_with(500)
        last, _ = placed(await rig.post(chat(image(1))))
    [span], [first] = collector.spans, {"e0", "e1"} - {last}
    assert [(event.name, attributes(event)["limpet.engine"]) for event in span.events] == [
        ("limpet.attempt", first),
        ("limpet.retry", first),
        ("limpet.attempt", last),
    ]
    assert attributes(span.events[1])["limpet.retry.cause"] == "error"
    assert (span.status.code, attributes(span)["error.type"]) == (Status.STATUS_CODE_ERROR, "500")


async def test_a_span_covers_the_wait_even_if_the_client_leaves(collector):
    async with Rig() as rig:
        [engine] = (await rig.start(1, max_in_flight=1)).engines
        release = engine.hold()
        served = rig.post_soon(chat())
        await until(lambda: engine.open_requests)
        waiting = rig.post_soon(chat())

        async def load_is(wanted):
            return (await (await rig.client.get("/load")).json())["server_load"] == wanted

        await until(lambda: load_is(2))
        waiting.cancel()
        await until(lambda: load_is(1))
        release.set()
        await served
    left, _ = collector.spans
    found = attributes(left)
    assert (found["http.response.status_code"], list(left.events)) == (499, [])
    lasted = (left.end_time_unix_nano - left.start_time_unix_nano) / 1e9
    assert 0 < found["limpet.queued_seconds"] <= lasted


async def test_no_content_or_key_is_exported_or_logged(collector, monkeypatch, caplog):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "Authorization: secret-of-the-collector")
    body = {"model": "m", "messages": [{"role": "user", "content": "secret prompt"}]}
    key = {"Authorization": "Bearer secret-key"}
    malformed = {"traceparent": TRACEPARENT, "tracestate": "secret", "baggage": "secret"}
    async with Rig() as rig:
        await rig.start(1, api_key=["secret-key"])
        await rig.post(body, f"{CHAT}?key=secret", headers=key | malformed)
        await rig.post(body, headers={"Authorization": "Bearer secret-but-wrong"})
        await rig.client.get("/v1/responses/resp_secret", headers=key)
    statuses = [attributes(span)["http.response.status_code"] for span in collector.spans]
    assert statuses == [200, 401, 200]
    assert "OpenTelemetry: " in caplog.text
    assert "secret" not in f"{collector.exports} {caplog.text}"


async def test_a_clients_text_is_cut_short_and_need_not_be_utf8(collector):
    body = encode(chat() | {"model": "m" * 1000})
    head = b"POST %b HTTP/1.1\r\nHost: h\r\nConnection: close\r\n" % CHAT.encode()
    head += b"traceparent: \xff\r\nbaggage: a=\xff\r\nx-request-id: \xff%b\r\n" % (b"i" * 1000)
    async with Rig() as rig:
        await rig.start(1)
        await rig.send_raw(head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
    found = attributes(*collector.spans)
    assert found["gen_ai.request.model"] == "m" * 200
    assert found["limpet.request.id"] == "?" + "i" * 199


async def test_the_sdks_own_variables_apply(collector, monkeypatch):
    monkeypatch.setenv("OTEL_RESOURCE_ATTRIBUTES", "service.name=gateway,zone=b")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "tenant=ocr")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "parentbased_always_off")
    async with Rig() as rig:
        [engine] = (await rig.start(1)).engines
        await rig.post(chat())
        await rig.post(chat(), headers={"traceparent": TRACEPARENT})
    assert [span.trace_id.hex() for span in collector.spans] == [TRACE]
    assert [int(each.headers["traceparent"][-2:], 16) & 1 for each in engine.received] == [0, 1]
    resource = attributes(collector.batches[0].resource)
    assert (resource["service.name"], resource["zone"]) == ("gateway", "b")
    assert collector.headers[0]["tenant"] == "ocr"


@pytest.mark.parametrize(
    ("name", "value", "warning"),
    [
        ("OTEL_SDK_DISABLED", "True", None),
        ("OTEL_TRACES_EXPORTER", "none", None),
        ("OTEL_EXPORTER_OTLP_ENDPOINT", "", None),
        ("OTEL_TRACES_EXPORTER", "pigeon", "no exporter called 'pigeon'"),
        ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/json", "must be grpc or http/protobuf"),
    ],
)
async def test_when_off_the_clients_trace_passes_through(
    collector, monkeypatch, caplog, name, value, warning
):
    monkeypatch.setenv(name, value)
    async with Rig() as rig:
        [engine] = (await rig.start(1)).engines
        await rig.post(chat(), headers={"traceparent": TRACEPARENT})
    assert (engine.received[0].headers["traceparent"], collector.spans) == (TRACEPARENT, [])
    assert warning in caplog.text if warning else "Tracing" not in caplog.text


@pytest.mark.parametrize("is_asked_for", [False, True])
async def test_the_extra_is_imported_only_if_asked_for_and_may_be_missing(
    rig, tmp_path, is_asked_for
):
    (tmp_path / "opentelemetry.py").write_text("print('imported', flush=True)\nraise ImportError")
    exporter = "console" if is_asked_for else ""
    server = await start_process(rig, PYTHONPATH=str(tmp_path), OTEL_TRACES_EXPORTER=exporter)
    assert (await rig.post(chat())).status == 200
    assert ("imported" in server.output) == is_asked_for
    assert server.output.count("pip install 'limpet[otel]'") == is_asked_for


async def test_grpc_is_the_default_and_sigterm_flushes(rig):
    # In a process of its own: gRPC's threads would make this one unsafe to fork.
    port = free_port()
    receiver = await asyncio.create_subprocess_exec(
        sys.executable, Path(__file__).with_name("grpc_collector.py"), str(port), stdout=PIPE
    )
    rig.push_async_callback(receiver.wait)
    rig.callback(receiver.kill)
    assert await receiver.stdout.readline() == b"ready\n"
    server = await start_process(
        rig,
        OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{port}",
        OTEL_BSP_SCHEDULE_DELAY="600000",
    )
    await rig.post(chat(), headers={"traceparent": TRACEPARENT})
    assert await asyncio.to_thread(server.stop) == 0
    assert await asyncio.wait_for(receiver.stdout.readline(), PATIENCE) == f"{TRACE}\n".encode()


@pytest.mark.parametrize(("protocol", "hangs"), [("grpc", True), ("http/protobuf", False)])
async def test_a_broken_collector_holds_up_nothing_and_is_reported_once(rig, protocol, hangs):
    broken = rig.enter_context(socket.socket())
    broken.bind(("127.0.0.1", 0))
    if hangs:
        broken.listen()
    server = await start_process(
        rig,
        OTEL_EXPORTER_OTLP_ENDPOINT=f"http://127.0.0.1:{broken.getsockname()[1]}",
        OTEL_EXPORTER_OTLP_PROTOCOL=protocol,
        OTEL_EXPORTER_OTLP_TIMEOUT="600" if hangs else "0.01",
        OTEL_BSP_MAX_QUEUE_SIZE="2",
        OTEL_BSP_MAX_EXPORT_BATCH_SIZE="1",
    )
    for _ in range(30):
        assert (await rig.post(chat())).status == 200
    assert await asyncio.to_thread(server.stop) == 0
    assert 1 <= server.output.count("OpenTelemetry: ") <= 2  # the exporter, and its full queue
    assert not hangs or "The last spans are lost" in server.output


@pytest.mark.parametrize(
    ("parents", "state"),
    [
        (["broken"], "a=1"),
        ([], "a=1"),
        ([TRACEPARENT, TRACEPARENT], "a=1"),
        ([TRACEPARENT], "not a list"),
    ],
)
async def test_a_state_that_is_invalid_or_has_no_valid_parent_is_dropped(collector, parents, state):
    async with Rig() as rig:
        [engine] = (await rig.start(1)).engines
        sent = [*(("traceparent", each) for each in parents), ("tracestate", state)]
        await rig.post(chat(), headers=sent)
    [span], passed = collector.spans, engine.received[0].headers
    assert passed.getall("traceparent") == [
        f"00-{span.trace_id.hex()}-{span.span_id.hex()}-{passed['traceparent'][-2:]}"
    ]
    assert (span.trace_id.hex() == TRACE) == (parents == [TRACEPARENT])
    assert "tracestate" not in passed
