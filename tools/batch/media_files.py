"""The files that lines name: which may be read, whether each fits its part, and their bytes."""

import mimetypes
import os
import re
import stat
from base64 import b64decode, b64encode
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize
from urllib.parse import unquote

from limpet.router.media.digest import digest_file
from limpet.router.media.sizes import Size, read_dimensions, size_of_file, size_of_image

from .errors import BadFile
from .file_types import PDF, UNKNOWN, FileType, Medium, is_cut_short, type_of
from .media_parts import FILE_URL, INLINE_PDF, Reference, local_file_in
from .pdf import Page, PageRenderer, PdfError, count_pages
from .source import LONGEST_LINE

# More pages than this would overflow the context of any model, after minutes of rendering.
_MOST_PAGES = 100
_FILE_URL_START = re.compile(r"\s*file:(//(localhost(?=/))?)?", re.IGNORECASE)
_PAGES = re.compile(r"#page=([^/.]*)\Z")
_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_INLINE = "its inline file"


class File(NamedTuple):
    """What a file held when it was first read."""

    key: int  # the same as the router gives the file when it comes inline
    size: int
    type: FileType
    guess: Size  # at its tokens, as the router would make it


@dataclass(frozen=True)
class _Folders:
    """Reads only regular files that, once all links are followed, lie in an allowed folder."""

    start: Path  # of a relative path
    allowed: tuple[str, ...]  # each ends with a slash

    def read(self, path: str) -> bytes:
        shown = _shown(path)
        if not self.allowed:
            raise _not_read_here(path)
        try:
            real = os.path.realpath(self._locate(path))
            if not f"{real}/".startswith(self.allowed):
                advice = "Allow its folder with --allowed-local-media-path"
                raise BadFile(f"{shown} is outside the input's folder. {advice}")
            # A FIFO must not block, and a link that has just been put there must not be followed.
            with open(os.open(real, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW), "rb") as file:
                about = os.fstat(file.fileno())
                if not (stat.S_ISREG(about.st_mode) and about.st_size):
                    raise BadFile(f"{shown} is empty, or not a regular file")
                if about.st_size > LONGEST_LINE:
                    raise BadFile(f"{shown} is over {LONGEST_LINE >> 20} MiB")
                return file.read()
        except OSError as error:
            raise BadFile(f"cannot read {shown}: {error.strerror}") from None
        except ValueError:
            raise BadFile(f"{shown} is neither a URL nor a path") from None

    def _locate(self, path: str) -> str:
        """macOS takes both of Unicode's spellings of an accent for one name, and Linux does not."""
        spellings = (path, normalize("NFC", path), normalize("NFD", path))
        places = [os.path.join(self.start, each) for each in spellings]
        return places[0] if path.isascii() else next(filter(os.path.lexists, places), places[0])

    def read_again(self, path: str, key: int) -> bytes:
        """Raises BadFile unless the very bytes that it would give have that key."""
        content = self.read(path)
        if digest_file(memoryview(content)) != key:
            raise BadFile(f"{_shown(path)} has changed since the job began")
        return content


