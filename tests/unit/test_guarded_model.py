import copy

import pytest
import torch
from support.generation import encode_conversations
from support.messages import BANKING_REQUEST, VAGUE_REQUEST
from support.paths import TINY_MODEL_DIRECTORY

import scopeguard as sg


def test_guarded_model_exposes_no_raw_logits(tiny_guarded_model, tiny_tokenizer):
    with pytest.raises(sg.UnsupportedError):
        tiny_guarded_model(**encode_conversations(tiny_tokenizer, [BANKING_REQUEST]))
    assert not hasattr(tiny_guarded_model, "model")


def test_wrap_does_not_change_the_model(tiny_tokenizer, tiny_scope):
    model, _ = sg.load_model(str(TINY_MODEL_DIRECTORY), device="cpu", dtype="float32")
    inputs = encode_conversations(tiny_tokenizer, [VAGUE_REQUEST])
    expected_logits = model(**inputs).logits
    sg.wrap(model, tiny_tokenizer, tiny_scope, guidance=1.0).chat(VAGUE_REQUEST, max_new_tokens=3)
    assert torch.equal(model(**inputs).logits, expected_logits)
    assert torch.equal(copy.deepcopy(model)(**inputs).logits, expected_logits)


def test_removed_hooks_raise_model_error(tiny_model, tiny_tokenizer, tiny_kernel_scope, monkeypatch):
    guarded_model = sg.wrap(tiny_model, tiny_tokenizer, tiny_kernel_scope)
    request = guarded_model.prepare_request("my card is lost")
    for layer in tiny_model.model.layers:
        monkeypatch.setattr(layer, "_forward_hooks", {})
    with pytest.raises(sg.ModelError, match="hooks"):
        guarded_model.check("order a new card")
    with pytest.raises(sg.ModelError, match="hooks"):
        guarded_model.generate_replies([request], max_new_tokens=3)
