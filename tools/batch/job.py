"""A whole input, checked and planned. It keeps where each line is, and never its body."""

import asyncio
from array import array
from collections.abc import Callable, Mapping

from xxhash import xxh3_64_intdigest

from .errors import BadFile, BadInput, BadLine, BatchError
from .expectation import Expectation, expectation_of
from .forms import FORM_ROUTES, check_form, references_in_form
from .json_text import write_json
from .media_files import MediaFiles
from .media_parts import FILE_URL, INLINE_PDF, Reference, copy_payloads, references_in, stand_in_url
from .order import Order, hints_for_order
from .pdf import Page
from .request import Request, parse_request
from .source import Line, Source

_PAGE_BYTES = 2**19  # about, of a rendered page
_ALWAYS_NAMED = 10  # bad lines
_MOST_NAMED = 100


class Job:
    """Its requests are numbered from 0, in the order of the file."""

    def __init__(self, source: Source, files: MediaFiles, on_read: Callable[[int], None]) -> None:
        """Reads it all, and tells `on_read` how far it is. Raises BatchError for any bad line."""
        self.source = source
        self.files = files
        self.order = Order()
        self.models: set[str | None] = set()
        self.routes: dict[str, int] = {}  # each with its first line
        # Of each request and its media, so that a result can be known for that very request's.
        self.digests = array("Q")
        self._line_numbers, self._offsets, self._lengths = array("I"), array("Q"), array("I")
        self._checksums = array("Q")
        self.expectations: list[Expectation] = []
        self._sizes = array("Q")  # about, with each request's files in base64
        self.page_counts = array("I")  # of the PDFs in each request
        self._by_id: dict[int, int] = {}  # by a hash, which is smaller than the id
        self._payloads: dict[int, int] = {}  # the first request to bring each uuid's
        self._bare_uuids: dict[int, tuple[int, ...]] = {}

        faults: list[tuple[int, str]] = []
        unnamed = 0
        for line in source.lines():
            try:
                self._add(line)
            except BadLine as error:
                if _is_worth_naming(error, faults):
                    faults.append((line.number, str(error)))
                else:
                    unnamed += 1
            on_read(line.offset)
        if faults:
            raise BadInput(source.name, faults, unnamed)
        if not self.digests:
            raise BatchError(f"{source.name} holds no request")

    def __len__(self) -> int:
        return len(self.digests)

    def find(self, custom_id: object) -> int | None:
        return self._by_id.get(_hash(custom_id))

    def providers_of(self, number: int) -> list[int]:
        """The requests that have the payloads of the uuids that it names without one."""
        providers = map(self._payloads.get, self._bare_uuids.get(number, ()))
        return [each for each in providers if each is not None and each != number]

    def size_of(self, number: int, *, with_payloads: bool = False) -> int:
        """About how many bytes `load` will give."""
        providers = set(self.providers_of(number)) if with_payloads else ()
        return sum(self._sizes[each] for each in (number, *providers))

    async def render(self, number: int, *, with_payloads: bool = False) -> dict[int, str]:
        """The pictures of its PDFs' pages, by key, for `load`. Raises BadLine."""
        wanted: dict[int, tuple[Reference, Page]] = {}
        numbers = [number, *self.providers_of(number)] if with_payloads else [number]
        for each in filter(self.page_counts.__getitem__, numbers):
            for reference in _references(self._parse_again(each)):
                if isinstance(pages := self.files.find(reference), list):
                    wanted |= {page.key: (reference, page) for page in pages}
        urls = await asyncio.gather(*(self.files.render(*each) for each in wanted.values()))
        return dict(zip(wanted, urls, strict=True))

    def load(
        self, number: int, pages: Mapping[int, str] = {}, *, with_payloads: bool = False
    ) -> Request:
        """Reads it again, ready to send. Raises BadLine if its media is gone or changed."""
        request = self._parse_again(number)
        for reference in _references(request):
            if isinstance(found := self.files.find(reference), list):
                reference.put_pages([pages[page.key] for page in found], request.body)
            else:
                reference.put(self.files.data_url(reference, found))
        for provider in self.providers_of(number) if with_payloads else ():
            copy_payloads(self.load(provider, pages).body, request.body)
        return request

    def earlier_digest(self, number: int) -> int:
        """Its digest in earlier releases, which left file URLs and PDFs for the engine."""
        request = self._parse_again(number)
        for reference in _references(request):
            value = reference.value
            if not (FILE_URL.match(value) or INLINE_PDF.match(value)):
                found = self.files.find(reference)
                reference.put(
                    stand_in_url(found[0].document if isinstance(found, list) else found.key)
                )
        return _digest(request.url, write_json(request.body))

    def custom_id(self, number: int) -> str | int:
        return self._parse_again(number).custom_id

    def _parse_again(self, number: int) -> Request:
        text = self.source.read(self._offsets[number], self._lengths[number])
        line_number = self._line_numbers[number]
        if xxh3_64_intdigest(text) != self._checksums[number]:
            raise BatchError(f"{self.source.name} changed while it ran, at line {line_number}")
        return parse_request(text, line_number)

    def _add(self, line: Line) -> None:
        request = parse_request(line.text, line.number)
        number = len(self.digests)
        id_hash = _hash(request.custom_id)
        if (earlier := self._by_id.get(id_hash)) is not None:
            shown = repr(request.custom_id)[:100]
            same = f"line {self._line_numbers[earlier]} has the same custom_id, {shown}"
            raise BadLine(f"{same}. Give each line its own, or none")
        self.files.check_allowed(request.body)
        keys, size, pages = self._put_stand_ins(request)
        if request.url in FORM_ROUTES:
            check_form(request.body)
        text = write_json(request.body)
        hints = hints_for_order(request.body, text, keys)
        self.order.add(hints)
        self.models.add(hints.model)
        self.routes.setdefault(request.url, line.number)
        self.digests.append(_digest(request.url, text))
        self._line_numbers.append(line.number)
        self._offsets.append(line.offset)
        self._lengths.append(len(line.text))
        self._checksums.append(xxh3_64_intdigest(line.text))
        self.expectations.append(expectation_of(request))
        self._sizes.append(len(line.text) + size * 4 // 3)
        self.page_counts.append(pages)
        self._by_id[id_hash] = number
        if hints.uuids:
            for key in set(hints.uuids).difference(hints.bare_uuids):
                self._payloads.setdefault(key, number)
        if hints.bare_uuids:
            self._bare_uuids[number] = hints.bare_uuids

    def _put_stand_ins(self, request: Request) -> tuple[dict[str, int], int, int]:
        """Puts a short URL in each file's place, so that the body's digest covers the files.

        Returns the key behind each such URL, the size of the files, and the number of PDF pages.
        """
        keys: dict[str, int] = {}
        size = 0
        pages = 0
        for reference in _references(request):
            if isinstance(found := self.files.find(reference), list):
                own = {stand_in_url(page.key): page.key for page in found}
                reference.put_pages(list(own), request.body)
                keys |= own
                pages += len(own)
            else:
                url = stand_in_url(found.key)
                reference.put(url)
                keys[url] = found.key
                size += found.size
        return keys, size + pages * _PAGE_BYTES, pages


def _is_worth_naming(fault: BadLine, named: list[tuple[int, str]]) -> bool:
    """The many lines about one bad file must not crowd out the other bad files."""
    if len(named) < _ALWAYS_NAMED:
        return True
    if not isinstance(fault, BadFile) or len(named) == _MOST_NAMED:
        return False
    return all(str(fault) != earlier for _, earlier in named)


def _references(request: Request) -> list[Reference]:
    return (references_in_form if request.url in FORM_ROUTES else references_in)(request.body)


def _digest(url: str, body: bytes) -> int:
    return xxh3_64_intdigest(body, seed=_hash(url))


def _hash(name: object) -> int:
    return xxh3_64_intdigest(str(name).encode(errors="surrogatepass"))
