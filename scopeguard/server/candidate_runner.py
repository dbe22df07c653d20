"""The background comparison of candidate versions with the enforced ones."""

import logging
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from scopeguard.gate.candidate import Candidate
from scopeguard.gate.request import GuardedRequest
from scopeguard.server.fields import JsonObject
from scopeguard.server.metrics import Metrics

MAX_PENDING_COMPARISONS = 64

logger = logging.getLogger("scopeguard.server")


class CandidateRunner:
    """Runs `candidate` on one thread, and counts its decisions in `metrics`. It skips requests when it falls behind."""

    def __init__(self, candidate: Candidate, metrics: Metrics, *, log_prompts: bool) -> None:
        self.candidate = candidate
        self._metrics = metrics
        self._log_prompts = log_prompts
        self._executor = ThreadPoolExecutor(1, "scopeguard-candidate")
        self._pending_slots = threading.Semaphore(MAX_PENDING_COMPARISONS)
        self._is_closed = False

    def submit_request(self, request: GuardedRequest, on_result: Callable[[JsonObject | None], None]) -> None:
        """Call `on_result` once with the log's `candidate` field for `request`, which is None if it was skipped."""
        if self._is_closed or not self._pending_slots.acquire(blocking=False):
            self._metrics.skipped_candidate_checks.inc()
            on_result(None)
            return
        self._executor.submit(lambda: on_result(self._compare_request(request)))

    def close(self) -> None:
        """Skip the pending comparisons, and wait until each has reported its result."""
        self._is_closed = True
        self._executor.shutdown()

    def _compare_request(self, request: GuardedRequest) -> JsonObject | None:
        decision = None
        try:
            if not self._is_closed:
                decision = self.candidate.check_request(request)
        except Exception:
            logger.exception("The candidate's check failed.")
        finally:
            self._pending_slots.release()
        if decision is None:
            self._metrics.skipped_candidate_checks.inc()
            return None
        disagrees = decision.allowed != request.decision.allowed
        self._metrics.count_candidate_decision(decision, request.decision.scope, disagrees=disagrees)
        return decision.to_dict(text=self._log_prompts) | {"disagrees": disagrees}
