"""The model's thread. It shares its time between the vision encoder and the decoder."""

import logging
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue

import torch

from ..metrics import Metrics
from ..model.runner import ModelRunner
from .answer import extend_answers
from .jobs import Encoding, Generation, Job, Resumption
from .scheduler import Scheduler, Step

logger = logging.getLogger(__name__)

# After this many seconds, the encoder yields to the decoder at its next boundary between layers.
_ENCODER_TURN = 0.05


class _AbandonedError(Exception):
    """Nobody waits for the item that is being encoded."""


class Worker:
    """Owns the one thread that runs the model. A fault that ends it is logged, then reported."""

    def __init__(
        self,
        runner: ModelRunner,
        scheduler: Scheduler,
        metrics: Metrics,
        on_crash: Callable[[BaseException], object],
    ) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._metrics = metrics
        self._on_crash = on_crash
        self._inbox: SimpleQueue[Job | Resumption | None] = SimpleQueue()
        self._is_stopping = False
        self._thread = threading.Thread(target=self._run, name="model", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    @contextmanager
    def running(self, job: Job) -> Iterator[None]:
        """Work on `job` for no longer than the block lasts, however the block ends."""
        self._inbox.put(job)
        try:
            yield
        finally:
            job.channel.close()

    def resume(self, job: Generation) -> None:
        self._inbox.put(Resumption(job))

    def stop(self) -> None:
        """End the thread after its current step, and wait for that."""
        self._inbox.put(None)
        self._thread.join()

    @torch.inference_mode()
    def _run(self) -> None:
        try:
            while not self._is_stopping:
                self._take_jobs(wait=self._scheduler.is_idle)
                self._decode()
                self._encode_next()
        except BaseException as error:
            # Logged here because during a shutdown nobody is left to act on `on_crash`.
            logger.exception("The model's thread has stopped")
            self._on_crash(error)

    def _take_jobs(self, *, wait: bool = False) -> None:
        while wait or not self._inbox.empty():
            if job := self._inbox.get():
                self._scheduler.add(job)
            else:
                self._is_stopping = True
            wait = False

    def _decode(self) -> bool:
        """Takes one step, if there is one to take."""
        if step := self._scheduler.next_step():
            self._metrics.batch_size.observe(len(step))
            self._run_step(step)
        return bool(step)

    def _run_step(self, step: Step) -> None:
        asking = {each: piece for each, piece in step.items() if piece.end == len(each)}
        try:
            logits = self._runner.forward(list(step.values()), list(asking.values()))
            results = extend_answers([each.answer for each in asking], logits) if asking else []
        except Exception as error:
            _recover_from(error)
            if len(step) == 1:
                next(iter(step)).job.channel.fail(error)
            else:  # Retry each sequence alone, so that only the one at fault gets the error.
                for sequence, piece in step.items():
                    self._run_step({sequence: piece})
            return
        for sequence, piece in step.items():
            self._scheduler.note_read(sequence, piece)
        for sequence, result in zip(asking, results, strict=True):
            if isinstance(result, Exception):
                sequence.job.channel.fail(result)
            else:
                sequence.job.channel.send(result)
                sequence.is_finished = result.finish_reason is not None

    def _encode_next(self) -> None:
        if (job := self._scheduler.next_encoding()) is None:
            return
        slicer = _TimeSlicer(self._decode_for, job)
        try:
            media = self._runner.encode(job.media, slicer.between_layers)
        except _AbandonedError:
            return
        except Exception as error:
            _recover_from(error)
            job.channel.fail(error)
        else:
            self._metrics.encode.observe(slicer.spent)
            job.channel.send(media)

    def _decode_for(self, seconds: float) -> None:
        until = time.perf_counter() + seconds
        self._take_jobs()
        while self._decode() and time.perf_counter() < until:
            self._take_jobs()


class _TimeSlicer:
    """Gives the decoder as long as the encoder has just had, so that neither starves the other."""

    def __init__(self, decode_for: Callable[[float], None], job: Encoding) -> None:
        self._decode_for = decode_for
        self._job = job
        self._earlier, self._began = 0.0, time.perf_counter()

    @property
    def spent(self) -> float:
        return self._earlier + time.perf_counter() - self._began

    def between_layers(self) -> None:
        if (turn := time.perf_counter() - self._began) >= _ENCODER_TURN:
            self._decode_for(turn)
            self._earlier, self._began = self._earlier + turn, time.perf_counter()
        if self._job.channel.is_closed:
            raise _AbandonedError


def _recover_from(error: Exception) -> None:
    """Frees the failed step's tensors. A kernel fault is raised again, as CUDA cannot recover."""
    if isinstance(error, torch.AcceleratorError):
        raise error
    traceback.clear_frames(error.__traceback__)
