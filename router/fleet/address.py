"""Reads an engine's address as people write it."""

from base64 import b64encode
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from yarl import URL


class EngineAddress(BaseModel):
    """Where an engine listens, and the name that decides which images it is home to."""

    model_config = ConfigDict(frozen=True, extra="forbid", arbitrary_types_allowed=True)

    url: URL = Field(repr=False)  # it may hold a password
    name: str = ""
    weight: float = Field(default=1, gt=0, le=1e6)

    @property
    def headers(self) -> dict[str, str]:
        """What every request to this engine carries, in place of a client's own."""
        headers = {"Host": self.url.host_port_subcomponent or ""}
        if self.url.user or self.url.password:
            login = f"{self.url.user or ''}:{self.url.password or ''}"
            headers["Authorization"] = f"Basic {b64encode(login.encode()).decode()}"
        return headers

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, given: Any) -> Any:
        """Accepts `URL[,name=NAME][,weight=W]`."""
        if isinstance(given, str):
            first, *options = given.split(",")
            given = {"url": first} | dict(option.partition("=")[::2] for option in options)
        if isinstance(given, dict) and "url" in given:
            url = _base_url(str(given["url"]))
            given = given | {"url": url, "name": given.get("name") or _default_name(url)}
        return given

    @field_validator("name")
    @classmethod
    def _fits_in_a_header(cls, name: str) -> str:
        if not (name.isascii() and name.isprintable()) or name != name.strip():
            raise ValueError("a name must be printable ASCII, with no space at either end")
        return name


def _base_url(text: str) -> URL:
    text = text.strip()
    try:
        url = URL(text if "://" in text else f"http://{text}")
    except ValueError:
        raise ValueError("expected a URL such as http://gpu1:8000") from None
    if url.scheme not in ("http", "https"):
        raise ValueError("an engine's URL must start with http:// or https://")
    if not url.host or " " in url.host or url.query_string or url.fragment:
        raise ValueError("expected a URL such as http://gpu1:8000")
    return url.with_path(url.path.rstrip("/").removesuffix("/v1"))


def _default_name(url: URL) -> str:
    return f"{url.host_subcomponent}:{url.port}{url.raw_path.rstrip('/')}"
