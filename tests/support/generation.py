"""Preparation of the inputs of `generate`, and inspection of a model's forward passes."""

from contextlib import contextmanager

import pytest

from support.messages import user_message


def encode_conversations(tokenizer, conversations, padding_side="left"):
    """Return the padded batch for `conversations`: user texts, or lists of messages."""
    prompts = []
    for conversation in conversations:
        messages = [user_message(conversation)] if isinstance(conversation, str) else conversation
        has_prefill = messages[-1]["role"] == "assistant"
        prompts.append(
            tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=not has_prefill, continue_final_message=has_prefill
            )
        )
    return tokenizer(prompts, return_tensors="pt", padding=True, padding_side=padding_side)


def decode_replies(tokenizer, inputs, sequences):
    """Return the text that follows the prompts `inputs` in each row of `sequences`."""
    return tokenizer.batch_decode(sequences[:, inputs["input_ids"].shape[1] :], skip_special_tokens=True)


def script_replies(tokenizer, request, replies):
    """Return the `generate` options that force row n, whose prompt is `request`, to generate `replies[n]`."""
    prompt_length = encode_conversations(tokenizer, [request])["input_ids"].shape[1]
    scripts = [[*tokenizer.encode(reply), tokenizer.eos_token_id] for reply in replies]

    def get_allowed_tokens(row, token_ids):
        script = scripts[row]
        return [script[min(len(token_ids) - prompt_length, len(script) - 1)]]

    return {"prefix_allowed_tokens_fn": get_allowed_tokens, "max_new_tokens": max(map(len, scripts))}


@contextmanager
def record_forward_passes(model, layer_index=-1):
    """Yield a list that receives the input ids of every forward pass that reaches `layer_index`."""
    started_passes = []
    recorded_passes = []
    embeddings = model.get_input_embeddings()
    layer = model.model.layers[layer_index]
    with (
        embeddings.register_forward_pre_hook(lambda module, args: started_passes.append(args[0])),
        layer.register_forward_pre_hook(lambda module, args: recorded_passes.append(started_passes[-1])),
    ):
        yield recorded_passes


def forbid_forward_passes(model):
    """Return a context manager that fails the test if `model` runs."""
    return model.get_input_embeddings().register_forward_pre_hook(lambda *args: pytest.fail("The model ran."))


def scale_layer_output(layer, factor, skipped_call_count=0):
    """Return a context manager that multiplies the output of `layer` by `factor` after `skipped_call_count` calls."""
    call_count = 0

    def scale_output(module, args, output):
        nonlocal call_count
        call_count += 1
        return output * factor if call_count > skipped_call_count else None

    return layer.register_forward_hook(scale_output, prepend=True)
