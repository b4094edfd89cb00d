"""Turns the pages of PDFs into pictures, with the `pdf` extra."""

import asyncio
import multiprocessing
import os
import signal
import threading
from base64 import b64encode
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from importlib.util import find_spec
from io import BytesIO
from math import sqrt
from typing import Any, NamedTuple

from xxhash import xxh3_64_intdigest

from limpet.router.media.sizes import size_of_image
from limpet.tools.cores import usable_cores

DPI = 150
USUAL_PAGE = size_of_image(17 * DPI // 2, 11 * DPI)  # US Letter, which is near enough to A4
_POINTS_PER_INCH = 72
_MOST_PIXELS = 4_500_000  # which an A3 page just fits
_JPEG_QUALITY = 90
_BYTES_KEPT = 256 * 2**20  # of pages that have been rendered
_MOST_PROCESSES = 8
_PAGE_TIMEOUT = 120  # seconds
_DOCUMENTS_KEPT = 2  # open, in each process


class PdfError(Exception):
    """A PDF cannot be used. Its text goes on from the file's name."""


class Page(NamedTuple):
    """One page of a PDF. It can be sent to another process."""

    document: int  # the key of the PDF's bytes
    number: int  # from 1
    read: Callable[[], bytes]  # gives those bytes, or raises BadLine

    @property
    def key(self) -> int:
        """Goes into the ids of stored results, so it must never change between releases."""
        return xxh3_64_intdigest(b"page %d" % self.number, seed=self.document)


def count_pages(content: bytes) -> int:
    """Raises PdfError."""
    with _open(content) as document:
        return len(document)


class PageRenderer:
    """Renders pages in other processes, and keeps the latest for the other lines that show them.

    PDFium cannot run in threads, and a page that crashes it must not end the job.
    """

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None
        self._rendering: dict[int, asyncio.Task[str]] = {}
        self._kept: OrderedDict[int, str] = OrderedDict()
        self._bytes_kept = 0
        self._second_try = asyncio.Lock()

    async def data_url(self, page: Page) -> str:
        """Raises PdfError, or the BadLine of the page's `read`."""
        key = page.key
        if key in self._kept:
            self._kept.move_to_end(key)
            return self._kept[key]
        if key not in self._rendering:
            self._rendering[key] = asyncio.create_task(self._render_and_keep(page))
        return await self._rendering[key]

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)
            self._pool = None

    async def _render_and_keep(self, page: Page) -> str:
        try:
            url = await self._render(page)
        finally:
            del self._rendering[page.key]
        self._kept[page.key] = url
        self._bytes_kept += len(url)
        while self._bytes_kept > _BYTES_KEPT:
            _, oldest = self._kept.popitem(last=False)
            self._bytes_kept -= len(oldest)
        return url

    async def _render(self, page: Page) -> str:
        pool = self._pool or _new_pool(min(len(usable_cores()), _MOST_PROCESSES))
        self._pool = pool
        try:
            return await asyncio.wrap_future(pool.submit(_render_page, page))
        except BrokenProcessPool:
            if self._pool is pool:
                self._pool = None
        # A process that dies fails every page of its pool. Only one that also fails alone is bad.
        async with self._second_try:
            alone = _new_pool(1)
            try:
                return await asyncio.wrap_future(alone.submit(_render_page, page))
            except BrokenProcessPool:
                raise PdfError(f"has a page, {page.number}, that stops the renderer") from None
            finally:
                alone.shutdown(wait=False)


def _new_pool(processes: int) -> ProcessPoolExecutor:
    # A forked process would inherit the lock on the output, and could hold it after a crash.
    context = multiprocessing.get_context("spawn")
    return ProcessPoolExecutor(processes, context, initializer=_follow_parent)


def _follow_parent() -> None:
    """Makes a rendering process leave Ctrl-C to the job, and end if the job is killed."""

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


# The documents that this rendering process has open, by key, with the latest last.
_documents: dict[int, Any] = {}


def _render_page(page: Page) -> str:
    import pypdfium2

    document = _documents.pop(page.document, None)
    if document is None:
        document = _open(page.read())
        document.init_forms()  # or what was typed into a form would be missing
    _documents[page.document] = document
    if len(_documents) > _DOCUMENTS_KEPT:
        _documents.pop(next(iter(_documents))).close()
    jpeg = BytesIO()
    signal.alarm(_PAGE_TIMEOUT)  # which ends this process, as nothing can interrupt PDFium
    try:
        sheet = document[page.number - 1]
        width, height = sheet.get_size()
        scale = min(DPI / _POINTS_PER_INCH, sqrt(_MOST_PIXELS / max(1, width * height)))
        sheet.render(scale=scale).to_pil().save(jpeg, "JPEG", quality=_JPEG_QUALITY)
        sheet.close()
    except (pypdfium2.PdfiumError, ValueError, OSError):
        raise PdfError(f"has a page, {page.number}, that cannot be rendered") from None
    finally:
        signal.alarm(0)
    return f"data:image/jpeg;base64,{b64encode(jpeg.getbuffer()).decode()}"


def _open(content: bytes) -> Any:
    if not (find_spec("pypdfium2") and find_spec("PIL")):
        raise PdfError("is a PDF, which needs Limpet's `pdf` extra: pip install '.[pdf]'")
    import pypdfium2

    try:
        return pypdfium2.PdfDocument(content)
    except pypdfium2.PdfiumError as error:
        if error.err_code == pypdfium2.raw.FPDF_ERR_PASSWORD:
            raise PdfError("needs a password. Save a copy without one") from None
        raise PdfError("is a PDF that is damaged, cut short or has no pages") from None
