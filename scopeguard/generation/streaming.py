"""Delivery of a reply's tokens once the monitor has passed them: to a transformers streamer, or as text."""

import queue
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from tokenizers.decoders import DecodeStream

from scopeguard.decision import Decision, Reply
from scopeguard.generation.request import GenerationRequest
from scopeguard.models.reply_parser import ReplyParser

TextListener = Callable[[str], None]


class StreamerAdapter:
    """Sends `streamer`, unless it is None, one token of every row at a time, as `generate` does."""

    def __init__(self, streamer: Any, row_count: int, pad_token_id: int) -> None:
        self._streamer = streamer
        self._pad_token_id = pad_token_id
        self._rows: list[list[int]] = [[] for _ in range(row_count)]
        self._open_rows = set(range(row_count))
        self._sent_count = 0

    def extend_row(self, row: int, token_ids: list[int]) -> None:
        """`token_ids` are the next tokens of the row's reply that may be shown."""
        self._rows[row] += token_ids
        self._send_tokens()

    def close_row(self, row: int, token_ids: list[int], *, is_refused: bool) -> None:
        """`token_ids` is the row's whole reply, or a refusal, which follows the tokens that were already sent."""
        sent_ids = self._rows[row][: self._sent_count] if is_refused else []
        self._rows[row] = sent_ids + token_ids
        self._open_rows.discard(row)
        self._send_tokens()

    def _send_tokens(self) -> None:
        if self._streamer is None:
            return
        ready_count = min((len(self._rows[row]) for row in self._open_rows), default=max(map(len, self._rows)))
        for step in range(self._sent_count, ready_count):
            self._streamer.put(
                torch.tensor([row[step] if step < len(row) else self._pad_token_id for row in self._rows])
            )
            self._sent_count += 1


def cut_at_stop_string(text: str, stop_strings: Sequence[str]) -> str:
    """Return `text` up to the first occurrence of any of `stop_strings`."""
    offsets = [text.find(stop_string) for stop_string in stop_strings]
    return text[: min((offset for offset in offsets if offset >= 0), default=len(text))]


class TextChunker:
    """Converts a growing reply to chunks of text. It holds back a partial character or a partial stop string."""

    def __init__(self, request: GenerationRequest, tokenizer: Any, listener: TextListener | None) -> None:
        self.request = request
        self._tokenizer = tokenizer
        self._parser = ReplyParser(request.reply_format, ()) if request.reply_format else None
        self._listener = listener or (lambda text: None)
        self._decoder = DecodeStream(skip_special_tokens=True)
        self._reply_ids: list[int] = []
        self._held_text = ""
        self._sent_length = 0

    def add_tokens(self, token_ids: list[int]) -> None:
        """`token_ids` are the next tokens of the reply that may be shown, without EOS."""
        self._held_text += self._decode_answer(token_ids)
        if cut_at_stop_string(self._held_text, self.request.stop_strings) != self._held_text:
            self.request.cancelled.set()
            return
        held_length = max(map(len, self.request.stop_strings), default=1) - 1
        ready_length = max(0, len(self._held_text) - held_length)
        self._send_text(self._held_text[:ready_length])
        self._held_text = self._held_text[ready_length:]

    def close(self, reply: Reply) -> None:
        if reply.decision.blocked:
            self._listener(f"\n\n{reply.text}" if self._sent_length else reply.text)
        else:
            self._send_text(reply.text[self._sent_length :])

    def _decode_answer(self, token_ids: list[int]) -> str:
        """Return the text that `token_ids` add to the answer."""
        if self._parser is None:
            backend_tokenizer = self._tokenizer.backend_tokenizer
            return "".join(self._decoder.step(backend_tokenizer, token_id) or "" for token_id in token_ids)
        self._reply_ids += token_ids
        self._parser.read_tokens(self._reply_ids)
        return self._parser.answer[self._sent_length + len(self._held_text) :]

    def _send_text(self, text: str) -> None:
        if text:
            self._listener(text)
            self._sent_length += len(text)


class Stream(Iterator[str]):
    """A reply in chunks of text. Closing it, or dropping it, stops generation.

    `decision` is the gate's at first, and final once the stream is exhausted, when `reply` is set too.
    """

    def __init__(
        self, decision: Decision, cancelled: threading.Event, generate_reply: Callable[[TextListener], Reply]
    ) -> None:
        self.decision = decision
        self.reply: Reply | None = None
        self._cancel = weakref.finalize(self, cancelled.set)
        self._events: queue.SimpleQueue[str | Reply | BaseException] = queue.SimpleQueue()
        self._thread = threading.Thread(
            target=_produce_events, args=(generate_reply, self._events), name="scopeguard-stream"
        )
        self._thread.start()

    def __next__(self) -> str:
        if not self._cancel.alive:
            raise StopIteration
        event = self._events.get()
        if isinstance(event, str):
            return event
        self.close()
        if isinstance(event, BaseException):
            raise event
        self.reply = event
        self.decision = event.decision
        raise StopIteration

    def close(self) -> None:
        self._cancel()
        self._thread.join()

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _produce_events(generate_reply: Callable[[TextListener], Reply], events: "queue.SimpleQueue[Any]") -> None:
    try:
        events.put(generate_reply(events.put))
    except BaseException as error:
        events.put(error)
