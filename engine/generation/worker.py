"""The model's thread, which carries out the scheduler's steps."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue

from ..metrics import Metrics
from ..model.runner import ModelRunner
from .jobs import Encoding, Job, Sequence
from .scheduler import Scheduler


class Worker:
    def __init__(self, runner: ModelRunner, metrics: Metrics) -> None:
        self._runner = runner
        self._metrics = metrics
        self._scheduler = Scheduler()
        self._inbox: SimpleQueue[Job | None] = SimpleQueue()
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

    def stop(self) -> None:
        """End the thread after its current step, and wait for that."""
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        is_busy = False
        while self._take_jobs(wait=not is_busy):
            is_busy = self._step()

    def _take_jobs(self, *, wait: bool) -> bool:
        """Pass new jobs to the scheduler. False means that it is time to stop."""
        while wait or not self._inbox.empty():
            job = self._inbox.get()
            if job is None:
                return False
            self._scheduler.add(job)
            wait = False
        return True

    def _step(self) -> bool:
        step = self._scheduler.next_step()
        if step is None:
            return False
        if step.prefill:
            self._advance(step.prefill)
        for sequence in step.decode:
            self._advance(sequence)
        if step.encode:
            self._encode(step.encode)
        return True

    def _advance(self, sequence: Sequence) -> None:
        with _failing_alone(sequence):
            if sequence.context is None:
                logits, sequence.context = self._runner.prefill(sequence.prompt)
            else:
                logits = self._runner.decode(sequence.context, sequence.answer.token_ids[-1])
            delta = sequence.answer.extend(logits)
            sequence.channel.send(delta)
            if delta.finish_reason:
                sequence.channel.close()
                sequence.context = None  # A slow reader should not hold the device's memory.

    def _encode(self, encoding: Encoding) -> None:
        with _failing_alone(encoding):
            with self._metrics.encode.time():
                media = self._runner.encode(encoding.media)
            encoding.channel.send(media)


@contextmanager
def _failing_alone(job: Job) -> Iterator[None]:
    """An error ends the job that met it. The thread goes on with the others."""
    try:
        yield
    except Exception as error:
        job.channel.send(error)
        job.channel.close()
