"""A model of vLLM serving a large vision-language model on a GPU."""

from collections import OrderedDict, deque
from dataclasses import dataclass
from functools import partial
from heapq import heappop, heappush
from itertools import count
from math import ceil

from limpet.router.placement.policy import Gauges

from .clock import Clock
from .engine import Job
from .kv_cache import KvCache
from .profile import ESTIMATE, EngineProfile

_STEP_TOKENS = 8192
_MOST_RUNNING = 256


@dataclass(slots=True)
class _Prefill:
    """The job whose prompt is being computed, and how many of its tokens are left."""

    job: Job
    tokens: int


class GpuEngine:
    """Works in steps: a token for each running answer, and the rest for prompts, in order.

    `hits`, `queries` and `encoded` count prompt tokens.
    """

    def __init__(self, clock: Clock, profile: EngineProfile = ESTIMATE) -> None:
        self.work_seconds = 0.0
        self.hits = self.queries = self.generated = self.encoded = 0
        self._clock = clock
        self._profile = profile
        self._kv = KvCache(profile.kv_tokens)
        self._encoded: OrderedDict[int, int] = OrderedDict()
        self._encoded_tokens = 0
        self._waiting: deque[Job] = deque()
        self._prefill: _Prefill | None = None
        self._starting = 0  # jobs whose prompts the current step completes
        self._running: list[tuple[int, int, Job]] = []  # by the step that each ends in
        self._context = self._steps = 0
        self._order = count()
        self._is_busy = False
        # Steps with no prefill are all alike, so a stretch of them is one event.
        self._stretch: tuple[float, float, int] | None = None  # its start, a step's length, steps
        self._plan = 0

    def submit(self, job: Job) -> None:
        self._waiting.append(job)
        if not self._is_busy:
            self._is_busy = True
            self._clock.call_at(self._clock.now, self._step)
        elif self._stretch:
            start, length, steps = self._stretch
            done = ceil((self._clock.now - start) / length)
            self._stretch = None
            self._run(start, length, max(1, min(steps, done)), [])

    def gauges(self) -> Gauges:
        running = len(self._running) + self._starting + (self._prefill is not None)
        generated = self.generated
        if self._stretch:
            start, length, steps = self._stretch
            generated += min(steps, int((self._clock.now - start) / length)) * len(self._running)
        kv = self._kv
        load = Gauges(running, len(self._waiting), kv.usage, kv.capacity, tokens=generated)
        return load._replace(prompt_tokens=self.queries, cached_tokens=self.hits)

    def _step(self) -> None:
        decoding = len(self._running)
        computed, work, prefilled = self._schedule_prefills(_STEP_TOKENS - decoding)
        if not (computed or decoding):
            self._is_busy = False
            return
        steps = 1 if computed else self._running[0][0] - self._steps
        context = self._context + decoding * (steps - 1) / 2
        profile = self._profile
        length = work + profile.step + decoding * profile.generate + context * profile.context
        self.work_seconds += work
        self._stretch = None if computed else (self._clock.now, length, steps)
        self._run(self._clock.now, length, steps, prefilled)

    def _run(self, start: float, length: float, steps: int, prefilled: list[Job]) -> None:
        self._plan += 1
        self._starting = len(prefilled)
        self._clock.call_at(
            start + length * steps, partial(self._end, self._plan, steps, prefilled)
        )

    def _end(self, plan: int, steps: int, prefilled: list[Job]) -> None:
        if plan != self._plan:  # an arrival cut that stretch short
            return
        self._stretch, self._starting = None, 0
        self._steps += steps
        self._context += steps * len(self._running)
        self.generated += steps * len(self._running) + len(prefilled)
        for job in prefilled:
            last_step = self._steps + job.request.answer_tokens - 1
            heappush(self._running, (last_step, next(self._order), job))
            self._context += job.request.prompt_tokens + 1
            job.on_first_token()
        ended = []
        while self._running and self._running[0][0] <= self._steps:
            ended.append(job := heappop(self._running)[2])
            self._context -= job.request.prompt_tokens + job.request.answer_tokens
            self._kv.release(job.request)
        self._step()  # at once, so a request that an answer sets off is too late for it
        for job in ended:
            job.on_end()

    def _schedule_prefills(self, budget: int) -> tuple[int, float, list[Job]]:
        """The tokens that this step computes, their seconds, and the prompts that it completes."""
        profile = self._profile
        computed = 0
        seconds = 0.0
        prefilled: list[Job] = []
        while computed < budget:
            if self._prefill is None:
                if not self._can_admit(len(prefilled)):
                    break
                job = self._waiting.popleft()
                encoded = self._admit(job)
                self.encoded += encoded
                seconds += profile.admit + job.request.prompt_tokens * profile.look_up
                seconds += encoded * profile.encode
                self._prefill = _Prefill(job, max(1, job.request.prompt_tokens - job.cached_tokens))
            chunk = min(self._prefill.tokens, budget - computed)
            before = self._prefill.job.request.prompt_tokens - self._prefill.tokens
            seconds += chunk * (profile.prefill + (before + chunk / 2) * profile.attention)
            computed += chunk
            self._prefill.tokens -= chunk
            if not self._prefill.tokens:
                prefilled.append(self._prefill.job)
                self._prefill = None
        return computed, seconds, prefilled

    def _can_admit(self, starting: int) -> bool:
        running = len(self._running) + starting
        if not self._waiting or running >= _MOST_RUNNING:
            return False
        return not running or self._kv.has_room(self._waiting[0].request)

    def _admit(self, job: Job) -> int:
        """Returns how many tokens must go through the vision encoder."""
        parts = job.request.parts
        cached = self._kv.hold(job.request)
        job.cached_tokens = sum(part.tokens for part in parts[:cached])
        self.hits += job.cached_tokens
        self.queries += job.request.prompt_tokens
        # An image's last tokens share a block with the next part, so that must hit too.
        needed = parts[max(0, cached - 1) :] if cached < len(parts) else ()
        return sum(
            self._encode(part.media, part.tokens) for part in needed if part.media is not None
        )

    def _encode(self, media: int, tokens: int) -> int:
        if media in self._encoded:
            self._encoded.move_to_end(media)
            return 0
        self._encoded[media] = tokens
        self._encoded_tokens += tokens
        while self._encoded_tokens > self._profile.encoder_tokens:
            self._encoded_tokens -= self._encoded.popitem(last=False)[1]
        return tokens
