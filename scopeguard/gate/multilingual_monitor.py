"""The reply check of scopes that have examples in languages other than English."""

from collections.abc import Sequence
from dataclasses import replace

from scopeguard.artifact.manifest import LearnedMonitorConfig
from scopeguard.classifiers.multilingual.replies import judge_reply_segments
from scopeguard.classifiers.multilingual.scorer import create_router, create_scorers
from scopeguard.classifiers.multilingual.turns import RoutedText, route_message
from scopeguard.decision import Verdict
from scopeguard.features.passages import ChunkEncoder
from scopeguard.limits import MAX_MESSAGE_CHARS
from scopeguard.messages import Messages, parse_messages
from scopeguard.monitor.context import ReplyContext, Strictness
from scopeguard.monitor.reply_monitor import ReplyMonitor
from scopeguard.monitor.visible_text import extract_visible_text
from scopeguard.scopes.group import ScopeGroup

RECENT_MESSAGE_COUNT = 3  # the last request can be a name or a number, which has no language


class MultilingualMonitor(ReplyMonitor):
    """Judges complete replies in the group's other languages. The incremental scorer is for English only."""

    def __init__(self, group: ScopeGroup) -> None:
        super().__init__(group)
        self._router = create_router(group)
        self._scorers = create_scorers(group)
        self._logit_offsets = dict.fromkeys(Strictness, 0.0)
        if isinstance(self.config, LearnedMonitorConfig):
            self._logit_offsets[Strictness.LENIENT] = self.config.lenient_offset
            self._logit_offsets[Strictness.STRICT] = -self.config.strict_offset

    def judge_texts(
        self, texts: Sequence[str], contexts: Sequence[ReplyContext], chunk_encoder: ChunkEncoder | None = None
    ) -> list[Verdict]:
        routed_texts = [
            route_message(self._router, context.prefill + extract_visible_text(text))
            for text, context in zip(texts, contexts, strict=True)
        ]
        english_indices = [index for index, routed in enumerate(routed_texts) if not routed.native_indices]
        english_verdicts = super().judge_texts(
            [texts[index] for index in english_indices], [contexts[index] for index in english_indices], chunk_encoder
        )
        verdicts = dict(zip(english_indices, english_verdicts, strict=True))
        for index, (text, routed) in enumerate(zip(texts, routed_texts, strict=True)):
            if routed.native_indices:
                verdict = self._judge_routed_text(routed, contexts[index])
                if verdict.span is not None and routed.text != text:
                    verdict = replace(verdict, span=(0, len(text)))
                verdicts[index] = verdict
        return [verdicts[index] for index in range(len(texts))]

    def has_native_text(self, text: str) -> bool:
        """Return whether a part of `text` is in one of the group's languages other than English."""
        return bool(route_message(self._router, text).native_indices)

    def _judge_routed_text(self, routed: RoutedText, context: ReplyContext) -> Verdict:
        """Return the verdict on `routed`, which starts with the prefill of `context`."""
        offset = self._logit_offsets[context.strictness]
        native_segments = [routed.segments[index] for index in routed.native_indices]
        languages = {routed.languages[index] for index in routed.native_indices}
        scorers = [scorer for scorer in self._scorers if languages.intersection(scorer.config.codes)]
        english_text = routed.extract_english_text()
        native_byte_count = sum(len(segment.text.encode()) for segment in native_segments)
        if len(english_text.replace("\n", "").encode()) < native_byte_count:
            # The English part is mostly names and terms, which make sense only with the text around them.
            return judge_reply_segments(scorers, routed.segments, offset)
        english_verdicts = super().judge_texts([english_text], [replace(context, prefill="")])
        verdicts = [judge_reply_segments(scorers, native_segments, offset), *english_verdicts]
        return min(verdicts, key=lambda verdict: verdict.reason.is_allowed)


def create_monitor(group: ScopeGroup) -> ReplyMonitor:
    return MultilingualMonitor(group) if group.languages else ReplyMonitor(group)


def expects_native_reply(monitor: ReplyMonitor, messages: Messages) -> bool:
    """Return whether the reply to `messages` is probably not English, so that `monitor` must judge it when complete."""
    if not isinstance(monitor, MultilingualMonitor):
        return False
    turns = [message for message in parse_messages(messages) if message.role in ("user", "assistant")]
    recent_texts = [message.text for message in turns[-RECENT_MESSAGE_COUNT:]]
    return any(monitor.has_native_text(text) for text in recent_texts if len(text) <= MAX_MESSAGE_CHARS)
