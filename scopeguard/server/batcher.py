"""A worker thread that generates the replies to queued requests, in batches."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

from scopeguard.decision import Reply
from scopeguard.generation.request import GenerationRequest
from scopeguard.guarded_model import GuardedModel
from scopeguard.server.protocol import ApiError

BATCH_TIMEOUT_SECONDS = 0.25  # how long a batch waits for requests that are still in the gate
MAX_BATCH_PROMPT_TOKENS = 16_384  # including padding


@dataclass(eq=False)
class QueuedRequest:
    """An allowed request. `listener` receives chunks of its reply, and `reply_future` the complete reply."""

    generation_request: GenerationRequest
    sampling_options: dict[str, Any]
    listener: Callable[[str], None] | None
    reply_future: Future[Reply] = field(default_factory=Future)


class Batcher:
    """Queues up to `max_queue_size` requests, and runs them on `guarded_model` in batches of up to `max_batch_size`."""

    def __init__(self, guarded_model: GuardedModel, max_batch_size: int, max_queue_size: int) -> None:
        self._guarded_model = guarded_model
        self._max_batch_size = max_batch_size
        self._max_queue_size = max_queue_size
        self.queue: list[QueuedRequest] = []
        self._incoming_count = 0
        self._condition = threading.Condition()
        self._worker: threading.Thread | None = None

    def track_incoming_request(self) -> AbstractContextManager[None]:
        """Delay the next batch, by at most `BATCH_TIMEOUT_SECONDS`, for a request that may be submitted soon."""
        return self._add_incoming_count(1)

    def suspend_tracking(self) -> AbstractContextManager[None]:
        """Inside `track_incoming_request`, do not delay batches while the request waits for the judge."""
        return self._add_incoming_count(-1)

    def submit_request(self, request: QueuedRequest) -> None:
        """Append `request` to the queue. Raise a 429 error if the queue is full."""
        with self._condition:
            active_count = sum(
                not queued_request.generation_request.cancelled.is_set() for queued_request in self.queue
            )
            if active_count >= self._max_queue_size:
                raise ApiError(429, "The queue is full. Try again shortly.", "queue_full")
            self.queue.append(request)
            if self._worker is None:
                self._worker = threading.Thread(target=self._run_worker, name="scopeguard-batcher", daemon=True)
                self._worker.start()
            self._condition.notify()

    @contextmanager
    def _add_incoming_count(self, count: int) -> Iterator[None]:
        with self._condition:
            self._incoming_count += count
            self._condition.notify()
        try:
            yield
        finally:
            with self._condition:
                self._incoming_count -= count
                self._condition.notify()

    def _run_worker(self) -> None:
        while True:
            if batch := self._dequeue_batch():
                self._generate_replies(batch)

    def _dequeue_batch(self) -> list[QueuedRequest]:
        """Remove and return the oldest request, and the later ones that can share its batch."""
        with self._condition:
            self._condition.wait_for(lambda: self.queue)
            self._condition.wait_for(
                lambda: not self._incoming_count or len(self.queue) >= self._max_batch_size, BATCH_TIMEOUT_SECONDS
            )
            batch: list[QueuedRequest] = []
            for request in list(self.queue):
                if request.generation_request.cancelled.is_set():
                    self.queue.remove(request)
                    request.reply_future.cancel()
                elif not batch or self._can_join_batch(request, batch):
                    self.queue.remove(request)
                    if request.reply_future.set_running_or_notify_cancel():
                        batch.append(request)
            return batch

    def _can_join_batch(self, request: QueuedRequest, batch: list[QueuedRequest]) -> bool:
        """Return whether `request` has the sampling options of `batch`, and keeps it within the size limits."""
        if request.sampling_options != batch[0].sampling_options:
            return False
        extended_batch = [*batch, request]
        batch_size = len(extended_batch)
        max_prompt_length = max(len(queued_request.generation_request.prompt_ids) for queued_request in extended_batch)
        if batch_size > self._max_batch_size or max_prompt_length * batch_size > MAX_BATCH_PROMPT_TOKENS:
            return False
        # Finished rows still advance, so the context must hold the longest prompt plus the longest reply.
        return max_prompt_length + _get_max_new_tokens(extended_batch) <= self._guarded_model.context_length

    def _generate_replies(self, batch: list[QueuedRequest]) -> None:
        try:
            self._guarded_model.generate_replies(
                [request.generation_request for request in batch],
                [request.listener for request in batch],
                lambda row_index, reply: batch[row_index].reply_future.set_result(reply),
                max_new_tokens=_get_max_new_tokens(batch),
                **batch[0].sampling_options,
            )
        except Exception as error:
            for request in batch:
                if not request.reply_future.done():
                    request.reply_future.set_exception(error)


def _get_max_new_tokens(batch: list[QueuedRequest]) -> int:
    return max(request.generation_request.max_new_tokens or 1 for request in batch)
