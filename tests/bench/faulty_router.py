"""`limpet route`, with a bug for each check of a router to find."""

import logging
import os

from aiohttp import web

from limpet.cli.main import main
from limpet.router.datapath.handler import DataPath

handle = DataPath.handle
leaked = []


async def handle_badly(self, request):
    scheduler = self._scheduler
    if request.path == "/health":
        return web.Response(status=503)
    if request.headers.get("x-request-id") == "200":
        leaked.extend(os.open(os.devnull, os.O_RDONLY) for _ in range(100))
        leaked.append(b"x" * 200 * 2**20)
        scheduler.budget.held += 1
        scheduler.fleet.engines[0].in_flight += 1
        logging.getLogger("limpet").error("A bug", stack_info=True)
    if request.headers.get("x-request-id") == "201":
        error = {"message": "Refused, and never counted.", "code": "whim"}
        return web.json_response({"error": error}, status=503)
    return await handle(self, request)


if __name__ == "__main__":
    DataPath.handle = handle_badly
    main()
