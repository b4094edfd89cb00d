"""The shapes of traffic. Each yields sessions, which a client plays from start to end."""

import json
from base64 import b64encode
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count
from random import Random

_WORDS = (
    *("total", "date", "name", "table", "figure", "amount", "address", "title", "signature"),
    *("column", "price", "author", "button", "menu", "window", "invoice", "chart", "heading"),
)


@dataclass(frozen=True)
class Turn:
    """One user message. Images are known by name."""

    images: Sequence[str]
    text: str


@dataclass(frozen=True)
class Request:
    """A chat request of a traffic shape, which can write its own body."""

    turns: Sequence[Turn]
    copies: int = 1  # sent at once

    @property
    def images(self) -> list[str]:
        return [image for turn in self.turns for image in turn.images]

    def body(self, *, text_first: bool = False, **fields: object) -> bytes:
        messages: list[object] = []
        for turn in self.turns:
            images = [{"type": "image_url", "image_url": {"url": _url(n)}} for n in turn.images]
            text = [{"type": "text", "text": turn.text}]
            content = [*text, *images] if text_first else [*images, *text]
            messages += {"role": "user", "content": content}, {"role": "assistant", "content": "OK"}
        return json.dumps({"model": "stand-in", "messages": messages[:-1], **fields}).encode()


Session = list[Request]
Shape = Callable[[Random], Iterator[Session]]


def _url(image: str) -> str:
    return "data:image/png;base64," + b64encode(image.encode()).decode()


def _fresh(rng: Random) -> str:
    return f"{rng.getrandbits(64):x}"


def _question(rng: Random) -> str:
    return " ".join(rng.choices(_WORDS, k=8)) + "?"


def _ask(rng: Random, *images: str) -> Session:
    return [Request([Turn(images, _question(rng))])]


def _library(rng: Random, size: int) -> list[str]:
    return [_fresh(rng) for _ in range(size)]


def docqa(rng: Random) -> Iterator[Session]:
    pages = _library(rng, 260)
    return (_ask(rng, rng.choice(pages)) for _ in count())


def zipf(rng: Random) -> Iterator[Session]:
    images = _library(rng, 2000)
    weights = list(accumulate(rank**-1.1 for rank in range(1, len(images) + 1)))
    return (_ask(rng, *rng.choices(images, cum_weights=weights)) for _ in count())


def logo_page(rng: Random) -> Iterator[Session]:
    logo, pages = _fresh(rng), _library(rng, 260)
    return (_ask(rng, logo, rng.choice(pages)) for _ in count())


def page_logo(rng: Random) -> Iterator[Session]:
    logo, pages = _fresh(rng), _library(rng, 260)
    return (_ask(rng, rng.choice(pages), logo) for _ in count())


def shuffled(rng: Random) -> Iterator[Session]:
    sets = [_library(rng, 3) for _ in range(80)]
    return (_ask(rng, *rng.sample(rng.choice(sets), 3)) for _ in count())


def rag(rng: Random) -> Iterator[Session]:
    documents = [_library(rng, 6) for _ in range(40)]
    return (_ask(rng, *rng.sample(rng.choice(documents), 3)) for _ in count())


def chat(rng: Random) -> Iterator[Session]:
    while True:
        turns = [Turn([_fresh(rng)], _question(rng)) for _ in range(rng.randint(3, 7))]
        yield [Request(turns[: n + 1]) for n in range(len(turns))]


def agent(rng: Random) -> Iterator[Session]:
    start_screen = _fresh(rng)
    while True:
        turns = [Turn([start_screen], _question(rng))]
        turns += (Turn([_fresh(rng)], "What next?") for _ in range(rng.randint(8, 16) - 1))
        windows = (turns[: n + 1] for n in range(len(turns)))
        yield [Request([Turn([], old.text) for old in w[:-4]] + w[-4:]) for w in windows]


def rollouts(rng: Random) -> Iterator[Session]:
    return ([Request([Turn([_fresh(rng)], "Solve this.")], copies=4)] for _ in count())


def unique(rng: Random) -> Iterator[Session]:
    return ([Request([Turn([_fresh(rng)], "Read this page.")])] for _ in count())


def hot(rng: Random) -> Iterator[Session]:
    image = _fresh(rng)
    return (_ask(rng, image) for _ in count())


def two_passes(rng: Random) -> Iterator[Session]:
    """260 new pages in order, the same again, and on to the next document."""
    while True:
        yield from (_ask(rng, page) for page in _library(rng, 260) * 2)


def ocr_then_two_passes(rng: Random) -> Iterator[Session]:
    """The same, but each document follows 2,500 pages that never come back."""
    while True:
        yield from (_ask(rng, page) for page in _library(rng, 2500) + _library(rng, 260) * 2)


def scattered(rng: Random) -> Iterator[Session]:
    """Any 3 of 240 pages, so there are no documents to find."""
    pages = _library(rng, 240)
    return (_ask(rng, *rng.sample(pages, 3)) for _ in count())


def sliding(rng: Random) -> Iterator[Session]:
    """An agent that sends no history: one prompt for all, and its last 4 screenshots."""
    while True:
        screens = _library(rng, rng.randint(8, 16))
        windows = (screens[: n + 1][-4:] for n in range(len(screens)))
        yield [Request([Turn(window, "What next?")]) for window in windows]


STANDARD = (docqa, zipf, logo_page, page_logo, shuffled, rag, chat, agent, rollouts, unique, hot)
SHAPES: dict[str, Shape] = {
    shape.__name__: shape
    for shape in (*STANDARD, two_passes, ocr_then_two_passes, scattered, sliding)
}


def sessions_of(name: str, rng: Random) -> Iterator[Session]:
    """`a+b` mixes shapes, with the same number of requests from each."""
    streams = [SHAPES[part](rng) for part in name.split("+")]
    sent = [0] * len(streams)
    while True:
        behind = sent.index(min(sent))
        session = next(streams[behind])
        sent[behind] += sum(request.copies for request in session)
        yield session
