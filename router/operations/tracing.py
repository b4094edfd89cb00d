"""One OpenTelemetry span for each request. It holds facts about the request, never its content."""

import time
from http import HTTPMethod

from aiohttp import web
from opentelemetry import propagate
from opentelemetry.propagators.textmap import Getter
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer, set_span_in_context

from ..forwarding.attempt import RetryCause
from ..forwarding.exchange import Exchange
from ..forwarding.observer import Observer

_SPAN = web.RequestKey("span", Span)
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

    def on_attempt(self, exchange: Exchange) -> None:
        span = self._span_of(exchange)
        span.add_event("limpet.attempt", _placement(exchange))
        exchange.added_headers = exchange.added_headers or {}
        propagate.inject(exchange.added_headers, set_span_in_context(span))

    def on_retry(self, exchange: Exchange, cause: RetryCause) -> None:
        attributes = {"limpet.engine": exchange.engine, "limpet.retry.cause": cause}
        self._span_of(exchange).add_event("limpet.retry", attributes)

    def on_finish(self, exchange: Exchange) -> None:
        span = self._span_of(exchange)
        if span.is_recording():
            span.set_attributes(_request(exchange))
            span.set_attributes(_placement(exchange))
            span.set_attributes(_outcome(exchange))
            if exchange.status >= 500:  # by the conventions, a 4xx is not the server's error
                span.set_attribute("error.type", str(exchange.status))
                span.set_status(StatusCode.ERROR)
        span.end()

    def _span_of(self, exchange: Exchange) -> Span:
        """Starts the span when it is first needed, dated back to the request's arrival."""
        request = exchange.request
        if _SPAN not in request:
            is_standard = request.method in HTTPMethod.__members__
            request[_SPAN] = self._tracer.start_span(
                f"{request.method if is_standard else 'HTTP'} {exchange.route}",
                propagate.extract(request, getter=_HeaderGetter()),
                SpanKind.SERVER,
                attributes={
                    "http.request.method": request.method if is_standard else "_OTHER",
                    "http.route": exchange.route,
                    "url.path": exchange.route,  # a stored response's id would unlock its content
                    "url.scheme": request.scheme,
                },
                start_time=time.time_ns() - int(exchange.age * 1e9),
            )
        return request[_SPAN]


class _HeaderGetter(Getter[web.BaseRequest]):
    """Gives propagators every line of a repeated header, which `tracestate` may be."""

    def get(self, carrier: web.BaseRequest, key: str) -> list[str] | None:
        return carrier.headers.getall(key, None)

    def keys(self, carrier: web.BaseRequest) -> list[str]:
        return list(carrier.headers)


def _request(exchange: Exchange) -> _Attributes:
    attributes: _Attributes = {
        "limpet.request.id": _bounded(exchange.id),
        "limpet.client": exchange.client.name,
        "limpet.priority": exchange.priority.value,
    }
    if operation := _OPERATIONS.get(exchange.route):
        attributes["gen_ai.operation.name"] = operation
    if hints := exchange.hints:
        attributes["gen_ai.request.stream"] = hints.is_streamed
        if hints.model:
            attributes["gen_ai.request.model"] = _bounded(hints.model)
    return attributes


def _placement(exchange: Exchange) -> _Attributes:
    if not exchange.engine:
        return {}
    return {"limpet.engine": exchange.engine, "limpet.reason": str(exchange.reason)}


def _outcome(exchange: Exchange) -> _Attributes:
    attributes: _Attributes = {
        "http.response.status_code": exchange.status,
        "limpet.queued_seconds": exchange.queued_for,
    }
    if exchange.first_byte_after is not None:
        attributes["limpet.first_byte_seconds"] = exchange.first_byte_after
    if usage := exchange.usage:
        attributes["gen_ai.usage.input_tokens"] = usage.prompt
        attributes["gen_ai.usage.cache_read.input_tokens"] = usage.cached
        attributes["gen_ai.usage.output_tokens"] = usage.output
    return attributes


def _bounded(text: str) -> str:
    """A client's text, cut short and made valid UTF-8, since OTLP can carry nothing else."""
    return text[:_LONGEST_TEXT].encode(errors="replace").decode()
