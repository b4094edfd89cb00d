"""A whole input, checked and planned. It keeps where each line is, and never its body."""

from array import array
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import msgspec
from xxhash import xxh3_64_intdigest

from limpet.router.media.digest import digest_media
from limpet.router.media.hints import RoutingHints, read_hints
from limpet.router.media.parts import has_payload

from .errors import BadLine, BatchError
from .expectation import Expectation, expectation_of
from .forms import FORM_ROUTES, check_form
from .media_files import Fingerprint, MediaFiles, objects_in, refuse_local_files, replace_paths
from .order import Order
from .request import Request, parse_request
from .source import Line, Source

_MOST_NAMED = 10  # bad lines


class Job:
    """Its requests are numbered from 0, in the order of the file."""

    def __init__(self, source: Source, files: MediaFiles, on_read: Callable[[int], None]) -> None:
        """Reads it all, and tells `on_read` how far it is. Raises BatchError for any bad line."""
        self.source, self._files = source, files
        self.order = Order()
        self.models: set[str | None] = set()
        self.routes: dict[str, int] = {}  # each with its first line
        # Of each request and its media, so that a result can be known for that very request's.
        self.digests = array("Q")
        self._line_numbers, self._offsets, self._lengths = array("I"), array("Q"), array("I")
        self._checksums = array("Q")
        self.expectations: list[Expectation] = []
        self._sizes = array("Q")  # about, with each request's files in base64
        self._file_keys = array("Q")  # of the files that went into the digests, in order
        self._file_ends = array("Q", [0])  # of each request's keys
        self._by_id: dict[int, int] = {}  # by a hash, which is smaller than the id
        self._payloads: dict[int, int] = {}  # the first request to bring each uuid's
        self._bare_uuids: dict[int, tuple[int, ...]] = {}

        faults, count = [], 0
        for line in source.lines():
            try:
                self._add(line)
            except BadLine as error:
                if (count := count + 1) <= _MOST_NAMED:
                    faults.append(f"{source.name}, line {line.number}: {error}")
            on_read(line.offset)
        if count > _MOST_NAMED:
            faults.append(f"and {count - _MOST_NAMED:,} more")
        if faults:
            raise BatchError("\n".join(["nothing was sent, because of these lines:", *faults]))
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

    def load(self, number: int, *, with_payloads: bool = False) -> Request:
        """Reads it again, ready to send. Raises BadLine if its media is gone or changed."""
        request = self._parse_again(number)
        keys = iter(self._file_keys[self._file_ends[number] : self._file_ends[number + 1]])
        replace_paths(request.body, lambda path: self._files.data_url(path, next(keys)))
        for provider in self.providers_of(number) if with_payloads else ():
            _copy_payloads(self.load(provider).body, request.body)
        return request

    def custom_id(self, number: int) -> str | int:
        return self._parse_again(number).custom_id

    def _parse_again(self, number: int) -> Request:
        text = self.source.read(self._offsets[number], self._lengths[number])
        line_number = self._line_numbers[number]
        if xxh3_64_intdigest(text) != self._checksums[number]:
            raise BatchError(f"{self.source.name} changed while it ran, at line {line_number}")
        return parse_request(text, line_number)

    def _add(self, line: Line) -> None:
        request, number = parse_request(line.text, line.number), len(self)
        if (earlier := self.find(request.custom_id)) is not None:
            shown = repr(request.custom_id)[:100]
            raise BadLine(f"line {self._line_numbers[earlier]} has the same custom_id, {shown}")
        if not self._files.reads_local_files:
            refuse_local_files(request.body)
        digest, body, files = self._describe(request)
        if request.url in FORM_ROUTES:
            check_form(request.body)
        hints = _with_keys(read_hints(body), files)
        self.order.add(hints)
        self.models.add(hints.model)
        self.routes.setdefault(request.url, line.number)
        self.digests.append(digest)
        self._line_numbers.append(line.number)
        self._offsets.append(line.offset)
        self._lengths.append(len(line.text))
        self._checksums.append(xxh3_64_intdigest(line.text))
        self.expectations.append(expectation_of(request))
        self._sizes.append(len(line.text) + sum(file.size for file in files) * 4 // 3)
        self._file_keys.extend(file.key for file in files)
        self._file_ends.append(len(self._file_keys))
        self._by_id[_hash(request.custom_id)] = number
        for key in set(hints.uuids).difference(hints.bare_uuids):
            self._payloads.setdefault(key, number)
        if hints.bare_uuids:
            self._bare_uuids[number] = hints.bare_uuids

    def _describe(self, request: Request) -> tuple[int, bytes, list[Fingerprint]]:
        """Its digest and its body, in which a short stand-in takes each file's place."""
        files = []

        def stand_in(path: str) -> str:
            files.append(self._files.fingerprint(path))
            return _stand_in(files[-1])

        replace_paths(request.body, stand_in)
        body = msgspec.json.encode(request.body)
        return xxh3_64_intdigest(body, seed=_hash(request.url)), body, files


def _stand_in(file: Fingerprint) -> str:
    return f"data:,{file.key:x}"


def _with_keys(hints: RoutingHints, files: list[Fingerprint]) -> RoutingHints:
    """Gives each stand-in its file's key, so that a file is one image, by path or inline."""
    if not files:
        return hints
    keys: dict[int | None, int] = {digest_media(_stand_in(file)): file.key for file in files}
    blocks = (each._replace(media=keys.get(each.media, each.media)) for each in hints.blocks)
    media = dict.fromkeys(keys.get(key, key) for key in hints.media)
    return replace(hints, blocks=tuple(blocks), media=tuple(media))


def _copy_payloads(provider: dict[str, Any], body: dict[str, Any]) -> None:
    def is_whole(part: dict[str, Any]) -> bool:
        return any(has_payload(part[name]) for name in part.keys() - {"type", "uuid", "detail"})

    named = (part for part in objects_in(provider) if type(part.get("uuid")) is str)
    payloads = {part["uuid"]: part for part in named if is_whole(part)}
    for part in objects_in(body):
        if type(uuid := part.get("uuid")) is str and not is_whole(part):
            part.update(payloads.get(uuid, {}))


def _hash(name: object) -> int:
    return xxh3_64_intdigest(str(name).encode())
