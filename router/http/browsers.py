"""Decides which web pages may call the router: CORS, and a guard for a router with no key.

A router with no key trusts whoever can reach it, which includes any page that its operator opens.
Such a page may post across sites, which CORS does not prevent, or point its own host name at the
router's address (DNS rebinding), after which the browser lets it read the replies too.

The built-in engine has the same rules, in `engine/api/browsers.py`.
"""

import re
from collections.abc import Collection
from ipaddress import ip_address

from aiohttp import web

from .errors import Refusal

# These headers identify a browser. They are removed before a browser's request is forwarded, since
# an engine with no key does not know the router's allowed origins and would refuse it.
BROWSER_MARKS = frozenset({"origin", "sec-fetch-site", "user-agent", "priority"})

_READS = ("GET", "HEAD")
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/\s*]+")
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::[0-9]*)?", re.ASCII)


def refuse_foreign_pages(request: web.BaseRequest, allowed_origins: Collection[str]) -> None:
    if not is_from_a_browser(request):
        return
    if "*" in allowed_origins or request.headers.get("origin") in allowed_origins:
        return
    name = _host_in(request.host)
    if not (_cannot_be_rebound(name) or name in _hosts_of(allowed_origins)):
        raise _refusal("a browser must call it localhost, or by its IP address")
    if _is_from_another_origin(request):
        raise _refusal("a page from another origin may not call it")


def is_from_a_browser(request: web.BaseRequest) -> bool:
    """Looks for headers that a page cannot remove, and that other programs do not send."""
    given = request.headers
    if "origin" in given or "sec-fetch-site" in given:
        return True
    # Only a GET or HEAD over plain HTTP lacks both headers. Every browser's User-Agent has "Gecko".
    # Firefox lets a page replace it, but still sends Priority and Accept-Language.
    return request.method in _READS and (
        "Gecko" in given.get("user-agent", "")
        or ("priority" in given and "accept-language" in given)
    )


def _is_from_another_origin(request: web.BaseRequest) -> bool:
    given = request.headers
    if request.method in _READS and given.get("sec-fetch-dest") == "document":
        return False  # Someone has followed a link, and its page cannot see the reply.
    # Prefer Sec-Fetch-Site, which stays right even if a proxy has changed the scheme or Host.
    if (site := given.get("sec-fetch-site")) not in (None, "none"):
        return site != "same-origin"
    own = f"{request.scheme}://{request.host}".lower()
    return given.get("origin", own) != own


def _host_in(authority: str) -> str:
    """The host in `host:port`, or an empty string if that is malformed."""
    match = _AUTHORITY.fullmatch(authority.lower())
    return (match[1] or match[2]) if match else ""


def _hosts_of(origins: Collection[str]) -> set[str]:
    """The origins' host names. Only the name matters, since rebinding needs control of it."""
    parts = (origin.partition("://") for origin in origins)
    return {_host_in(rest) for scheme, _, rest in parts if scheme in ("http", "https")} - {""}


def _cannot_be_rebound(host: str) -> bool:
    try:
        ip_address(host)
    except ValueError:
        return host.removesuffix(".").rpartition(".")[2] == "localhost"
    return True


def _refusal(rule: str) -> Refusal:
    message = (
        f"This router asks for no key, so {rule}. "
        "Add the page's origin to --allowed-origins, or set --api-key."
    )
    return Refusal(403, "origin_not_allowed", message)


def check_origin(text: str) -> str:
    if not _ORIGIN.fullmatch(origin := text.lower().removesuffix("/")):
        raise ValueError("expected an origin such as https://app.example.com, or *")
    return origin


def is_preflight(request: web.BaseRequest) -> bool:
    return request.method == "OPTIONS" and "access-control-request-method" in request.headers


def permissions(request: web.BaseRequest, allowed: Collection[str]) -> dict[str, str]:
    """The CORS headers for a reply to this request. Only an allowed origin gets access."""
    origin = request.headers.get("origin")
    granted = {"Vary": "Origin"}
    if origin and (origin in allowed or "*" in allowed):
        granted["Access-Control-Allow-Origin"] = origin if origin in allowed else "*"
        granted["Access-Control-Expose-Headers"] = "*"
        if is_preflight(request):
            asked = request.headers.get("access-control-request-headers", "")
            granted["Access-Control-Allow-Headers"] = asked
            granted["Access-Control-Allow-Methods"] = "GET, POST, DELETE"
            granted["Access-Control-Max-Age"] = "600"
    return granted
