"""A model of vLLM's API server, which decodes every file that it is sent, cached or not.

Its times are those that vLLM 0.32 took on a CPU. A GPU does not shorten them.
"""

from collections import OrderedDict
from functools import partial
from heapq import heapreplace

from limpet.router.placement.policy import Gauges

from .clock import Clock
from .engine import EngineModel, Job
from .traffic import Part

_CORES = 4  # for each engine
# Seconds of CPU for each token: 30 ms for a 1080p screenshot, and 2.5 s for half a minute of 720p.
_PER_IMAGE_TOKEN = 12e-6
_PER_VIDEO_TOKEN = 150e-6
_REFUSAL = 0.01  # seconds
_PROCESSOR_CACHE = 400_000  # tokens, which is about 4 GiB of pixels


class ApiServer:
    """Stands before an engine, and passes a job on when its files are decoded.

    A file that a job leaves out must be in the processor cache, or the job is refused.
    """

    def __init__(self, clock: Clock, engine: EngineModel, speed: float = 1) -> None:
        self.cpu_seconds = 0.0
        self._clock = clock
        self._engine = engine
        self._speed = speed
        self._free_at = [0.0] * _CORES  # a heap
        self._cache: OrderedDict[int | None, int] = OrderedDict()
        self._cached_tokens = 0

    def submit(self, job: Job) -> None:
        now = self._clock.now
        if any(name not in self._cache for name in job.left_out):
            self._clock.call_at(now + _REFUSAL / self._speed, job.on_miss)
            return
        files = [part for part in job.request.parts if part.media is not None]
        ready = now
        for part in files:
            if part.media not in job.left_out:
                rate = _PER_VIDEO_TOKEN if part.is_video else _PER_IMAGE_TOKEN
                seconds = part.tokens * rate / self._speed
                self.cpu_seconds += seconds
                done = max(now, self._free_at[0]) + seconds
                heapreplace(self._free_at, done)
                ready = max(ready, done)
        self._clock.call_at(ready, partial(self._pass_on, job, files))

    def gauges(self) -> Gauges | None:
        return self._engine.gauges()

    def _pass_on(self, job: Job, files: list[Part]) -> None:
        for part in files:
            self._cached_tokens += part.tokens - self._cache.pop(part.media, 0)
            self._cache[part.media] = part.tokens
        while self._cached_tokens > _PROCESSOR_CACHE:
            self._cached_tokens -= self._cache.popitem(last=False)[1]
        self._engine.submit(job)
