"""Records an OpenTelemetry span for each request, with facts about it and never its content."""

import time
from http import HTTPMethod

from multidict import CIMultiDict
from opentelemetry import propagate
from opentelemetry.propagators.textmap import Getter
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context

from ..scheduler.record import Observer, Request, RetryCause

_LONGEST_TEXT = 200
_OPERATIONS = {
    "/v1/chat/completions": "chat",
    "/v1/responses": "chat",
    "/v1/messages": "chat",
    "/v1/completions": "text_completion",
    "/v1/embeddings": "embeddings",
}

_Attributes = dict[str, str | float | bool]


class Tracing(Observer):
    """Makes each request's span a child of the client's, and the parent of the engine's."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._spans: dict[Request, Span] = {}

    def on_attempt(self, request: Request) -> None:
        span = self._span_of(request)
        span.add_event("limpet.attempt", _placement(request))
        # If the client's `traceparent` was invalid, the span began a new trace, and the W3C's rules
        # say to drop its `tracestate`. So remove that header: `inject` puts a valid one back.
        is_w3c = "tracestate" in propagate.get_global_textmap().fields
        request.added_headers = {"tracestate": ""} if is_w3c else {}
        propagate.inject(request.added_headers, set_span_in_context(span))

    def on_retry(self, request: Request, cause: RetryCause) -> None:
        attributes = {"limpet.engine": request.engine, "limpet.retry.cause": cause}
        self._span_of(request).add_event("limpet.retry", attributes)

    def on_finish(self, request: Request) -> None:
        span = self._span_of(request)
        if span.is_recording():
            span.set_attributes(_request(request))
            span.set_attributes(_placement(request))
            span.set_attributes(_outcome(request))
            if request.status >= 500:  # To OpenTelemetry, a 4xx is not the server's error.
                span.set_attribute("error.type", str(request.status))
                span.set_status(StatusCode.ERROR)
        self._spans.pop(request).end()

    def _span_of(self, request: Request) -> Span:
        """Starts the span when it is first needed, dated back to the request's arrival."""
        request = request.whole or request
        if request not in self._spans:
            is_standard = request.method in HTTPMethod.__members__
            self._spans[request] = self._tracer.start_span(
                f"{request.method if is_standard else 'HTTP'} {request.route}",
                propagate.extract(request.headers, getter=_HeaderGetter()),
                SpanKind.SERVER,
                attributes={
                    "http.request.method": request.method if is_standard else "_OTHER",
                    "http.route": request.route,
                    "url.path": request.route,  # The real path may hold a stored response's id.
                    "url.scheme": request.scheme,
                },
                start_time=time.time_ns() - int(request.age * 1e9),
            )
        return self._spans[request]


class _HeaderGetter(Getter[CIMultiDict[str]]):
    """Gives propagators every line of a repeated header, which `tracestate` may be."""

    def get(self, carrier: CIMultiDict[str], key: str) -> list[str] | None:
        lines = carrier.getall(key, None)
        if key == "traceparent" and lines and len(lines) > 1:
            return None  # The W3C's rules make a repeated `traceparent` invalid.
        return lines

    def keys(self, carrier: CIMultiDict[str]) -> list[str]:
        return list(carrier)


def _request(request: Request) -> _Attributes:
    attributes: _Attributes = {
        "limpet.request.id": _bounded(request.id),
        "limpet.client": request.client.name,
        "limpet.priority": request.priority.value,
    }
    if operation := _OPERATIONS.get(request.route):
        attributes["gen_ai.operation.name"] = operation
    if hints := request.hints:
        attributes["gen_ai.request.stream"] = hints.is_streamed
        if hints.model:
            attributes["gen_ai.request.model"] = _bounded(hints.model)
    return attributes


def _placement(request: Request) -> _Attributes:
    if not request.engine:
        return {}
    return {"limpet.engine": request.engine, "limpet.reason": str(request.reason)}


def _outcome(request: Request) -> _Attributes:
    attributes: _Attributes = {
        "http.response.status_code": request.status,
        "limpet.queued_seconds": request.queued_for,
    }
    if request.first_byte_after is not None:
        attributes["limpet.first_byte_seconds"] = request.first_byte_after
    if usage := request.usage:
        attributes["gen_ai.usage.input_tokens"] = usage.prompt
        attributes["gen_ai.usage.cache_read.input_tokens"] = usage.cached
        attributes["gen_ai.usage.output_tokens"] = usage.output
    return attributes


def _bounded(text: str) -> str:
    """Cuts a client's text short and makes it valid UTF-8, since OTLP can carry nothing else."""
    return text[:_LONGEST_TEXT].encode(errors="replace").decode()
