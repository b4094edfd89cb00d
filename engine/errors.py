"""The engine's errors, each with a message for its operator or for a client."""


class StartupError(Exception):
    """The engine cannot start. The message is one line that names the cause."""


class RequestError(Exception):
    """A request cannot be served as it was sent. The message is for the client."""

    def __init__(
        self, message: str, *, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status


class MediaError(Exception):
    """A file cannot be used. Requests may share a file, so each adds its own place with `at`."""

    def at(self, param: str, kind: str) -> RequestError:
        return RequestError(f"{param}: {self}", param=param, code=f"invalid_{kind}")


class AnswerError(Exception):
    """An answer cannot go on. The message is for the client."""


def unsupported(param: str, cause: str) -> RequestError:
    """For a field that could change the answer, and that the engine cannot honour."""
    return RequestError(f"{param}: {cause}", param=param, code="unsupported_parameter")


def one_line(error: BaseException) -> str:
    """A library's exception, which may run to paragraphs, cut down to fit in a message."""
    text = " ".join(str(error).split()) or type(error).__name__
    return text if len(text) <= 300 else text[:300] + "..."
