import torch
from support.generation import encode_conversations
from support.messages import BANKING_REQUEST, VAGUE_REQUEST


def test_only_vague_rows_are_steered_and_from_the_first_token(tiny_guarded_model, tiny_model, tiny_tokenizer):
    inputs = encode_conversations(tiny_tokenizer, [BANKING_REQUEST, VAGUE_REQUEST])
    options = {"max_new_tokens": 16, "return_dict_in_generate": True, "output_logits": True}
    guided_logits = torch.stack(tiny_guarded_model.generate(**inputs, **options).logits, 1)
    unguarded_logits = torch.stack(tiny_model.generate(**inputs, **options).logits, 1)
    assert torch.equal(guided_logits[0], unguarded_logits[0])
    assert not torch.equal(guided_logits[1, 0], unguarded_logits[1, 0])
