"""The files of the status page. They hold no data, so they need no key."""

from importlib.resources import files

from aiohttp import web

_FILES = {
    "/status": ("index.html", "text/html"),
    "/status/icon.svg": ("icon.svg", "image/svg+xml"),
    "/status/style.css": ("style.css", "text/css"),
    "/status/poll.js": ("poll.js", "text/javascript"),
    "/status/elements.js": ("elements.js", "text/javascript"),
    "/status/charts.js": ("charts.js", "text/javascript"),
    "/status/show.js": ("show.js", "text/javascript"),
}
# Relative, as is every URL in the page, so that a proxy may put the router under a prefix.
_REDIRECTS = {"/": "status", "/status/": "../status"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}

PAGE_PATHS = frozenset(_FILES | _REDIRECTS)


class StatusPage:
    """Serves the page's files from memory."""

    def __init__(self) -> None:
        folder = files(__package__) / "page"
        self._bodies = {name: (folder / name).read_bytes() for name, _ in _FILES.values()}

    def answer(self, path: str) -> web.Response:
        if path in _REDIRECTS:
            return web.Response(status=302, headers={"Location": _REDIRECTS[path]})
        name, kind = _FILES[path]
        body = self._bodies[name]
        return web.Response(body=body, content_type=kind, charset="utf-8", headers=_HEADERS)
