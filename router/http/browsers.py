"""Keeps web pages away from a router that asks for no key.

Such a router trusts whoever can reach it, and a page that its operator opens can. The page may
post across sites, which CORS does not prevent, or point its own name at the router's address
(DNS rebinding), after which the browser lets it read the replies too.
"""

from collections.abc import Collection
from ipaddress import ip_address

from aiohttp import web
from yarl import URL

from .errors import Refusal


def refuse_foreign_pages(request: web.BaseRequest, allowed_origins: Collection[str]) -> None:
    if "*" in allowed_origins or not _is_from_a_browser(request):
        return
    own = f"{request.scheme}://{request.host}".lower()
    if own not in allowed_origins and not _cannot_be_rebound(URL(own).host or ""):
        raise _refusal("A browser must call this router localhost, or by its IP address")
    origin = request.headers.get("origin", own)
    if request.method not in ("GET", "HEAD") and origin != own and origin not in allowed_origins:
        raise _refusal("A page from another origin may not post to this router")


def _is_from_a_browser(request: web.BaseRequest) -> bool:
    given = request.headers
    return "origin" in given or "sec-fetch-site" in given or "Gecko" in given.get("user-agent", "")


def _cannot_be_rebound(host: str) -> bool:
    try:
        return host == "localhost" or bool(ip_address(host))
    except ValueError:
        return False


def _refusal(rule: str) -> Refusal:
    message = f"{rule}, since it asks for no key. Set --api-key, or use --allowed-origins."
    return Refusal(403, "origin_not_allowed", message)
