"""The reply check of an event stream. Events leave whole and in order, once all their text has passed."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from scopeguard.decision import Decision
from scopeguard.gate.request import GuardedRequest
from scopeguard.server.gate_pool import GatePool
from scopeguard.server.proxy.events import Event
from scopeguard.server.proxy.exchange import EventContent, TextKey, Texts
from scopeguard.server.reply_text import TextKind, check_texts, is_exempt, select_strictest


class _StreamedText:
    """One text of `kind` in the reply to `request`, such as an answer or its reasoning. Checks run on `gate_pool`."""

    def __init__(self, kind: TextKind, request: GuardedRequest, gate_pool: GatePool) -> None:
        self.reply_stream = request.create_reply_stream()
        self.text = ""
        self.cleared_length = 0
        self._kind = kind
        self._gate_pool = gate_pool
        self._fed_length = 0
        self._flushed_length = 0
        self._released_length = 0

    async def append_text(self, text: str) -> None:
        self.text += text
        if is_exempt(self._kind, self.text):
            self.cleared_length = len(self.text)
            return
        new_text = self.text[self._fed_length :]
        self._fed_length = len(self.text)
        if self.reply_stream.needs_check(new_text):
            self._count_released(await self._gate_pool.run_admitted_task(partial(self.reply_stream.feed, new_text)))
        else:
            self._count_released(self.reply_stream.feed(new_text))

    async def flush_text(self) -> None:
        if self._flushed_length < self._fed_length:
            self._flushed_length = self._fed_length
            self._count_released(await self._gate_pool.run_admitted_task(self.reply_stream.flush))

    def _count_released(self, text: str) -> None:
        self._released_length += len(text)
        self.cleared_length = max(self.cleared_length, self._released_length)


@dataclass(frozen=True)
class HeldEvent:
    """An `event` with `content` that may leave once each text in `text_ends` is cleared up to its offset."""

    event: Event
    content: EventContent
    text_ends: dict[_StreamedText, int]

    @property
    def is_cleared(self) -> bool:
        return all(text.cleared_length >= end for text, end in self.text_ends.items())


class StreamChecker:
    """Holds the events of the reply to `request` until their text has passed. Checks run on `gate_pool`.

    Attributes:
        decision: The decision so far. Once it is `blocked`, no event is released.
    """

    def __init__(self, request: GuardedRequest, gate_pool: GatePool) -> None:
        self.decision = request.decision
        self._request = request
        self._gate_pool = gate_pool
        self._texts_by_choice: dict[int, dict[TextKey, _StreamedText]] = {}
        self._passed_snapshots: set[tuple[TextKind, str]] = set()
        self._held_events: deque[HeldEvent] = deque()

    async def add_event(self, event: Event, content: EventContent) -> None:
        """Check the `content` of `event`, and hold the event for `release_events`."""
        text_ends = {}
        for choice_index, deltas in content.deltas.items():
            texts = self._texts_by_choice.setdefault(choice_index, {})
            # A model that has started another text, such as its answer, has ended the earlier ones.
            await self._flush_texts([text for key, text in texts.items() if key not in deltas])
            for key, delta in deltas.items():
                if key not in texts:
                    texts[key] = _StreamedText(key[0], self._request, self._gate_pool)
                await texts[key].append_text(delta)
                self._update_decision(texts[key].reply_stream.decision)
                text_ends[texts[key]] = len(texts[key].text)
        for choice_index in content.flushed_choices:
            await self._flush_texts(list(self._texts_by_choice.get(choice_index, {}).values()))
        await self._check_snapshots(content.snapshots)
        self._held_events.append(HeldEvent(event, content, text_ends))

    def release_events(self) -> Iterator[HeldEvent]:
        """Remove and yield the events that may now be sent."""
        if self.decision.blocked:
            return
        released_count = 0
        for index, held_event in enumerate(self._held_events):
            if not held_event.is_cleared:
                break
            if self.decision.shadow or not held_event.content.precedes_text:
                released_count = index + 1
        for _ in range(released_count):
            yield self._held_events.popleft()

    async def _flush_texts(self, texts: list[_StreamedText]) -> None:
        for text in texts:
            await text.flush_text()
            self._update_decision(text.reply_stream.decision)

    async def _check_snapshots(self, snapshots: Texts) -> None:
        """Check those of `snapshots` that do not repeat text that was streamed or checked."""
        if not snapshots or self.decision.blocked:
            return
        streamed_texts = [text.text for texts in self._texts_by_choice.values() for text in texts.values()]
        new_snapshots = [
            (kind, text)
            for kind, text in snapshots
            if (kind, text) not in self._passed_snapshots
            and not any(text.strip() in streamed_text for streamed_text in streamed_texts)
        ]
        if new_snapshots:
            run_check = partial(check_texts, self._request, new_snapshots)
            self._update_decision(await self._gate_pool.run_admitted_task(run_check))
            self._passed_snapshots.update(new_snapshots)

    def _update_decision(self, decision: Decision) -> None:
        self.decision = select_strictest([self.decision, decision])
