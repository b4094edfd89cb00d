"""Asks a running router for its `/status.json`."""

import ssl
from typing import Annotated

import aiohttp
import click
import uvloop
from pydantic import AfterValidator, BaseModel, Field
from yarl import URL

from limpet.router.config.key import Key
from limpet.router.telemetry.status_schema import RouterStatus, decode_status

_TIMEOUT = 10  # seconds
_LONGEST_REPLY = 64 * 2**20


def base_url(text: str) -> str:
    """Returns a router's URL, even if the user pasted a client's base URL or the status page's."""
    try:
        url = URL(text if "://" in text else f"http://{text}")
    except ValueError:
        url = URL()
    if url.scheme not in ("http", "https") or not url.host or url.query_string or url.fragment:
        raise ValueError("give a URL such as http://127.0.0.1:8000")
    path = url.path.rstrip("/").removesuffix("/v1").removesuffix(".json").removesuffix("/status")
    return str(url.with_path(path))


class Target(BaseModel):
    """The router to ask, and the key to ask with."""

    router: Annotated[str, AfterValidator(base_url)] = Field(
        default="http://127.0.0.1:8000", description="The router's URL."
    )
    # This is a list, so that the router's own LIMPET_API_KEY, with several keys, works here too.
    api_key: list[Key] = Field(default=[], description="One of its API keys, or its admin key.")

    @property
    def name(self) -> str:
        return str(URL(self.router).with_user(None))


def fetch_status(target: Target) -> tuple[RouterStatus, bytes]:
    """Returns the status, and the JSON as it came. Raises a ClickException of one line."""
    try:
        code, body = uvloop.run(_get(target))
    except (aiohttp.ClientError, TimeoutError, UnicodeError) as error:
        raise click.ClickException(f"{target.name} {explain_failure(error)}.") from None
    try:
        return decode_status(body), body
    except ValueError as error:
        problem = str(error) if code == 200 else _explain_refusal(code, target)
        raise click.ClickException(f"{target.name} {problem}.") from None


def explain_failure(error: Exception) -> str:
    """Says why a call to a router got no answer, in words that follow the router's name."""
    match error:
        case aiohttp.ClientConnectorCertificateError():
            cause = getattr(error.certificate_error, "verify_message", "it is invalid")
            advice = "To trust its authority, name that in SSL_CERT_FILE"
            return f"has an untrusted certificate ({cause}). {advice}"
        case aiohttp.ClientSSLError():
            return "does not speak TLS. Try http://"
        case TimeoutError():
            return f"did not answer within {_TIMEOUT} s"
        case aiohttp.ClientConnectorError() | aiohttp.InvalidURL() | UnicodeError():
            return "cannot be reached. Start a router there, or name another with --router"
    return "gave no HTTP answer. It is not Limpet, or it wants https://"


def _explain_refusal(code: int, target: Target) -> str:
    if code == 401 and target.api_key:
        return "refused the key"
    if code == 401:
        return "wants a key. Set LIMPET_API_KEY, or give --api-key"
    return f"does not answer as a Limpet router: /status.json gave HTTP {code}"


async def _get(target: Target) -> tuple[int, bytes]:
    headers = {"x-api-key": target.api_key[0].get_secret_value()} if target.api_key else {}
    async with (
        aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=_TIMEOUT)) as session,
        session.get(
            URL(target.router) / "status.json",
            headers=headers,
            allow_redirects=False,  # A redirect could carry the key to another server.
            ssl=ssl.create_default_context(),
        ) as reply,
    ):
        body = bytearray()
        while len(body) <= _LONGEST_REPLY and (piece := await reply.content.readany()):
            body += piece
        return reply.status, bytes(body)
