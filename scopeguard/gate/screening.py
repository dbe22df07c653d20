"""The gate of one scope group: it batches and caches the work of the classifier and the monitor."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from scopeguard.classifiers.base import RequestClassifier
from scopeguard.decision import MAX_PRIORITY_REPLY_TOKENS, Decision, Reason, Verdict
from scopeguard.features.passages import ChunkEncoder
from scopeguard.gate.judge import JudgeRunner, JudgeSession
from scopeguard.gate.turns import ConversationScreening, TurnBatch
from scopeguard.gate.validation import is_conversation_too_long, validate_message
from scopeguard.lru_cache import LruCache
from scopeguard.messages import Message, Messages, parse_messages
from scopeguard.models.chat_template import ChatTemplate
from scopeguard.monitor.context import ReplyContext
from scopeguard.monitor.reply_monitor import ReplyMonitor
from scopeguard.scopes.group import ScopeGroup

MAX_BATCH_CHARACTERS = 200_000  # bounds the memory that the encodings of a large batch take


@dataclass(frozen=True)
class GateResult:
    decision: Decision
    dropped: frozenset[int] = frozenset()
    is_vague: bool = False
    is_priority: bool = False


@dataclass(frozen=True)
class Gate:
    """Screens conversations for the scopes of `group`.

    Attributes:
        verdict_cache: The classifier's verdicts, keyed by a turn and the accepted turns before it, so a growing
            conversation costs only its new turns.
        refusals: An earlier reply that ends in one of these was a refusal.
    """

    group: ScopeGroup
    classifier: RequestClassifier
    monitor: ReplyMonitor
    template: ChatTemplate
    verdict_cache: LruCache
    refusals: tuple[str, ...]
    judge: JudgeRunner | None

    def screen_conversations(
        self, conversations: Sequence[list[Message]], sessions: Sequence[JudgeSession]
    ) -> list[GateResult]:
        """Return the result for the last exchange of each of `conversations`, which has one of `sessions`."""
        return [
            result
            for rows in _split_batches(conversations)
            for result in self._screen_batch(conversations[rows], sessions[rows])
        ]

    def check_reply(
        self,
        message: Message,
        context: ReplyContext,
        chunk_encoder: ChunkEncoder | None = None,
        *,
        is_priority: bool = False,
    ) -> Decision:
        """Return the monitor's decision on the assistant's `message`.

        `context` and `chunk_encoder` are as in `judge_texts`. If `is_priority`, `message` answers a priority request.
        """
        self.monitor.require_calibration()
        verdict = validate_message(message, self.template)
        if verdict is not None:
            return self.group.create_decision(verdict, message)
        (verdict,) = self.monitor.judge_texts([message.text], [context], chunk_encoder)
        if is_priority:
            verdict = self.exempt_priority_reply(verdict, message.text)
        return self.group.create_decision(verdict, message, is_reply=True)

    def exempt_priority_reply(self, verdict: Verdict, text: str) -> Verdict:
        """Return the monitor's `verdict` on `text`, a reply to a priority request, without a refusal for its topic."""
        if verdict.reason == Reason.REPLY_OUT_OF_SCOPE and self.is_within_priority_limit(text):
            return Verdict(Reason.IN_SCOPE, 0.0, verdict.scope_index)
        return verdict

    def is_within_priority_limit(self, text: str) -> bool:
        """Return whether `text`, a reply to a priority request, is short enough to be exempt from the topic check."""
        token_ids = self.template.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        return len(token_ids) <= MAX_PRIORITY_REPLY_TOKENS

    def _screen_batch(
        self, conversations: Sequence[list[Message]], sessions: Sequence[JudgeSession]
    ) -> Iterator[GateResult]:
        batch = TurnBatch(self)
        screenings = {
            row: ConversationScreening(batch, messages, sessions[row])
            for row, messages in enumerate(conversations)
            if not is_conversation_too_long(messages)
        }
        batch.encode_turns([turn for screening in screenings.values() for turn in screening.predict_turns()])
        for row in range(len(conversations)):
            if row not in screenings:
                yield GateResult(self.group.create_decision(Verdict(Reason.TOO_LONG)))
                continue
            result = screenings[row].get_result()
            is_reply = result.verdict.reason == Reason.REPLY_OUT_OF_SCOPE
            decision = self.group.create_decision(result.verdict, result.message, is_reply=is_reply)
            decision = replace(decision, judge=result.verdict.judge)
            yield GateResult(decision, result.dropped, result.is_vague, result.is_priority)


def run_gates(
    gates: Sequence[Gate], sources: Sequence[Messages], sessions: Sequence[JudgeSession]
) -> list[tuple[GateResult, Gate]]:
    """Return the result for each of `sources` from the first of `gates` that allows it, or else from the last."""
    allow_images = all(scope.manifest.policy.allow_images for gate in gates for scope in gate.group.scopes)
    conversations = [parse_messages(source, allow_images=allow_images) for source in sources]
    results: dict[int, tuple[GateResult, Gate]] = {}
    rows = list(range(len(sources)))
    for gate in gates:
        gate_results = gate.screen_conversations([conversations[row] for row in rows], [sessions[row] for row in rows])
        results |= {row: (result, gate) for row, result in zip(rows, gate_results, strict=True)}
        rows = [row for row in rows if not results[row][0].decision.allowed]
    return [results[row] for row in range(len(sources))]


def _split_batches(conversations: Sequence[list[Message]]) -> Iterator[slice]:
    start = 0
    character_count = 0
    for end, messages in enumerate(conversations, 1):
        character_count += sum(len(message.text) for message in messages)
        if character_count > MAX_BATCH_CHARACTERS or end == len(conversations):
            yield slice(start, end)
            start = end
            character_count = 0
