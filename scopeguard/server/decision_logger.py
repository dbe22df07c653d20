"""The decision log: one JSON line for each decision."""

import json
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from scopeguard.decision import Decision
from scopeguard.gate.request import GuardedRequest
from scopeguard.messages import Messages, get_block_text, parse_messages
from scopeguard.server.candidate_runner import CandidateRunner
from scopeguard.server.metrics import Metrics
from scopeguard.server.output import STDOUT_DESCRIPTOR, BackgroundWriter, FileSink, StreamSink
from scopeguard.server.screening import Caller, ScreenedRequest
from scopeguard.server.settings import Settings

RecordFormatter = Callable[[dict[str, Any]], str]

logger = logging.getLogger("scopeguard.server")


class DecisionLogger:
    """Writes decisions to `settings.log`, else to standard output, and counts them in `metrics`.

    `format_record` serializes one record as one line. A line waits for its result from `candidate_runner`.
    """

    def __init__(
        self,
        settings: Settings,
        metrics: Metrics,
        format_record: RecordFormatter,
        candidate_runner: CandidateRunner | None,
    ) -> None:
        self._candidate_runner = candidate_runner
        self._log_prompts = settings.log_prompts
        self._metrics = metrics
        self._format_record = format_record
        sink = StreamSink(STDOUT_DESCRIPTOR, "standard output")
        if settings.log:
            sink = FileSink(Path(settings.log))
        self._writer = BackgroundWriter(sink, on_drop=metrics.dropped_log_lines.inc)

    def log_screened_request(self, route: str, screened: ScreenedRequest, decision: Decision) -> None:
        """Record the final `decision` on `screened`, a request to `route`, with the changes made to the request."""
        self.log_decision(route, screened.caller, decision, screened.guarded, screened.describe_changes())

    def log_decision(
        self,
        route: str,
        caller: Caller,
        decision: Decision,
        request: GuardedRequest | None,
        changes: dict[str, Any] | None = None,
    ) -> None:
        """Record the final `decision` on what `caller` sent to `route`, and any `changes`, without blocking.

        `request` is None for a reply that came without its conversation.
        """
        elapsed_seconds = time.perf_counter() - caller.start_time
        self._metrics.decisions.labels(decision.scope, str(decision.allowed).lower(), decision.reason.value).inc()
        self._metrics.request_seconds.labels(route).observe(elapsed_seconds)
        if request is not None:
            self._metrics.count_gate_decision(request.decision)
        record = {
            "time": datetime.now(UTC).isoformat(),
            "request_id": caller.request_id,
            "route": route,
            "subject": caller.claims.subject,
            "token_id": caller.claims.id,
            **decision.to_dict(text=self._log_prompts),
            **(changes or {}),
            "seconds": round(elapsed_seconds, 4),
        }
        if self._log_prompts:
            record |= _describe_conversation(request.source if request else [])

        def write_record(**extra_fields: Any) -> None:
            fields = record | extra_fields
            if self._log_prompts:  # a message may quote the token
                fields = json.loads(json.dumps(fields).replace(caller.token, "[POLICY_TOKEN]"))
            self._writer.write(f"{self._format_record(fields)}\n".encode())

        runner = self._candidate_runner
        if runner and request and runner.candidate.applies_to(request):
            runner.submit_request(request, lambda candidate_field: write_record(candidate=candidate_field))
        else:
            write_record()

    def flush(self) -> None:
        """At shutdown, wait with a timeout until the buffered lines are written. Log a warning if some are not."""
        if self._candidate_runner:
            self._candidate_runner.close()
        unwritten_count = self._writer.wait_until_drained()
        if unwritten_count:
            logger.warning("The decision log is blocked: %d lines were not written.", unwritten_count)


def _describe_conversation(messages: Messages) -> dict[str, Any]:
    """Return the last user's `text`, and all `messages` as the gate read them. Other content keeps only its type."""
    parsed_messages = parse_messages(messages)
    logged_messages = []
    for message in parsed_messages:
        content: str | list[dict[str, Any]] = message.text
        if not message.is_readable and not isinstance(messages, str):
            content = [_describe_part(part) for part in messages[message.index]["content"]]
        logged_messages.append({"role": message.role, "content": content})
    user_texts = (message.text for message in reversed(parsed_messages) if message.role == "user")
    return {"text": next(user_texts, ""), "messages": logged_messages}


def _describe_part(part: Any) -> dict[str, Any]:
    text = get_block_text(part)
    if text is not None:
        return {"type": "text", "text": text}
    return {"type": part.get("type") if isinstance(part, dict) else None}