class MediaFiles:
    """The only way to the files that lines name. Its methods raise BadFile.

    Without `reads_local_files`, as for a job that was uploaded, it never touches the disk, and it
    gives PDFium no document.
    """

    def __init__(
        self, folder: Path, also_allowed: Sequence[Path] = (), *, reads_local_files: bool = True
    ) -> None:
        self.doubts: dict[str, str] = {}  # why an engine may refuse each of these paths
        self._reads_local_files = reads_local_files
        allowed = (folder, *also_allowed) if reads_local_files else ()
        self._folders = _Folders(folder, tuple(os.path.join(f.resolve(), "") for f in allowed))
        self._files: dict[str, File] = {}  # by path
        self._page_counts: dict[int, int] = {}  # by a PDF's key
        self._renderer = PageRenderer()

    def check_allowed(self, body: dict[str, Any]) -> None:
        if not self._reads_local_files and (path := local_file_in(body)):
            raise _not_read_here(path)

    def find(self, reference: Reference) -> File | list[Page]:
        """The file that it names, or the pages if it names a PDF in place of a picture."""
        value = reference.value
        need = reference.need
        file = self._files.get(value)
        if file and file.type is not PDF and need in file.type.media and "#" not in value:
            return file  # as for nearly every line of a large job
        if inline := INLINE_PDF.match(value):
            return self._find_inline(value[inline.end() :], need)
        path, pages = _split(value)
        file = self.at(path)
        _check_fit(_shown(path), file.type, need)
        if file.type is PDF and need:
            read = partial(self._folders.read_again, path, file.key)
            return self._pages(_shown(path), file.key, read, pages)
        if pages is not None:
            raise BadFile(f"{_shown(path)} is not a PDF in a picture's place, so it takes no #page")
        return file

    def at(self, path: str) -> File:
        if path not in self._files:
            content = self._folders.read(path)
            kind = type_of(content)
            dimensions = read_dimensions(lambda _: content)
            guess = size_of_image(*dimensions) if dimensions else size_of_file(len(content))
            self._files[path] = File(digest_file(memoryview(content)), len(content), kind, guess)
            if kind is UNKNOWN:
                self.doubts[path] = f"is {UNKNOWN.name}"
            elif is_cut_short(content, kind):
                self.doubts[path] = "seems to be cut short"
        return self._files[path]

    def data_url(self, reference: Reference, file: File) -> str:
        path, _ = _split(reference.value)
        content = self._folders.read_again(path, file.key)
        kind = file.type.mime_type or mimetypes.guess_type(path)[0] or "application/octet-stream"
        return f"data:{kind};base64,{b64encode(content).decode()}"

    async def render(self, reference: Reference, page: Page) -> str:
        """The page's picture, as a data URL."""
        try:
            return await self._renderer.data_url(page)
        except PdfError as error:
            shown = _INLINE if INLINE_PDF.match(reference.value) else _shown(reference.value)
            raise BadFile(f"{shown} {error}") from None

    def close(self) -> None:
        """Ends the processes that render pages."""
        self._renderer.close()

    def _find_inline(self, base64: str, need: Medium | None) -> list[Page]:
        _check_fit(_INLINE, PDF, need)
        if not self._reads_local_files:
            remedy = "Give each page as a picture, or run the file with `limpet batch`"
            raise BadFile(f"{_INLINE} is a PDF, and this job renders none. {remedy}")
        try:
            content = b64decode(base64 + "==")
        except ValueError:
            raise BadFile(f"{_INLINE} is not valid base64") from None
        return self._pages(_INLINE, digest_file(memoryview(content)), partial(bytes, content), None)

    def _pages(
        self, shown: str, key: int, read: Callable[[], bytes], wanted: str | None
    ) -> list[Page]:
        if key not in self._page_counts:
            try:
                self._page_counts[key] = count_pages(read())
            except PdfError as error:
                raise BadFile(f"{shown} {error}") from None
        count = self._page_counts[key]
        span = _RANGE.fullmatch(f"1-{count}" if wanted is None else wanted)
        numbers = range(int(span[1]), int(span[2] or span[1]) + 1) if span else range(0)
        if not numbers or numbers[0] < 1 or numbers[-1] > count:
            remedy = f"Give one page or a range, within #page=1-{count}"
            raise BadFile(f"{shown} has no page {wanted!r}. {remedy}")
        if len(numbers) > _MOST_PAGES:
            limit = f"would be {len(numbers):,} pictures, and a request may have {_MOST_PAGES}"
            remedy = "Write a line for each page or range, as with #page=3 or #page=1-10"
            raise BadFile(f"{shown} {limit}. {remedy}")
        return [Page(key, number, read) for number in numbers]


def _split(value: str) -> tuple[str, str | None]:
    """The path, and what follows its `#page=` if it has one."""
    pages = _PAGES.search(value)
    path = value[: pages.start()] if pages else value
    if FILE_URL.match(path):
        path = unquote(_FILE_URL_START.sub("", path, count=1), errors="surrogateescape")
    return path, pages[1] if pages else None


def _check_fit(shown: str, kind: FileType, need: Medium | None) -> None:
    if need and need not in kind.media:
        wanted = f"{need.value} or a PDF" if need is Medium.PICTURE else need.value
        raise BadFile(f"{shown} is {kind.name}, but its part needs {wanted}")


def _shown(path: str) -> str:
    return f"its media {path[:300]!r}"


def _not_read_here(path: str) -> BadFile:
    remedy = "Give it as a data URL or an http(s) URL"
    return BadFile(f"{_shown(path)} is a local file, and this job reads none. {remedy}")
