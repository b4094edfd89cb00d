"""The numbered requests: their bodies, and how their clients behave."""

import struct
from base64 import b64encode
from dataclasses import dataclass
from enum import Enum, auto
from itertools import accumulate
from random import Random

from .answers import Script

PATIENT, IMPATIENT = 60.0, 1.0  # seconds that a client waits for its whole answer

_PNG = b"\x89PNG\r\n\x1a\n" + struct.pack(">I4sII", 13, b"IHDR", 448, 448)
# An image's bytes (0 for none), the share of requests that have one so large, and how many differ.
_IMAGES = (
    (0, 0.6, 0),
    (1500, 0.36, 256),
    (48_000, 0.037, 32),
    (750_000, 0.0028, 4),
    (6 * 10**6, 0.0002, 1),
)
# The share of requests that add a turn to a conversation, and of those that begin a set of copies.
_TURNS = 0.1
_FIRST_COPIES = 0.005
_CONVERSATIONS = 16  # at any time
_LONGEST_CONVERSATION = 6  # turns
_COPIES = 8
_TURN_BYTES = 1500
_COPIED_BYTES = 60_000  # enough for a router to make the other copies wait for the first
_PRIORITIES = (b"high", b"normal", b"normal", b"low")
_HANG_UPS = 0.01
_BODY = b'%b"model":"stand-in","stream":%b,"messages":[%b{"role":"user","content":[%b%b]}]}'
_EARLIER_TURN = b'{"role":"user","content":[%b%b]},{"role":"assistant","content":"Go on."},'
_IMAGE = b'{"type":"image_url","image_url":{"url":"data:image/png;base64,%b%012d"}},'
_TEXT = b'{"type":"text","text":"Question %d"}'


class Habit(Enum):
    """What a client does besides sending and reading."""

    NONE = auto()
    LEAVES_MID_UPLOAD = auto()
    LEAVES_ONCE_SENT = auto()
    LEAVES_MID_ANSWER = auto()
    READS_SLOWLY = auto()


_LEAVING = (Habit.LEAVES_MID_UPLOAD, Habit.LEAVES_ONCE_SENT, Habit.LEAVES_MID_ANSWER)


@dataclass(slots=True)
class Question:
    """One request, and the client that sends it."""

    script: Script
    body: bytes
    priority: bytes = b"normal"
    timeout: float = PATIENT
    habit: Habit = Habit.NONE


class Questions:
    """Makes requests, each with the next number.

    Half of the images repeat. Some requests are the turns of a conversation, which adds an image
    on each, and some come in a row with one new image, as copies do.
    """

    def __init__(self, seed: int) -> None:
        self.count = 0
        self._random = random = Random(seed)
        self._weights = list(accumulate(share for _, share, _ in _IMAGES))
        self._images = [
            [b64encode(_PNG + random.randbytes(size)) for _ in range(count)]
            for size, _, count in _IMAGES
        ]
        self._conversations: list[list[bytes]] = [[] for _ in range(_CONVERSATIONS)]
        self._copies: list[bytes] = []  # the image of each copy that is still to be sent

    def scripted(self, *, is_streamed: bool, timeout: float = PATIENT, **script: int) -> Question:
        random, number = self._random, self.count
        self.count += 1
        *earlier, image = self._next_images(number)
        turns = b"".join(_EARLIER_TURN % (each, _TEXT % 0) for each in earlier)
        asked = Script(number, is_streamed, **script)
        stream = b"true" if is_streamed else b"false"
        body = _BODY % (asked.opening(), stream, turns, image, _TEXT % number)
        return Question(asked, body, random.choice(_PRIORITIES), timeout)

    def patient(self) -> Question:
        """Streamed or whole."""
        random = self._random
        is_streamed, writes = random.random() < 0.5, random.randint(1, 3)
        return self.scripted(is_streamed=is_streamed, tokens=random.randint(1, 16), writes=writes)

    def mixed(self) -> Question:
        """Half of these clients are impatient, and a few hang up."""
        question, draw = self.patient(), self._random.random()
        if draw < _HANG_UPS:
            question.habit = self._random.choice(_LEAVING)
        elif draw < 0.5:
            question.timeout = IMPATIENT
        return question

    def _next_images(self, number: int) -> list[bytes]:
        """Returns the image part of each of a request's turns. It is empty in a turn of text."""
        random = self._random
        if not self._copies and random.random() < _FIRST_COPIES:
            self._copies = [self._new_image(_COPIED_BYTES)] * _COPIES
        if self._copies:
            return [self._copies.pop()]
        if random.random() < _TURNS:
            conversation = random.choice(self._conversations)
            if len(conversation) == _LONGEST_CONVERSATION:
                conversation.clear()
            conversation.append(self._new_image(_TURN_BYTES))
            return conversation
        if images := random.choices(self._images, cum_weights=self._weights)[0]:
            return [_IMAGE % (random.choice(images), number if random.random() < 0.5 else 0)]
        return [b""]

    def _new_image(self, size: int) -> bytes:
        return _IMAGE % (b64encode(_PNG + self._random.randbytes(size)), 0)
