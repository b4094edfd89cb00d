"""The ways in which a call to an engine fails."""

import os
import ssl
from enum import StrEnum

import aiohttp


class Symptom(StrEnum):
    """The way in which an engine is failing. The value is the text that operators see."""

    ERRORS = "it fails requests that other engines serve"
    CUTS = "it cuts its replies short"
    STALLS = "its streams stop part-way"
    TIMEOUTS = "its requests time out"
    SILENCE = "it has stopped working on requests"


class Unreachable(Exception):
    """No connection was made, so the engine never saw the request."""


class Died(Exception):
    """The engine had the request, and hung up or broke HTTP before its reply was whole."""


class Shortage(OSError):
    """The router's own host has no descriptor, port or memory for another connection."""


BROKEN = (Died, aiohttp.SocketTimeoutError)  # what reading a reply can raise


def describe(error: BaseException) -> str:
    """Describes an error safely. Its own text may hold a URL's password, or part of a reply."""
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({getattr(error, 'verify_message', None) or type(error).__name__})"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        return os.strerror(error.errno)
    return "its host name is not valid" if isinstance(error, UnicodeError) else type(error).__name__
