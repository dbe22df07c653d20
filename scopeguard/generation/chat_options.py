"""The options of `chat` that belong to one request, and their conversion to a prompt."""

from collections.abc import Mapping, Sequence
from typing import Any, TypedDict

from scopeguard.errors import InputError
from scopeguard.generation.request import GenerationRequest, GenerationSetup
from scopeguard.messages import require_text_content
from scopeguard.models.generation import get_context_length
from scopeguard.models.output_spec import ToolChoice, Tools, parse_output_spec

StopStrings = str | Sequence[str]


class ChatOptions(TypedDict):
    """See `GuardedModel.prepare_request`."""

    stop: StopStrings
    tools: Tools
    tool_choice: ToolChoice
    response_format: Mapping[str, Any] | None
    chat_template_kwargs: Mapping[str, Any] | None


def pop_request_options(options: dict[str, Any]) -> dict[str, Any]:
    """Remove and return the entries of `options` that `prepare_request` takes. The others are for `generate`."""
    return {name: options.pop(name) for name in ("token", *ChatOptions.__annotations__) if name in options}


def attach_prompt(
    setup: GenerationSetup, request: GenerationRequest, messages: Sequence[Mapping[str, Any]], options: ChatOptions
) -> None:
    """Set the prompt, the reply format and the limits of `request`, for its screened `messages` and `options`."""
    require_text_content(messages)
    spec = parse_output_spec(options["tools"], options["tool_choice"], options["response_format"])
    prompt = setup.renderer.render_request(messages, spec, options["chat_template_kwargs"])
    context_length = get_context_length(setup.extractor.base_model)
    if len(prompt.token_ids) >= context_length:
        raise InputError(
            f"The conversation has {len(prompt.token_ids):,} tokens, and the model's context holds {context_length:,}."
        )
    request.prompt_ids = prompt.token_ids
    request.reply_format = prompt.reply_format
    request.max_new_tokens = context_length - len(prompt.token_ids)
    stop = options["stop"]
    request.stop_strings = tuple(filter(None, [stop] if isinstance(stop, str) else stop))
    if prompt.reply_format and spec.is_constrained:
        request.grammar = setup.grammar_compiler.build_grammar(prompt.reply_format)
