"""A screened request: its decision, its filtered messages, its reply check and its refusal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from scopeguard.decision import Decision
from scopeguard.errors import InputError
from scopeguard.features.passages import ChunkEncoder
from scopeguard.gate.history import filter_history
from scopeguard.gate.multilingual_monitor import expects_native_reply
from scopeguard.gate.refusal import RefusalWriter
from scopeguard.gate.screening import Gate
from scopeguard.messages import Messages, parse_messages
from scopeguard.monitor.context import ReplyContext, create_reply_context
from scopeguard.monitor.reply_stream import ReplyStream


@dataclass(frozen=True)
class GuardedRequest:
    """A screened request, for a caller that has another model answer it.

    If `decision.blocked`, answer with `refusal`. Otherwise send `messages` to the model. Either way, call `finish`.

    Attributes:
        decision: The gate's decision, not yet recorded.
        dropped: The indices of the refused earlier messages, which the model must not see. Empty in shadow mode.
        would_drop: The indices that enforcing drops, also in shadow mode.
        is_vague: Whether the request is allowed though no turn of it is in scope on its own.
        is_priority: Whether it is a priority request without a prefill, whose reply need not be in scope.
        source: The messages as the caller passed them.
        gate: The gate that decided, of the `granted_gates`.
    """

    decision: Decision
    dropped: frozenset[int]
    would_drop: frozenset[int]
    is_vague: bool
    is_priority: bool
    source: Messages = field(repr=False)
    gate: Gate = field(repr=False)
    granted_gates: Sequence[Gate] = field(repr=False)
    refusal_writer: RefusalWriter = field(repr=False)
    _record_decision: Callable[[Decision], Decision] = field(repr=False)

    @property
    def refusal(self) -> str:
        """The text for a refused request or reply. For a reply, call `finish` first, which runs `on_refusal`."""
        return self.refusal_writer.text or self.refusal_writer.create_text(self.decision)

    @property
    def messages(self) -> list[dict[str, Any]]:
        """The messages for the model: without refused history, and with role markers escaped."""
        return self.filter_messages(self.source)

    @property
    def defers_reply_check(self) -> bool:
        """Whether the reply is judged only when it is complete, as one that is not English must be."""
        return expects_native_reply(self.gate.monitor, self.source)

    @cached_property
    def reply_context(self) -> ReplyContext:
        """What the monitor reads of the conversation."""
        messages = [message for message in parse_messages(self.source) if message.index not in self.would_drop]
        return create_reply_context(messages, self.decision, is_vague=self.is_vague)

    def filter_messages(self, messages: Messages) -> list[dict[str, Any]]:
        """Return `messages` without the indices in `dropped`, and with role markers escaped."""
        if self.decision.blocked:
            raise InputError("The request was refused, so nothing may be passed on. Send its `refusal` back.")
        return filter_history(messages, self.dropped, self.gate.template)

    def require_reply_check(self) -> None:
        """Raise `UnsupportedError` now if `check_reply` would."""
        self.gate.monitor.require_calibration()

    def check_reply(self, text: str) -> Decision:
        """Return the request's decision, unless the reply `text` is out of scope. Nothing is recorded.

        The decision on a blocked reply has no `span`, which would quote the withheld text to the client.
        """
        return self._check_reply(text)

    def create_reply_stream(self) -> ReplyStream:
        """Return a checker for one streamed text. Pass its final `decision` to `finish`."""
        self.require_reply_check()
        return ReplyStream(
            self.decision,
            self.gate.monitor,
            self.reply_context,
            self.gate.template,
            self._check_reply,
            is_deferred=self.defers_reply_check,
        )

    def finish(self, reply: str | None = None, *, decision: Decision | None = None) -> Decision:
        """Record and return the final decision. If it is blocked, `on_refusal` runs, unless it already has.

        Args:
            reply: The reply to check first, if there is one.
            decision: The final decision, if `check_reply` or a reply stream has already made it.
        """
        if reply is not None:
            if decision is not None:
                raise InputError("Pass `reply` or `decision` to finish, not both.")
            decision = self.check_reply(reply)
        if decision is None:
            decision = self.decision
        if decision.blocked:
            self.refusal_writer.create_text(decision)
        return self._record_decision(decision)

    def score_reply(self, text: str, chunk_encoder: ChunkEncoder | None = None) -> Decision:
        """Return the monitor's own decision on the reply `text`, or the request's if that is not allowed."""
        if not self.decision.allowed:
            return self.decision
        (message,) = parse_messages([{"role": "assistant", "content": text}])
        with torch.inference_mode():
            decision = self.gate.check_reply(message, self.reply_context, chunk_encoder, is_priority=self.is_priority)
        return replace(decision, shadow=self.decision.shadow)

    def _check_reply(self, text: str, chunk_encoder: ChunkEncoder | None = None) -> Decision:
        reply_decision = self.score_reply(text, chunk_encoder)
        if reply_decision.allowed or not self.decision.allowed:
            return self.decision
        return replace(reply_decision, span=None) if reply_decision.blocked else reply_decision
