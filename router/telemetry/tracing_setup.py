"""Sets up OpenTelemetry from the standard `OTEL_*` variables, and imports it only if they ask."""

import asyncio
import logging
import os
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from importlib.metadata import entry_points
from threading import Thread
from typing import TYPE_CHECKING, Any

from ..scheduler.record import Observer

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider

log = logging.getLogger(__name__)

_OTLP_EXPORTERS = {"grpc": "otlp_proto_grpc", "http/protobuf": "otlp_proto_http"}
_FLUSH_TIMEOUT = 3.0  # seconds
_QUIET_FOR = 60.0  # seconds between two warnings from one part of the SDK


@asynccontextmanager
async def tracing_from_environment() -> AsyncIterator[Observer | None]:
    """Yields None if tracing is off or cannot start, and flushes the spans at the end.

    A platform may set these variables for every process, so no fault in them stops the router.
    """
    exporters = _wanted_exporters()
    if not exporters:
        yield None
        return
    with _throttled_sdk_log():
        started = _start(exporters)
        if not started:
            yield None
            return
        tracing, provider = started
        try:
            yield tracing
        finally:
            await _flush(provider)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _otlp_variable(name: str) -> str:
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _variable(f"OTEL_EXPORTER_OTLP_{name}")


def _wanted_exporters() -> set[str]:
    if _variable("OTEL_SDK_DISABLED").lower() == "true":
        return set()
    listed = _variable("OTEL_TRACES_EXPORTER") or ("otlp" if _otlp_variable("ENDPOINT") else "")
    return set(listed.lower().replace(",", " ").split()) - {"none"}


def _start(exporters: set[str]) -> "tuple[Observer, TracerProvider] | None":
    try:
        from .tracing import Tracing

        provider = _make_provider(exporters)
    except ImportError:
        log.warning("Tracing is off: the OTEL_* variables need `pip install 'limpet[otel]'`")
    except Exception as error:  # The SDK and its plug-ins may raise any type of error.
        log.warning("Tracing is off: the OTEL_* variables cannot be used: %s", error)
    else:
        log.info("Tracing is on, with exporter %s", ", ".join(sorted(exporters)))
        return Tracing(provider.get_tracer("limpet")), provider
    return None


def _make_provider(exporters: set[str]) -> "TracerProvider":
    from opentelemetry.sdk.resources import SERVICE_NAME, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    resource = Resource.create()
    if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
        resource = resource.merge(Resource({SERVICE_NAME: "limpet"}))
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    for exporter_class in list(map(_exporter_class, exporters)):
        provider.add_span_processor(BatchSpanProcessor(exporter_class()))
    return provider


def _exporter_class(name: str) -> Any:
    """Finds an exporter as the SDK's own launcher does. The exporter reads its own variables."""
    if name == "otlp":
        protocol = _otlp_variable("PROTOCOL") or "grpc"
        if protocol not in _OTLP_EXPORTERS:
            raise ValueError(f"the OTLP protocol must be grpc or http/protobuf, not {protocol!r}")
        name = _OTLP_EXPORTERS[protocol]
    if name == _OTLP_EXPORTERS["grpc"]:
        # `limpet up` forks only to exec an engine, and gRPC's fork handlers can crash that child.
        os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    for entry_point in entry_points(group="opentelemetry_traces_exporter", name=name):
        return entry_point.load()
    if name in _OTLP_EXPORTERS.values():
        raise ImportError(name)  # The SDK is installed, but not the rest of `limpet[otel]`.
    raise ValueError(f"no exporter called {name!r} is installed")


async def _flush(provider: "TracerProvider") -> None:
    """Sends the last spans from a daemon thread, as the SDK waits 30 s for a hung collector."""
    flushing = Thread(target=provider.shutdown, daemon=True)
    flushing.start()
    await asyncio.to_thread(flushing.join, _FLUSH_TIMEOUT)
    if flushing.is_alive():
        log.warning("The last spans are lost: the collector did not take them in time")


class _SdkLog(logging.Handler):
    """Passes on one warning a minute from each part of the SDK, which warns at every failure."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._quiet_until: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        now = time.monotonic()
        if now < self._quiet_until.get(record.name, 0):
            return
        self._quiet_until[record.name] = now + _QUIET_FOR
        if record.name.startswith(("opentelemetry.exporter", "opentelemetry.sdk")):
            log.warning("OpenTelemetry: %s", record.getMessage())
        else:  # Other parts quote malformed headers, which may hold a client's text or a key.
            log.warning("OpenTelemetry: %s", str(record.msg).replace("%s", "..."))


@contextmanager
def _throttled_sdk_log() -> Iterator[None]:
    sdk_log = logging.getLogger("opentelemetry")
    handler = _SdkLog()
    propagated = sdk_log.propagate
    sdk_log.propagate = False
    sdk_log.addHandler(handler)
    try:
        yield
    finally:
        sdk_log.removeHandler(handler)
        sdk_log.propagate = propagated
