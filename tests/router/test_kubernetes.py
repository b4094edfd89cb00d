"""`k8s+http://`, against a stand-in for the API server."""

import asyncio
import json
import ssl

import pytest
import trustme
from aiohttp import web

from limpet.router.fleet import discovery as kubernetes
from tests.bodies import chat, image
from tests.ports import free_port
from tests.router.rig import placed
from tests.waiting import until


class ApiServer:
    """Serves each Service's pods, one slice for each, as `namespace/service`."""

    def __init__(self, folder):
        self.folder, self.slices, self.watches = folder, {}, {}
        self.status, self.hangs, self.lists = 200, False, 0
        self.service_ports = None  # Without these, reading a Service is forbidden.
        self.rotate("first")

    def rotate(self, token):
        self.token = token
        (self.folder / "token").write_text(token)

    def set(self, pod, engine, service="ours/eye", family="IPv4", **conditions):
        endpoint = {"addresses": [engine.host], "conditions": conditions}
        ports, name = [{"port": engine.port}], f"{pod}-{family}"
        self.slices.setdefault(service, {})[name] = slice_ = {
            "metadata": {"name": name},
            "addressType": family,
            "endpoints": [endpoint | {"targetRef": {"name": pod}}],
            "ports": ports,
        }
        self.tell(service, "MODIFIED", slice_)

    def delete(self, pod, service="ours/eye"):
        self.tell(service, "DELETED", self.slices[service].pop(f"{pod}-IPv4"))

    def tell(self, service, kind, thing):
        for queue, watched in self.watches.items():
            if watched == service:
                queue.put_nowait({"type": kind, "object": thing})

    def expire(self):
        self.tell("ours/eye", "ERROR", {"kind": "Status", "code": 410, "metadata": {}})

    async def handle(self, request):
        if request.headers["Authorization"] != f"Bearer {self.token}":
            return web.Response(status=401)
        if self.hangs:
            await asyncio.Event().wait()
        if self.status != 200:
            return web.Response(status=self.status)
        if request.path == "/api/v1/namespaces/ours/services/eye":
            status = 200 if self.service_ports else 403
            return web.json_response({"spec": {"ports": self.service_ports}}, status=status)
        name = request.query["labelSelector"].removeprefix("kubernetes.io/service-name=")
        service = f"{request.path.split('/')[5]}/{name}"
        slices = list(self.slices.get(service, {}).values())
        if "watch" not in request.query:
            self.lists += 1
            return web.json_response({"metadata": {"resourceVersion": "7"}, "items": slices})
        self.watches[queue := asyncio.Queue()] = service
        try:
            await (reply := web.StreamResponse()).prepare(request)
            while True:
                await reply.write(json.dumps(await queue.get()).encode() + b"\n")
        finally:
            del self.watches[queue]


@pytest.fixture
async def api(rig, tmp_path, monkeypatch):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.crt")
    (tmp_path / "namespace").write_text("ours")
    api, port = ApiServer(tmp_path), free_port()
    server = web.Server(api.handle, handler_cancellation=True)
    listener = await asyncio.get_running_loop().create_server(server, "127.0.0.1", port, ssl=tls)
    rig.callback(listener.close)
    monkeypatch.setattr(kubernetes, "ACCOUNT", tmp_path)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    monkeypatch.setenv("KUBERNETES_SERVICE_PORT", str(port))
    return api


async def start(rig, api, pods=2, services=("eye",), healthy=None):
    engines = [await rig.new_engine(f"eye-{number}") for number in range(pods)]
    for engine in engines:
        api.set(engine.name, engine, ready=True)
    addresses = [f"k8s+http://{service}:80" for service in services]
    rig.router = await rig.new_router(engine=addresses, healthy=healthy or pods)
    await until(lambda: len(api.watches) == len(services))
    return engines


def names(rig):
    return [engine.name for engine in rig.router.fleet.engines]


async def causes(rig):
    return " ".join((await (await rig.client.get("/status.json")).json())["causes"])


async def until_cause(rig, words):
    async def is_shown():
        return words in await causes(rig)

    await until(is_shown)


async def test_a_terminating_pod_finishes_its_requests_and_its_successor_has_its_homes(rig, api):
    async def homes():
        return [placed(await rig.post(chat(image(seed))))[0] for seed in range(12)]

    rig.engines = first, _ = await start(rig, api)
    await rig.show_that_images_repeat()
    before, release = await homes(), first.hold()
    running = rig.post_soon(chat(image(before.index("eye-0"))))
    await until(lambda: first.open_requests)
    api.set("eye-0", first, ready=True, terminating=True)  # as with publishNotReadyAddresses
    await until(lambda: names(rig) == ["eye-1"])
    assert placed(await rig.post(chat(image(before.index("eye-0")))))[0] == "eye-1"
    release.set()
    assert (await running).status == 200

    api.set("eye-0", successor := await rig.new_engine("successor"), ready=False)
    api.set("eye-0", successor)
    await rig.until_healthy(2)
    after = await homes()
    del before[moved := before.index("eye-0")], after[moved]  # it follows its prompt for now
    assert after == before
    assert successor.received


