"""Generation on token ids, with the inputs and outputs of transformers' `generate`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from scopeguard.decision import Decision
from scopeguard.errors import UnsupportedError
from scopeguard.generation.outputs import build_output, concatenate_replies
from scopeguard.generation.processors import RowCallbacks
from scopeguard.generation.prompts import DecodedPrompt, validate_batch
from scopeguard.generation.request import GenerationRequest, GenerationSetup
from scopeguard.generation.runner import resolve_config, run_generation
from scopeguard.generation.streaming import StreamerAdapter
from scopeguard.models.generation import get_special_token_ids, pad_left
from scopeguard.models.output_spec import Tools, parse_tools


def generate_tokens(
    setup: GenerationSetup,
    input_ids: Tensor | None,
    tools: Tools,
    screen_prompts: Callable[[Sequence[DecodedPrompt]], list[GenerationRequest]],
    streamer: Any,
    options: dict[str, Any],
) -> tuple[Any, list[Decision]]:
    """Return what `generate` would for `input_ids` and `options`, and the decision on each returned sequence.

    `screen_prompts` runs the gate. A refused row is left out of the model's batch, and continues with the refusal.
    `tools` are those with which the prompts were rendered.
    """
    tokenizer = setup.extractor.tokenizer
    vocabulary_size = setup.extractor.base_model.config.get_text_config().vocab_size
    mask = options.pop("attention_mask", None)
    token_types = options.pop("token_type_ids", None)
    if token_types is not None and token_types.any():
        raise UnsupportedError("generate cannot be guarded with `token_type_ids`: the gate reads only `input_ids`.")
    config = resolve_config(setup, options, is_streaming=streamer is not None)
    eos_token_ids, pad_token_id = get_special_token_ids(config, tokenizer)
    masked_token_id = None if pad_token_id in eos_token_ids else pad_token_id
    input_ids, mask = validate_batch(input_ids, mask, masked_token_id, vocabulary_size)
    parsed_tools = parse_tools(tools)
    tool_text = setup.template.render_tool_text(tools) if tools else ""
    prompts = [
        DecodedPrompt(row_ids[row_mask != 0].tolist(), setup.template, pad_token_id, tool_text)
        for row_ids, row_mask in zip(input_ids, mask, strict=True)
    ]
    requests = screen_prompts(prompts)
    for request, prompt in zip(requests, prompts, strict=True):
        request.reply_format = setup.renderer.create_raw_format(prompt.text, parsed_tools)
    allowed_indices = [index for index, request in enumerate(requests) if not request.decision.blocked]
    is_rewritten = any(requests[index].prompt_ids != prompts[index].token_ids for index in allowed_indices)

    row_requests = [request for request in requests for _ in range(config.num_return_sequences)]
    allowed_rows = [row for row, request in enumerate(row_requests) if not request.decision.blocked]
    decisions = [request.decision for request in row_requests]
    replies: list[list[int]] = [[] for _ in row_requests]
    adapter = StreamerAdapter(streamer, len(row_requests), pad_token_id)

    def finish_row(row: int, reply_ids: list[int], decision: Decision) -> None:
        if decision.blocked:
            refusal = row_requests[row].create_refusal(decision)
            reply_ids = [*tokenizer.encode(refusal, add_special_tokens=False), *eos_token_ids[:1]]
        replies[row] = reply_ids
        decisions[row] = decision
        adapter.close_row(row, reply_ids, is_refused=decision.blocked)

    def release_tokens(index: int, token_ids: list[int]) -> None:
        adapter.extend_row(allowed_rows[index], token_ids)

    if streamer is not None:
        streamer.put(input_ids.repeat_interleave(config.num_return_sequences, 0).cpu())
    for row, request in enumerate(row_requests):
        if request.decision.blocked:
            finish_row(row, [], request.decision)
    output = None
    if allowed_indices:
        allowed_requests = [requests[index] for index in allowed_indices]
        batch = {"input_ids": input_ids[allowed_indices], "attention_mask": mask[allowed_indices]}
        if is_rewritten:
            prompt_rows = [request.prompt_ids for request in allowed_requests]
            batch = pad_left(prompt_rows, pad_token_id, input_ids.device, input_ids.shape[1])
        callbacks = RowCallbacks(None if streamer is None else release_tokens)
        result = run_generation(setup, allowed_requests, batch, config, options, callbacks)
        output = result.output
        for row, reply_ids, decision in zip(allowed_rows, result.replies, result.decisions, strict=True):
            finish_row(row, reply_ids, decision)

    is_refused = [decision.blocked for decision in decisions]
    if any(is_refused) or is_rewritten:
        sequences = concatenate_replies(input_ids, replies, pad_token_id)
        if not config.return_dict_in_generate:
            return sequences, decisions
        prompt_length = input_ids.shape[1]
        output = build_output(sequences, prompt_length, output, allowed_indices, is_refused, config, vocabulary_size)
    if output is not None and config.return_dict_in_generate:
        output.decisions = decisions
    return output, decisions
