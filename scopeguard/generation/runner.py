"""The one place that calls the model's `generate` for a guarded request."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor
from transformers import LogitsProcessorList, StoppingCriteriaList, StopStringCriteria

from scopeguard.decision import Decision
from scopeguard.errors import UnsupportedError
from scopeguard.generation.constraints import GrammarLogitsProcessor
from scopeguard.generation.guidance import Guidance
from scopeguard.generation.processors import GuardLogitsProcessor, GuardStoppingCriteria, RowCallbacks
from scopeguard.generation.request import GenerationRequest, GenerationSetup
from scopeguard.generation.tracker import ReplyTracker
from scopeguard.models.generation import get_special_token_ids, require_single_sequence, resolve_generation_config
from scopeguard.models.hooks import activate_hooks


class GenerationResult(NamedTuple):
    output: Any  # as `generate` returned it
    replies: list[list[int]]  # the new token ids of each returned sequence
    decisions: list[Decision]


def resolve_config(setup: GenerationSetup, options: Mapping[str, Any], *, is_streaming: bool) -> Any:
    """Return the generation config for the `generate` arguments `options`. Raises if it cannot be guarded."""
    requires_stepwise = bool(setup.guidance or setup.monitor)
    config = resolve_generation_config(setup.extractor.base_model, options, requires_stepwise=requires_stepwise)
    if is_streaming and config.num_beams > 1:
        raise UnsupportedError("Beam search cannot be streamed. Set num_beams=1.")
    return config


def run_generation(
    setup: GenerationSetup,
    requests: list[GenerationRequest],
    batch: dict[str, Tensor],
    config: Any,
    options: dict[str, Any],
    callbacks: RowCallbacks,
) -> GenerationResult:
    """Generate replies to the allowed `requests`, whose padded prompts are `batch`, with guidance and the monitor."""
    extractor = setup.extractor
    if any(request.grammar or (request.reply_format and request.reply_format.spec.tools) for request in requests):
        require_single_sequence(config, options)
    eos_token_ids, pad_token_id = get_special_token_ids(config, extractor.tokenizer)
    tracker = ReplyTracker(
        setup,
        requests,
        prompt_length=batch["input_ids"].shape[1],
        rows_per_request=max(config.num_return_sequences, config.num_beams),
        uses_beams=config.num_beams > 1,
        eos_token_ids=[] if config.eos_token_id is None else eos_token_ids,
    )
    guidance = Guidance(setup, tracker)
    processor = GuardLogitsProcessor(tracker, guidance, callbacks)
    options = dict(options)
    other_criteria = StoppingCriteriaList(options.get("stopping_criteria") or ())
    if config.stop_strings:
        other_criteria.append(
            StopStringCriteria(options.setdefault("tokenizer", extractor.tokenizer), config.stop_strings)
        )
    options["logits_processor"] = LogitsProcessorList([processor, *(options.get("logits_processor") or ())])
    if any(request.grammar for request in requests):
        options["logits_processor"].append(GrammarLogitsProcessor(tracker, setup.grammar_compiler, eos_token_ids))
    guard_criteria = GuardStoppingCriteria(tracker, guidance, other_criteria, callbacks)
    options["stopping_criteria"] = StoppingCriteriaList([guard_criteria])
    if config.pad_token_id is None:
        options["pad_token_id"] = pad_token_id
    if config.cache_implementation or any(options.get(name) is not None for name in ("cache", "past_key_values")):
        options["disable_compile"] = True  # a static cache compiles the model by itself, and that skips hooks

    with activate_hooks(processor.create_hooks(extractor.layers)):
        output = extractor.model.generate(**batch, **options)
    replies = tracker.get_replies(output if isinstance(output, Tensor) else output.sequences)
    tracker.finish(replies)
    decisions = []
    for index, reply_ids in enumerate(replies):
        request_index, sequence_index = divmod(index, config.num_return_sequences)
        decisions.append(tracker.get_decision(request_index, sequence_index, reply_ids))
    return GenerationResult(output, replies, decisions)
