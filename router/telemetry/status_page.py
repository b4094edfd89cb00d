"""Loads the files of the status page. They hold no data, so anyone may fetch them with no key."""

from importlib.resources import files

from ..http.routes import PAGE_FILES
from ..messages import AdminReply

_CONTENT_TYPES = {
    "html": "text/html",
    "svg": "image/svg+xml",
    "css": "text/css",
    "js": "text/javascript",
}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
_HEADERS = (
    ("Content-Security-Policy", _POLICY),
    ("X-Content-Type-Options", "nosniff"),
    ("Cache-Control", "no-cache"),
)


def load_page() -> dict[str, AdminReply]:
    """Returns the reply for each of `PAGE_PATHS`."""
    replies = {f"/status/{name}": _file(name) for name in PAGE_FILES}
    replies["/status"] = _file("index.html")
    # Like every URL in the page, these are relative, so a proxy may put the router under a prefix.
    for path, location in (("/", "status"), ("/status/", "../status")):
        replies[path] = AdminReply(b"", 302, "text/plain", (("Location", location),))
    return replies


def _file(name: str) -> AdminReply:
    body = (files(__package__) / "page" / name).read_bytes()
    content_type = _CONTENT_TYPES[name.rpartition(".")[2]]
    return AdminReply(body, 200, f"{content_type}; charset=utf-8", _HEADERS)
