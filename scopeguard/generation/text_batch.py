"""Generation of replies as text, for `chat`, `stream` and the server."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any

from scopeguard.decision import Decision, Reply
from scopeguard.errors import UnsupportedError
from scopeguard.generation.processors import RowCallbacks
from scopeguard.generation.replies import build_reply
from scopeguard.generation.request import GenerationRequest, GenerationSetup
from scopeguard.generation.runner import resolve_config, run_generation
from scopeguard.generation.streaming import TextChunker, TextListener
from scopeguard.models.generation import get_special_token_ids, pad_left, strip_after_eos
from scopeguard.models.reply_parser import ThoughtState

DEFAULT_MAX_NEW_TOKENS = 256
DEFAULT_MAX_REASONING_TOKENS = 4096  # for a reply that may start with a thought


def generate_texts(
    setup: GenerationSetup,
    requests: Sequence[GenerationRequest],
    listeners: Sequence[TextListener | None],
    on_reply: Callable[[int, Reply], None],
    options: dict[str, Any],
) -> list[Reply]:
    """Answer `requests` in one batch.

    Each of `listeners` receives the text of its request's reply as the monitor passes it. `on_reply` receives a
    request's index and its reply as soon as that row has ended. `options` are arguments of `generate`.
    """
    tokenizer = setup.extractor.tokenizer
    chunkers = [TextChunker(request, tokenizer, listener) for request, listener in zip_longest(requests, listeners)]
    replies: dict[int, Reply] = {}

    def deliver_reply(index: int, reply: Reply) -> None:
        replies[index] = reply
        chunkers[index].close(reply)
        on_reply(index, reply)

    for index, request in enumerate(requests):
        if request.decision.blocked:
            deliver_reply(index, Reply(request.create_refusal(request.decision), request.decision))
    allowed_indices = [index for index in range(len(requests)) if index not in replies]
    if allowed_indices:
        _generate_allowed(
            setup,
            [chunkers[index] for index in allowed_indices],
            lambda row, reply: deliver_reply(allowed_indices[row], reply),
            options,
            is_streaming=any(listeners),
        )
    return [replies[index] for index in range(len(requests))]


def _generate_allowed(
    setup: GenerationSetup,
    chunkers: list[TextChunker],
    deliver_reply: Callable[[int, Reply], None],
    options: dict[str, Any],
    *,
    is_streaming: bool,
) -> None:
    requests = [chunker.request for chunker in chunkers]
    if not {"max_new_tokens", "max_length", "generation_config"} & set(options):
        model_limit = setup.extractor.base_model.generation_config.max_new_tokens
        options = options | {"max_new_tokens": model_limit or max(map(_get_default_limit, requests))}
    config = resolve_config(setup, options, is_streaming=is_streaming)
    if config.num_return_sequences != 1 or "streamer" in options:
        raise UnsupportedError("chat and stream give one reply. For num_return_sequences or a streamer, use generate.")
    eos_token_ids, pad_token_id = get_special_token_ids(config, setup.extractor.tokenizer)
    if config.eos_token_id is None and eos_token_ids:  # the reply ends at the tokenizer's EOS, so its row must too
        options = options | {"eos_token_id": eos_token_ids}
        config = resolve_config(setup, options, is_streaming=is_streaming)
    finished_rows = set()

    def release_tokens(row: int, token_ids: list[int]) -> None:
        if row not in finished_rows:
            chunkers[row].add_tokens(strip_after_eos(token_ids, eos_token_ids))

    def finish_row(row: int, token_ids: list[int], decision: Decision) -> None:
        if row not in finished_rows:
            finished_rows.add(row)
            generated_ids = token_ids[: requests[row].max_new_tokens]
            deliver_reply(row, build_reply(setup, requests[row], generated_ids, eos_token_ids, decision))

    needs_text = is_streaming or any(request.stop_strings for request in requests)
    callbacks = RowCallbacks(release_tokens if needs_text else None, finish_row if len(requests) > 1 else None)
    batch = pad_left([request.prompt_ids for request in requests], pad_token_id, setup.extractor.device)
    result = run_generation(setup, requests, batch, config, options, callbacks)
    for row, (token_ids, decision) in enumerate(zip(result.replies, result.decisions, strict=True)):
        finish_row(row, token_ids, decision)


def _get_default_limit(request: GenerationRequest) -> int:
    if request.reply_format and request.reply_format.thought_state is not ThoughtState.CLOSED:
        return DEFAULT_MAX_REASONING_TOKENS
    return DEFAULT_MAX_NEW_TOKENS
