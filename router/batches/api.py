"""Answers `/v1/files` and `/v1/batches`, as the OpenAI SDK defines them.

It listens on a loopback port in the scheduler's process, and the data path passes these routes on
to it. So every worker sees the same files, and an upload is never held in memory.
"""

import logging
import secrets
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Annotated, Literal, TypeVar

import msgspec
from aiohttp import BodyPartReader, web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler
from msgspec import Meta, Struct

from ..clients.registry import ClientRegistry
from ..config.settings import MIB
from ..http.errors import Refusal, own_fault
from ..http.routes import INFERENCE_PATHS, route_for
from .records import BATCH_PREFIX, KEPT_FOR, Batch, File, new_id, now
from .store import BatchStore, Upload, check_file_size

log = logging.getLogger(__name__)

T = TypeVar("T")

_CLIENT = web.RequestKey("client", str)
_CHUNK = MIB
_LARGEST_JSON = 64 * 1024
_LARGEST_FIELDS = 16 * 1024  # all of an upload's form but its file
_LONGEST_FILENAME = 255
_NO_RETRY = {"x-should-retry": "false"}

_Lifetime = Annotated[int, Meta(ge=3600, le=KEPT_FOR)]
_Metadata = Annotated[
    dict[Annotated[str, Meta(max_length=64)], Annotated[str, Meta(max_length=512)]],
    Meta(max_length=16),
]


class _FileForm(Struct):
    """The fields of an upload, but for its file."""

    purpose: str
    kept_for: _Lifetime = msgspec.field(name="expires_after[seconds]", default=KEPT_FOR)


class _Expiry(Struct):
    """How long a batch's files are kept."""

    seconds: _Lifetime


class _NewBatch(Struct):
    """The body of a request that makes a batch."""

    input_file_id: str
    endpoint: str
    completion_window: Annotated[str, Meta(max_length=16)] = "24h"
    metadata: _Metadata | None = None
    output_expires_after: _Expiry | None = None


class _BatchPage(Struct):
    """Which part of the list of batches is wanted."""

    after: str = ""
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"


class _FilePage(_BatchPage):
    """Which part of the list of files is wanted."""

    limit: Annotated[int, Meta(ge=1, le=10_000)] = 10_000
    purpose: str | None = None


