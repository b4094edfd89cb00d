"""`limpet route`, with a bug for each check of a router to find."""

import logging
import os

from aiohttp import web

from limpet.cli.main import main
from limpet.router.server.handler import RequestHandler

handle = RequestHandler.handle
leaked = []


async def handle_badly(self, request):
    proxy = self._proxy
    if request.path == "/health":
        return web.Response(status=503)
    if request.headers.get("x-request-id") == "200":
        leaked.extend(os.open(os.devnull, os.O_RDONLY) for _ in range(100))
        leaked.append(b"x" * 200 * 2**20)
        proxy.budget.held += 1
        proxy.fleet.engines[0].in_flight += 1
        logging.getLogger("limpet").error("A bug", stack_info=True)
    if request.headers.get("x-request-id") == "201":
        error = {"message": "Refused, and never counted.", "code": "whim"}
        return web.json_response({"error": error}, status=503)
    return await handle(self, request)


if __name__ == "__main__":
    RequestHandler.handle = handle_badly
    main()
