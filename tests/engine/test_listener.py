"""Clients that hold a connection and ask nothing must not keep the rest out."""

import os
import resource
import socket
from contextlib import AsyncExitStack, closing
from unittest.mock import patch

import aiohttp
import pytest
from aiohttp import web

from limpet.engine import server
from limpet.engine.api import connection, listener
from limpet.engine.settings import EngineSettings
from limpet.tools.up.ports import Reservation
from tests.cli.test_up_ports import can_take, is_refused, on_linux

CAPACITY = 4


@pytest.fixture
async def address():
    async def hello(_):
        return web.Response()

    app = web.Application()
    app.router.add_get("/{any}", hello)
    listening = socket.create_server(("127.0.0.1", 0))
    with patch.object(resource, "getrlimit", return_value=(2 * CAPACITY,) * 2):
        serving = listener.Listener(web.AppRunner(app), listening)
    async with serving:
        yield listening.getsockname()


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
def test_every_ipv6_address_takes_ipv4_too():
    with server._listen(EngineSettings(host="::", port=0)) as listening:
        with socket.create_connection(("127.0.0.1", listening.getsockname()[1])):
            accepted, (peer, *_) = listening.accept()
        accepted.close()
    assert peer == "::ffff:127.0.0.1"


async def test_only_half_of_the_connections_are_kept_alive_and_a_probe_always_is(address):
    async with AsyncExitStack() as stack:

        async def is_kept(path):
            http = await stack.enter_async_context(aiohttp.ClientSession())
            async with http.get("http://{}:{}/{}".format(*address, path)) as reply:
                return reply.headers.get("Connection") != "close"

        assert [await is_kept("other") for _ in range(8)] == [True] * 2 + [False] * 6
        assert await is_kept("health")


async def test_mute_clients_make_way_in_a_crowd(address, monkeypatch):
    monkeypatch.setattr(connection, "PATIENCE", 0.2)
    async with AsyncExitStack() as stack:
        for _ in range(CAPACITY):
            stack.enter_context(socket.create_connection(address))
        http = await stack.enter_async_context(aiohttp.ClientSession())
        async with http.get("http://{}:{}/other".format(*address)) as reply:
            assert reply.status == 200


@on_linux
async def test_clients_are_refused_once_it_ends_though_the_parent_holds_the_socket():
    with closing(Reservation(hand_over=True)) as reservation:
        inherited = socket.socket(fileno=os.dup(*reservation.descriptors))
        inherited.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        inherited.listen()
        async with listener.Listener(web.AppRunner(web.Application()), inherited):
            assert not is_refused(reservation.port)
        assert (can_take(reservation.port), is_refused(reservation.port)) == (False, True)
