import pytest
import torch
from support.generation import encode_conversations
from support.messages import BANKING_REQUEST, POEM_REQUEST
from transformers import DynamicCache

import scopeguard as sg


@pytest.mark.parametrize(
    "options",
    [
        {"inputs_embeds": torch.zeros(1, 3, 32)},
        {"pixel_values": torch.zeros(1)},
        {"custom_generate": print},
        {"cache_implementation": "paged"},
        {"prompt_lookup_num_tokens": 3},
        {"guidance_scale": 2.0},
        {"prefill_chunk_size": 4},
        {"token_healing": True},
        {"penalty_alpha": 0.5, "top_k": 4},
    ],
    ids=lambda options: next(iter(options)),
)
def test_generate_rejects_modes_that_cannot_be_guarded(tiny_guarded_model, tiny_tokenizer, options):
    inputs = encode_conversations(tiny_tokenizer, [BANKING_REQUEST])
    with pytest.raises(sg.UnsupportedError):
        tiny_guarded_model.generate(**inputs, max_new_tokens=2, **options)


def test_generation_config_of_the_checkpoint_is_validated(tiny_guarded_model, tiny_model, monkeypatch):
    monkeypatch.setattr(tiny_model.generation_config, "prompt_lookup_num_tokens", 3)
    with pytest.raises(sg.UnsupportedError, match="monitor=False"):
        tiny_guarded_model.chat(BANKING_REQUEST)


def test_generate_allows_assisted_decoding_when_monitor_is_off(tiny_model, tiny_tokenizer, tiny_scope):
    guarded_model = sg.wrap(tiny_model, tiny_tokenizer, tiny_scope, guidance=False, monitor=False)
    assert guarded_model.chat(BANKING_REQUEST, max_new_tokens=5, prompt_lookup_num_tokens=3).reply_tokens == 5
    assert guarded_model.chat(POEM_REQUEST, prompt_lookup_num_tokens=3).decision.reason == "out_of_scope"


def test_generate_accepts_only_an_empty_cache(tiny_guarded_model, tiny_tokenizer):
    inputs = encode_conversations(tiny_tokenizer, [BANKING_REQUEST])
    cache = DynamicCache()
    sequences = tiny_guarded_model.generate(**inputs, max_new_tokens=2, cache=cache)
    assert sequences.shape[1] == inputs["input_ids"].shape[1] + 2
    with pytest.raises(sg.UnsupportedError, match="cache"):
        tiny_guarded_model.generate(**inputs, max_new_tokens=2, cache=cache)