@pytest.mark.parametrize("trouble", ["is down", "is slow", "has a new token"])
async def test_the_last_pods_stand_while_the_api_server_fails(rig, api, trouble):
    await start(rig, api)
    api.status, api.hangs = 503 if trouble == "is down" else 200, trouble == "is slow"
    api.token = "second" if trouble == "has a new token" else api.token
    api.expire()
    await until_cause(rig, "Cannot follow the pods of eye")
    api.delete("eye-1")
    assert (names(rig), (await rig.post(chat())).status) == (["eye-0", "eye-1"], 200)

    api.status, api.hangs = 200, False
    api.rotate("second")
    await until(lambda: names(rig) == ["eye-0"])
    assert await causes(rig) == ""


async def test_an_expired_watch_is_no_fault(rig, api, caplog):
    await start(rig, api)
    api.expire()
    await until(lambda: api.lists == 2)
    assert not caplog.records


async def test_missing_permission_names_the_role(rig, api, caplog):
    api.status = 403
    await rig.new_router(engine=["k8s+http://eye.theirs:8000"], healthy=0)
    role = "list and watch on endpointslices.discovery.k8s.io in the namespace theirs"
    await until_cause(rig, role)
    assert caplog.text.count(role) == 1


async def test_outside_a_pod_it_says_so(rig, monkeypatch):
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    await rig.new_router(engine=["k8s+http://eye:8000"], healthy=0)
    await until_cause(rig, "works only in a pod")


async def test_a_pod_is_one_engine_and_namesakes_are_two(rig, api):
    api.set("eye-0", await rig.new_engine("by IPv6"), family="IPv6")
    api.set("eye-0", await rig.new_engine("namesake"), "theirs/eye")
    await start(rig, api, 1, ("eye", "eye.theirs.svc.cluster.local"), healthy=2)
    assert names(rig) == ["eye-0", "eye-0.eye.theirs.svc.cluster.local:80"]
    replies = [await (await rig.post(chat(image(seed)))).json() for seed in range(20)]
    assert {reply["engine"] for reply in replies} == {"eye-0", "namesake"}


async def test_requests_wait_while_a_models_only_pod_is_replaced(rig, api):
    api.set("ear-0", await rig.new_engine("ear-0", models=["other"]), "ours/ear")
    await start(rig, api, 1, ("eye", "ear"), healthy=2)
    api.delete("eye-0")
    await until(lambda: names(rig) == ["ear-0"])
    waiting = rig.post_soon(chat(model="m"))
    await rig.until_metric("limpet_queued_requests", 1)
    api.set("eye-0", await rig.new_engine("successor"))
    assert await (await waiting).json() == {"engine": "successor"}


async def with_several_ports(rig, api):
    """As production-stack's Service: port 80 leads to the engine, beside two other ports."""
    api.set("eye-0", engine := await rig.new_engine("eye-0"))
    ports = [{"name": "zmq", "port": free_port()}, {"name": "service-port", "port": engine.port}]
    api.slices["ours/eye"]["eye-0-IPv4"]["ports"] = ports
    api.service_ports = [{"name": "zmq", "port": 55555}, {"name": "service-port", "port": 80}]
    return engine, ports


@pytest.mark.parametrize("given", ["its name", "the Service's", "the pods'", "an unlisted one"])
async def test_the_port_is_found_among_several(rig, api, given):
    engine, ports = await with_several_ports(rig, api)
    if given != "the Service's":
        api.service_ports = None  # These need no permission to read the Service.
    if given == "an unlisted one":
        ports[1]["port"] = free_port()
    port = {"its name": "service-port", "the Service's": 80}.get(given, engine.port)
    rig.router = await rig.new_router(engine=[f"k8s+http://eye:{port}/v1"], healthy=1)
    assert await (await rig.post(chat())).json() == {"engine": "eye-0"}
    assert (names(rig), await causes(rig)) == (["eye-0"], "")


async def test_two_named_ports_of_a_pod_are_two_engines(rig, api):
    _, ports = await with_several_ports(rig, api)
    ports[0]["port"] = (await rig.new_engine("second")).port
    addresses = ["k8s+http://eye:service-port", "k8s+http://eye:zmq"]
    rig.router = await rig.new_router(engine=addresses, healthy=2)
    assert sorted(names(rig)) == ["eye-0", "eye-0.eye:zmq"]


@pytest.mark.parametrize("given", ["name", "number", "number, with no permission"])
async def test_a_port_that_cannot_be_told_is_reported_with_those_that_there_are(
    rig, api, caplog, given
):
    engine, ports = await with_several_ports(rig, api)
    if "permission" in given:
        api.service_ports = None
    port = "web" if given == "name" else free_port()
    rig.router = await rig.new_router(engine=[f"k8s+http://eye:{port}"], healthy=0)
    await until(lambda: api.lists > 2)
    there_are = f"service-port ({engine.port}), zmq ({ports[0]['port']})"
    assert there_are in await causes(rig)
    assert ("get on services" in await causes(rig)) == ("permission" in given)
    assert (names(rig), caplog.text.count(there_are)) == ([], 1)
