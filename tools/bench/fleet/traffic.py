"""The requests of each case, and clients that send them."""

import asyncio
import base64
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from random import Random

from ..chat_client import ChatClient, Message, TimedAnswer
from ..pages import page_png, question
from .media import CLIP_SECONDS, clip_mp4, screenshot_png
from .settings import AGENT_CASES, CLIP_CASES, Case, FleetBenchSettings

SHORT_ANSWER = 4
LONG_ANSWER = 128
_WINDOW = 4  # screenshots
_FILES_PER_SEED = 10**6
_AGENT_INSTRUCTIONS = (
    "You operate a web browser for the user. After each action you get a screenshot. Answer with "
    "one action: click(x, y), type(text), scroll(lines), or done(result) once the task is complete."
)

Request = Sequence[Message]
_cached_page_png = cache(page_png)


@dataclass(frozen=True)
class Task:
    """What one client does before it takes the next task.

    It sends the requests all at once, or else in turn, with a pause in seconds before each.
    """

    requests: Sequence[Request]
    pauses: Sequence[float] | None = None


@dataclass(frozen=True)
class Traffic:
    """One case's tasks: a first pass that fills the caches, then those that are timed."""

    first_pass: Sequence[Task]
    timed: Sequence[Task]
    answer_tokens: int = SHORT_ANSWER

    @property
    def timed_requests(self) -> list[Request]:
        return [request for task in self.timed for request in task.requests]


class Files:
    """Makes the message part for each numbered file.

    The `tag` is added after each file's end. That changes no pixel, so answers stay the same, but a
    file with a new tag is new to every cache that goes by a file's bytes.
    """

    def __init__(self, seed: int, tag: str) -> None:
        self.seed = seed
        self._first = seed * _FILES_PER_SEED
        # This is a padding box to an MP4 reader, and a PNG reader stops before it.
        self._trailer = (8 + len(tag)).to_bytes(4) + b"free" + tag.encode()

    def page(self, number: int) -> Message:
        return self._part("image", "png", _cached_page_png(self._first + number))

    def screenshot(self, number: int) -> Message:
        return self._part("image", "png", screenshot_png(self._first + number))

    def clip(self, number: int, seconds: int = CLIP_SECONDS) -> Message:
        return self._part("video", "mp4", clip_mp4(self._first + number, seconds))

    def _part(self, kind: str, file_type: str, file: bytes) -> Message:
        encoded = base64.b64encode(file + self._trailer).decode()
        url = f"data:{kind}/{file_type};base64,{encoded}"
        return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}


def draw_traffic(case: Case, settings: FleetBenchSettings, files: Files) -> Traffic:
    """The same arguments give the same requests. Only `copies` repeats a question on a file."""
    rng = Random(settings.seed)
    if case in AGENT_CASES:
        window = _WINDOW if case == "window-agents" else settings.turns
        agents = [_agent(each, files, settings, window, rng) for each in range(settings.agents)]
        return Traffic([], agents)
    if case == "copies":
        requests = [user_turn(files.clip(clip), question(clip)) for clip in range(settings.clips)]
        return Traffic([], [Task([[request]] * settings.questions) for request in requests])

    known = settings.pages if case in ("repeats", "long") else 0
    part_of = cache(files.clip if case in CLIP_CASES else files.page)
    tasks = []
    for position, number in enumerate([*range(known), *_order_of_files(case, settings)]):
        text = question(position // settings.pages if case == "by-question" else position)
        tasks.append(Task([[user_turn(part_of(number), text)]]))
    if case in ("shuffled", "clips"):
        rng.shuffle(tasks)
    return Traffic(tasks[:known], tasks[known:], LONG_ANSWER if case == "long" else SHORT_ANSWER)


def _order_of_files(case: Case, settings: FleetBenchSettings) -> Sequence[int]:
    """Returns the number of the file in each timed request, before any shuffle."""
    count = settings.clips if case in CLIP_CASES else settings.pages
    if case == "by-question":
        return [*range(count)] * settings.questions
    if case == "unique":
        return range(settings.requests // 2)
    if case == "unique-clips":
        return range(count)
    if case in ("repeats", "long"):
        requests = settings.requests // 4 if case == "long" else settings.requests
        return Random(settings.seed).choices(range(count), k=requests)
    return sorted([*range(count)] * settings.questions)


def _agent(
    number: int, files: Files, settings: FleetBenchSettings, window: int, rng: Random
) -> Task:
    """Each turn adds a screenshot, and sends the task and the last `window` turns again.

    The agent's past actions are scripted, so that every contender gets the same requests.
    """
    history: list[Message] = []
    opening: list[Message] = [
        {"role": "system", "content": _AGENT_INSTRUCTIONS},
        {"role": "user", "content": f"Task {number}: find the cheapest offer and order it."},
    ]
    requests = []
    for turn in range(settings.turns):
        screenshot = files.screenshot(number * settings.turns + turn)
        history.append(user_turn(screenshot, "This is the screen now. What is your next action?"))
        requests.append([*opening, *history[1 - 2 * window :]])
        action = f"click({rng.randrange(1920)}, {rng.randrange(1080)})"
        history.append({"role": "assistant", "content": action})
    return Task(requests, [0, *(settings.pause * rng.uniform(0.4, 1.6) for _ in requests[1:])])


def user_turn(file: Message, text: str) -> Message:
    return {"role": "user", "content": [file, {"type": "text", "text": text}]}


async def send(
    client: ChatClient,
    tasks: Sequence[Task],
    tokens: int,
    clients: int,
    on_answer: Callable[[], None],
) -> list[TimedAnswer]:
    """Each client takes the next task as soon as its last is done. Answers keep their order."""
    upcoming = enumerate(tasks)
    answers: dict[int, list[TimedAnswer]] = {}

    async def ask(request: Request, pause: float = 0) -> TimedAnswer:
        await asyncio.sleep(pause)
        answer = await client.chat(request, tokens)
        on_answer()
        return answer

    async def keep_asking() -> None:
        for number, task in upcoming:
            if task.pauses is None:
                answers[number] = await asyncio.gather(*map(ask, task.requests))
            else:
                turns = zip(task.requests, task.pauses, strict=True)
                answers[number] = [await ask(request, pause) for request, pause in turns]

    running = [asyncio.create_task(keep_asking()) for _ in range(clients)]
    try:
        await asyncio.gather(*running)
    finally:
        for each in running:
            each.cancel()
    return [answer for number in range(len(tasks)) for answer in answers[number]]
