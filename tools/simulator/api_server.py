"""A model of vLLM's API server, which decodes every file that it is sent, cached or not."""

from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial

from limpet.router.placement.policy import Gauges

from .clock import Clock
from .cores import Cores
from .engine import Job
from .gpu_engine import GpuEngine
from .profile import ESTIMATE, EngineProfile
from .traffic import Part

_CORES = 4  # for each engine
_DECODING_THREADS = 8  # as vLLM has by default
_REFUSAL = 0.01  # seconds


class ApiServer:
    """Decodes a job's files side by side, preprocesses one job at a time, and passes each on.

    A file that a job leaves out must be in the processor cache, or the job is refused.
    """

    def __init__(self, clock: Clock, profile: EngineProfile = ESTIMATE) -> None:
        self.cpu_seconds = 0.0
        self._clock = clock
        self._profile = profile
        self._cores = Cores(clock, 1 if profile.shares_core else _CORES)
        self.engine = GpuEngine(self._cores if profile.shares_core else clock, profile)
        self._in_engine = 0
        self._undecoded: deque[tuple[float, Callable[[], None]]] = deque()  # each with its seconds
        self._decoding = 0
        self._decoded: deque[Job] = deque()  # The first is being preprocessed.
        self._cache: OrderedDict[int | None, int] = OrderedDict()
        self._cached_tokens = 0

    def submit(self, job: Job) -> None:
        if any(name not in self._cache for name in job.left_out):
            self._clock.call_at(self._clock.now + _REFUSAL, job.on_miss)
            return
        sent = [part for part in _files_of(job) if part.media not in job.left_out]
        left = len(sent)

        def on_decoded() -> None:
            nonlocal left
            left -= 1
            if not left:
                self._enqueue(job)

        for part in sent:
            rate = self._profile.decode_video if part.is_video else self._profile.decode_image
            self._undecoded.append((rate * (part.unscaled_tokens or part.tokens), on_decoded))
        self._fill_threads()
        if not sent:
            self._enqueue(job)

    def gauges(self) -> Gauges | None:
        return self.engine.gauges()

    def _fill_threads(self) -> None:
        while self._undecoded and self._decoding < _DECODING_THREADS:
            seconds, then = self._undecoded.popleft()
            self._decoding += 1
            self._spend(seconds, partial(self._free_thread, then))

    def _free_thread(self, then: Callable[[], None]) -> None:
        self._decoding -= 1
        self._fill_threads()
        then()

    def _enqueue(self, job: Job) -> None:
        self._decoded.append(job)
        if len(self._decoded) == 1:
            self._preprocess(job)

    def _preprocess(self, job: Job) -> None:
        profile = self._profile
        seconds = profile.request + profile.tokenize * job.request.prompt_tokens
        for part in _files_of(job):
            if part.media not in self._cache:
                rate = profile.preprocess_video if part.is_video else profile.preprocess_image
                seconds += rate * part.tokens
        self._spend(seconds, self._pass_on)

    def _pass_on(self) -> None:
        job = self._decoded.popleft()
        job.prepared_at = self._clock.now
        for part in _files_of(job):
            self._cached_tokens += part.tokens - self._cache.pop(part.media, 0)
            self._cache[part.media] = part.tokens
        while self._cached_tokens > self._profile.processor_tokens:
            self._cached_tokens -= self._cache.popitem(last=False)[1]
        if self._decoded:
            self._preprocess(self._decoded[0])
        if self._profile.shares_core:
            self._count_in_engine(1)
            job.on_end = partial(self._leave_engine, job.on_end)
        self.engine.submit(job)

    def _leave_engine(self, on_end: Callable[[], None]) -> None:
        self._count_in_engine(-1)
        on_end()

    def _count_in_engine(self, change: int) -> None:
        """The model is one task on the shared core, for as long as it has any job."""
        was_busy = self._in_engine > 0
        self._in_engine += change
        self._cores.add_tasks((self._in_engine > 0) - was_busy)

    def _spend(self, seconds: float, then: Callable[[], None]) -> None:
        self.cpu_seconds += seconds
        self._cores.run(seconds, then)


def _files_of(job: Job) -> list[Part]:
    return [part for part in job.request.parts if part.media is not None]