class BatchApi:
    """`on_change` is called when a batch has been made or cancelled."""

    def __init__(
        self,
        store: BatchStore,
        clients: ClientRegistry,
        engines_check_keys: Callable[[], bool],
        on_change: Callable[[], None],
    ) -> None:
        self._store = store
        self._clients = clients
        self._engines_check_keys = engines_check_keys
        self._on_change = on_change

    @asynccontextmanager
    async def listening(self) -> AsyncIterator[str]:
        """Yields its base URL, whose secret path keeps out all callers but the data path."""
        base = f"/{secrets.token_hex(16)}"
        app = web.Application(middlewares=[self._guard], client_max_size=_LARGEST_JSON)
        app.add_routes(
            [
                web.post(base + "/v1/files", self._upload),
                web.get(base + "/v1/files", self._list_files),
                web.get(base + "/v1/files/{id}", self._get_file),
                web.delete(base + "/v1/files/{id}", self._delete_file),
                web.get(base + "/v1/files/{id}/content", self._get_content),
                web.post(base + "/v1/batches", self._create_batch),
                web.get(base + "/v1/batches", self._list_batches),
                web.get(base + "/v1/batches/{id}", self._get_batch),
                web.post(base + "/v1/batches/{id}/cancel", self._cancel_batch),
            ]
        )
        # A handler is not cancelled when its client leaves, so no change is left half made.
        runner = web.AppRunner(app, access_log=None, auto_decompress=False, read_bufsize=_CHUNK)
        await runner.setup()
        try:
            await web.TCPSite(runner, "127.0.0.1", 0).start()
            yield f"http://127.0.0.1:{runner.addresses[0][1]}{base}"
        finally:
            await runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Finds out whose request it is, and words every failure as an OpenAI error."""
        try:
            request[_CLIENT] = self._clients.identify(request.headers).name
            await self._admit(request[_CLIENT])
            return await handler(request)
        except Refusal as error:
            refusal = error
        except web.HTTPClientError as error:
            code = error.reason.lower().replace(" ", "_")
            refusal = Refusal(error.status, code, f"The Batch API says: {error.reason}.")
        except (ConnectionError, HttpProcessingError, web.RequestPayloadError):
            refusal = Refusal(400, "broken_body", "The body is broken, or was cut short.")
        except OSError as error:
            log.warning("Cannot write to --batch-dir: %s", error.strerror)
            message = f"The router cannot store this: {error.strerror}. Nothing was changed."
            refusal = Refusal(507, "insufficient_storage", message, _NO_RETRY)
        except Exception as error:
            refusal = own_fault(error)
        return refusal.response()

    async def _admit(self, client: str) -> None:
        if not self._clients.requires_key and self._engines_check_keys():
            message = (
                "Only the engines check keys here, so the router cannot tell whose a file is. "
                "For the Batch API, give it --api-key and --engine-api-key."
            )
            raise Refusal(403, "router_has_no_key", message)
        if not self._clients.has_client(client):
            raise Refusal(403, "not_a_client", "The Batch API needs a client's key.")
        if not await self._store.open():
            message = f"The router cannot use its --batch-dir: {self._store.fault}."
            raise Refusal(503, "batch_dir_unavailable", message, {"Retry-After": "2"})

    async def _upload(self, request: web.Request) -> web.Response:
        if request.content_type != "multipart/form-data":
            raise _invalid("Send the file as multipart/form-data, with `file` and `purpose`.")
        length = request.content_length or 0
        check_file_size(length - _LARGEST_FIELDS)
        async with self._store.receiving(request[_CLIENT], length) as upload:
            try:
                filename, fields = await self._read_form(request, upload)
            except (ValueError, RuntimeError):
                raise _invalid("The form is broken, or was cut short.") from None
            form = _parse(fields, _FileForm)
            if filename is None or not upload.size:
                raise _invalid("The form's `file` is missing or empty.")
            return _json((await self._store.keep(upload, filename, form.kept_for)).document())

    async def _read_form(
        self, request: web.Request, upload: Upload
    ) -> tuple[str | None, dict[str, str]]:
        """Writes the file to `upload`, and returns its name and the form's other fields."""
        filename = None
        fields = {}
        room = _LARGEST_FIELDS
        async for part in await request.multipart():
            if not isinstance(part, BodyPartReader) or (part.name == "file" and filename):
                raise _invalid("The form must have one `file`.")
            if part.name == "file":
                # A name that is not UTF-8 could be neither stored nor shown.
                name = (part.filename or "upload").encode(errors="replace").decode()
                filename = name[:_LONGEST_FILENAME]
                while chunk := await part.read_chunk(_CHUNK):
                    await self._store.append(upload, chunk)
                continue
            value = b""
            while len(value) <= room and (chunk := await part.read_chunk()):
                value += chunk
            room -= len(value) + len(str(part.headers))
            if room < 0:
                raise _invalid(
                    "The form's other fields are too long. Name the file's field `file`."
                )
            fields[part.name or ""] = value.decode(errors="replace")
            if fields.get("purpose", "batch") != "batch":
                raise _invalid("`purpose` must be batch. Give other files inline, or by URL.")
        return filename, fields

    async def _list_files(self, request: web.Request) -> web.Response:
        page = _parse(_filled(request), _FilePage)
        files = self._store.files[request[_CLIENT]].values()
        return _listed((each for each in files if page.purpose in (None, each.purpose)), page)

    async def _get_file(self, request: web.Request) -> web.Response:
        return _json(self._file(request).document())

    async def _delete_file(self, request: web.Request) -> web.Response:
        await self._store.delete(file := self._file(request))
        return _json({"id": file.id, "object": "file", "deleted": True})

    async def _get_content(self, request: web.Request) -> web.StreamResponse:
        path = self._store.folder.contents_of(self._file(request).id)
        # With this type, a browser never takes a client's file for a page.
        return web.FileResponse(path, _CHUNK, headers={"Content-Type": "application/octet-stream"})

    async def _create_batch(self, request: web.Request) -> web.Response:
        try:
            asked = msgspec.json.decode(await request.read(), type=_NewBatch)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise _invalid(f"The body is not a batch: {error}") from None
        if route_for(asked.endpoint) not in INFERENCE_PATHS:
            raise _invalid("`endpoint` must be an inference route, such as /v1/chat/completions.")
        file = self._store.find_file(request[_CLIENT], asked.input_file_id)
        if file.purpose != "batch":
            raise _invalid("`input_file_id` names the output of a batch, and not an upload.")
        expiry = asked.output_expires_after
        batch = Batch(
            id=new_id(BATCH_PREFIX),
            client=file.client,
            endpoint=asked.endpoint,
            input_file_id=file.id,
            input_bytes=file.bytes,
            completion_window=asked.completion_window,
            metadata=asked.metadata,
            outputs_kept_for=expiry.seconds if expiry else KEPT_FOR,
            created_at=(created_at := now()),
            expires_at=created_at + KEPT_FOR,
        )
        await self._store.add(batch)
        self._on_change()
        return _json(batch.document())

    async def _list_batches(self, request: web.Request) -> web.Response:
        page = _parse(_filled(request), _BatchPage)
        return _listed(self._store.batches[request[_CLIENT]].values(), page)

    async def _get_batch(self, request: web.Request) -> web.Response:
        return _json(self._batch(request).document())

    async def _cancel_batch(self, request: web.Request) -> web.Response:
        batch = self._batch(request)
        await self._store.cancel(batch)
        self._on_change()
        if not batch.cancelling_at:
            message = f"The batch is already {batch.status}."
            raise Refusal(409, "batch_has_ended", message, _NO_RETRY)
        return _json(batch.document())

    def _file(self, request: web.Request) -> File:
        return self._store.find_file(request[_CLIENT], request.match_info["id"])

    def _batch(self, request: web.Request) -> Batch:
        return self._store.find_batch(request[_CLIENT], request.match_info["id"])


def _listed(records: Iterable[File | Batch], page: _BatchPage) -> web.Response:
    is_descending = page.order == "desc"
    rest = sorted(records, key=lambda each: each.id, reverse=is_descending)
    if page.after:
        is_later = page.after.__gt__ if is_descending else page.after.__lt__
        rest = [each for each in rest if is_later(each.id)]
    shown = rest[: page.limit]
    return _json(
        {
            "object": "list",
            "data": [each.document() for each in shown],
            "first_id": shown[0].id if shown else None,
            "last_id": shown[-1].id if shown else None,
            "has_more": len(rest) > page.limit,
        }
    )


def _filled(request: web.Request) -> dict[str, str]:
    """The query's parameters. Some clients write `after=` for one that they do not have."""
    return {name: value for name, value in request.query.items() if value}


def _parse(fields: dict[str, str], kind: type[T]) -> T:
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        raise _invalid(str(error)[:200]) from None


def _invalid(message: str) -> Refusal:
    return Refusal(400, "invalid_request", message)


def _json(document: object) -> web.Response:
    return web.Response(body=msgspec.json.encode(document), content_type="application/json")
