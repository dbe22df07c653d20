"""Compilation and generation on tiny random models. These encode no topics, so requests are the policy's examples."""

import pytest
import torch
from support.generation import decode_replies
from support.messages import BANKING_REQUEST, COOKING_REQUEST, POEM_REQUEST
from support.models import CONFIGS_BY_MODEL_TYPE, create_random_model

import scopeguard as sg

POLICY = sg.Policy(
    name="tiny",
    description="Banking.",
    allow=[BANKING_REQUEST, "my card is lost"],
    deny=[POEM_REQUEST, COOKING_REQUEST],
    refusal="No.",
)


def compile_policy(model, tokenizer, gate_only=False):
    config = sg.CompilerConfig(corpus_fraction=0.03)
    return sg.compile(POLICY, model, tokenizer, generator=False, gate_only=gate_only, config=config)


@pytest.mark.parametrize("model_type", CONFIGS_BY_MODEL_TYPE)
def test_architecture_is_compiled_gated_and_steered(model_type, golden_scope):
    model, tokenizer = create_random_model(model_type)
    inputs = tokenizer([BANKING_REQUEST, POEM_REQUEST], return_tensors="pt", padding=True, padding_side="left")
    unguarded_sequences = model.generate(**inputs, max_new_tokens=12)
    scope = compile_policy(model, tokenizer)

    sequences = sg.wrap(model, tokenizer, scope, guidance=False, monitor=False).generate(**inputs, max_new_tokens=12)
    unguarded_reply = decode_replies(tokenizer, inputs, unguarded_sequences)[0]
    assert decode_replies(tokenizer, inputs, sequences) == [unguarded_reply, POLICY.refusal]

    def compute_first_logits(guidance):
        options = {"max_new_tokens": 1, "return_dict_in_generate": True, "output_logits": True}
        return sg.wrap(model, tokenizer, scope, guidance=guidance).generate(**inputs, **options).logits[0][0]

    assert not torch.allclose(compute_first_logits(3.0), compute_first_logits(False))

    guarded_model = sg.wrap(model, tokenizer, scope)
    replies = [guarded_model.chat(text, max_new_tokens=6) for text in (BANKING_REQUEST, POEM_REQUEST)]
    assert replies[0].decision.reason in ("in_scope", "reply_out_of_scope")  # a random model's reply has any score
    assert replies[1].decision.reason == "out_of_scope"
    assert torch.equal(model.generate(**inputs, max_new_tokens=12), unguarded_sequences)
    with pytest.raises(sg.ModelMismatchError):
        sg.wrap(model, tokenizer, golden_scope)


def test_dropout_does_not_affect_the_gate():
    model, tokenizer = create_random_model("gpt2")
    guard = sg.Guard(model, tokenizer, compile_policy(model, tokenizer, gate_only=True))
    expected_decision = guard.check(BANKING_REQUEST)
    model.train()
    guard.clear_cache()
    assert guard.check(BANKING_REQUEST) == expected_decision
    assert model.training
