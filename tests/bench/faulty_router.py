"""`limpet route`, with a bug for each check of a router to find."""

import logging
import os

from aiohttp import web

from limpet.cli.main import main
from limpet.router.datapath.handler import DataPath
from limpet.router.server import Router
from limpet.tools import serving

handle = DataPath.handle
routers = []
leaked = []


class NotedRouter(Router):
    async def __aenter__(self):
        routers.append(self)
        return await super().__aenter__()


async def handle_badly(self, request):
    if request.path == "/health":
        return web.Response(status=503)
    if request.headers.get("x-request-id") == "200":
        leaked.extend(os.open(os.devnull, os.O_RDONLY) for _ in range(100))
        leaked.append(b"x" * 200 * 2**20)
        routers[0].changeover.scheduler.budget.held += 1
        routers[0].fleet.engines[0].in_flight += 1
        logging.getLogger("limpet").error("A bug", stack_info=True)
    if request.headers.get("x-request-id") == "201":
        error = {"message": "Refused, and never counted.", "code": "whim"}
        return web.json_response({"error": error}, status=503)
    return await handle(self, request)


if __name__ == "__main__":
    DataPath.handle = handle_badly
    serving.Router = NotedRouter
    main()
