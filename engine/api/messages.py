"""The `messages` of a chat request: what is accepted, and what it means."""

from typing import Any

from pydantic import BaseModel, field_validator

from ..errors import RequestError
from ..records import ImageRef, Message

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class ImageUrl(BaseModel):
    url: str | None = None


class ContentPart(BaseModel):
    type: str | None = None
    text: str | None = None
    image_url: ImageUrl | None = None

    @field_validator("image_url", mode="before")
    @classmethod
    def _accept_bare_url(cls, value: object) -> object:
        return {"url": value} if isinstance(value, str) else value

    def to_part(self, param: str) -> str | ImageRef:
        kind = self.type or ("image_url" if self.image_url else "text")
        if kind == "text":
            if self.text is None:
                raise RequestError(f"{param}: a text part needs `text`", param=param)
            return self.text
        if kind == "image_url":
            if not (self.image_url and self.image_url.url):
                raise RequestError(
                    f"{param}: an image part needs `image_url.url`; a `uuid` is not enough",
                    param=param,
                )
            return ImageRef(self.image_url.url, param)
        raise RequestError(
            f"{param}: parts of type {kind[:40]!r} are not supported, only text and image_url",
            param=param,
        )


class ChatMessage(BaseModel):
    role: str
    content: list[ContentPart] | None = None
    tool_calls: list[Any] | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _accept_bare_text(cls, content: object) -> object:
        parts = [content] if isinstance(content, str) else content
        if not isinstance(parts, list):
            return parts
        return [{"text": part} if isinstance(part, str) else part for part in parts]

    def to_message(self, param: str) -> Message:
        if self.tool_calls or self.role in ("tool", "function"):
            raise RequestError(f"{param}: this engine does not support tool calls", param=param)
        if self.role not in _ROLES:
            raise RequestError(f"{param}: the role must be one of {', '.join(_ROLES)}", param=param)
        if not self.content:
            raise RequestError(f"{param}: the message has no content", param=param)
        parts = (part.to_part(f"{param}.content[{i}]") for i, part in enumerate(self.content))
        return Message(_ROLES[self.role], tuple(parts))
