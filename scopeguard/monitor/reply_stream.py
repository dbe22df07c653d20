"""The reply check for text that another model streams."""

from collections import deque
from collections.abc import Callable, Iterator

import torch

from scopeguard.decision import Decision
from scopeguard.features.passages import ChunkEncoder
from scopeguard.limits import MAX_MESSAGE_CHARS
from scopeguard.models.chat_template import ChatTemplate
from scopeguard.monitor.context import ReplyContext
from scopeguard.monitor.reply_monitor import ReplyMonitor
from scopeguard.monitor.scorer import ReplyScorer
from scopeguard.monitor.visible_text import starts_like_json
from scopeguard.monitor.words import Word, iterate_words

FIRST_CHECK_TOKENS = 12  # later checks run when a chunk is complete
MARKER_LOOKBEHIND_CHARACTERS = 256  # longer than any role marker

CheckReply = Callable[[str, ChunkEncoder], Decision]


class ReplyStream:
    """Releases a streamed reply as the monitor clears it. `GuardedRequest.create_reply_stream` creates one.

    The incremental scores determine only what is released and when to stop. Every decision comes from the check of a
    whole reply, which reuses the chunks that the stream has encoded. One thread at a time may use a stream.

    Attributes:
        decision: The decision so far, not recorded. Once it is `blocked`, nothing more is released.
    """

    def __init__(
        self,
        decision: Decision,
        monitor: ReplyMonitor,
        context: ReplyContext,
        template: ChatTemplate,
        check_reply: CheckReply,
        *,
        is_deferred: bool = False,
    ) -> None:
        self.decision = decision
        self._template = template
        self._check_reply = check_reply
        self._encoder = monitor.create_chunk_encoder()
        self._is_incremental = not (decision.shadow or is_deferred)  # if false, only `flush` judges the text
        self._monitor = monitor
        self._context = context
        self._scorer: ReplyScorer | None = None  # created by the first check, since that runs the model
        self._scored_token_count = 0
        self._has_encoded_text = False
        self._token_ids: list[int] = []
        self._pending_words: deque[tuple[int, int]] = deque()  # each word's end, in tokens and in characters
        self._text = ""
        self._normalized_length = 0
        # The lengths of prefixes of `_text`.
        self._tokenized_length = 0
        self._searched_length = 0
        self._judged_length = 0
        self._released_length = 0

    def needs_check(self, text: str) -> bool:
        """Return whether `feed(text)` would run the model. This call does not run it, and changes no state."""
        if self.decision.blocked or not self._is_incremental:
            return False
        token_count = len(self._token_ids)
        for word in self._iterate_words(text):
            token_count += len(word.token_ids)
            if self._count_scorable_tokens(token_count) > self._scored_token_count:
                return True
        return False

    def feed(self, text: str) -> str:
        """Append `text` to the reply, and return the text that is newly cleared, which is often empty."""
        if self.decision.blocked:
            return ""
        if self.decision.shadow:
            if len(self._text) <= MAX_MESSAGE_CHARS:  # beyond that, the decision is `too_long` whatever follows
                self._text += text
            return text
        if self._is_incremental and len(self._text) + len(text) <= MAX_MESSAGE_CHARS:
            for word in self._iterate_words(text):
                self._append_word(word)
        self._text += text
        if max(len(self._text), self._normalized_length) > MAX_MESSAGE_CHARS:
            return self.flush()
        token_count = self._count_scorable_tokens(len(self._token_ids))
        if not self._is_incremental or token_count <= self._scored_token_count:
            return ""
        return self._check_tokens(token_count)

    def flush(self) -> str:
        """Judge all the text so far as a complete reply, and return the rest of it unless `decision` is `blocked`."""
        if not self.decision.blocked and self._judged_length < len(self._text):
            self.decision = self._check_reply(self._text, self._encoder)
            self._judged_length = len(self._text)
        if self.decision.blocked or self.decision.shadow:
            return ""
        return self._release_text(len(self._text))

    def _iterate_words(self, text: str) -> Iterator[Word]:
        """Yield the words that `text` completes."""
        extractor = self._encoder.projection.extractor
        return iterate_words(extractor, self._text + text, self._tokenized_length, len(self._text))

    def _append_word(self, word: Word) -> None:
        self._token_ids += word.token_ids
        self._tokenized_length = word.end
        self._normalized_length += word.normalized_length
        # Decoded text is scored after the end of the reply, so only `flush` can release an encoded run.
        self._has_encoded_text |= word.has_encoded_text
        if not self._has_encoded_text:
            self._pending_words.append((len(self._token_ids), word.end))

    def _count_scorable_tokens(self, token_count: int) -> int:
        """Return how many of the first `token_count` tokens a check would score."""
        if token_count < FIRST_CHECK_TOKENS:
            return 0
        return max(FIRST_CHECK_TOKENS, self._encoder.count_chunked_tokens(token_count))

    def _check_tokens(self, token_count: int) -> str:
        """Score the first `token_count` tokens, and return the words that passed checks newly cover."""
        if starts_like_json(self._text):
            self._is_incremental = False
            return ""
        search_start = max(0, self._searched_length - MARKER_LOOKBEHIND_CHARACTERS)
        self._searched_length = len(self._text)
        if self._template.find_marker(self._text[search_start:]):
            return self.flush()
        with torch.inference_mode():
            if self._scorer is None:
                (self._scorer,) = self._monitor.create_scorers([self._context], is_generated=False)
            self._scorer.add_tokens(self._encoder.encode_tokens(self._token_ids, self._scored_token_count, token_count))
        self._scored_token_count = token_count
        if self._scorer.has_failed:
            self._is_incremental = False
            self.decision = self._check_reply(self._text[: self._tokenized_length], self._encoder)
            return ""
        if self._scorer.passed_token_count < FIRST_CHECK_TOKENS:
            return ""  # a check of only a few tokens can pass on any topic
        end = 0
        while self._pending_words and self._pending_words[0][0] <= self._scorer.passed_token_count:
            _, end = self._pending_words.popleft()
        return self._release_text(end)

    def _release_text(self, end: int) -> str:
        start = self._released_length
        self._released_length = max(start, end)
        return self._text[start:end]
