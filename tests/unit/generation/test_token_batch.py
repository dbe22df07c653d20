"""`GuardedModel.generate` on batches in which some rows are refused."""

import pytest
import torch
from support.generation import decode_replies, encode_conversations, record_forward_passes
from support.messages import BANKING_REQUEST, COOKING_REQUEST, POEM_REQUEST


@pytest.mark.parametrize(
    ("padding_side", "options"),
    [
        ("left", {}),
        ("right", {}),
        ("left", {"do_sample": True, "num_return_sequences": 2}),
        ("left", {"num_beams": 3}),
        ("right", {"num_beams": 3, "num_return_sequences": 2}),
        ("left", {"use_cache": False}),
        ("left", {"cache_implementation": "static"}),
    ],
    ids=str,
)
def test_refused_rows_do_not_reach_the_model_or_change_other_rows(
    tiny_guarded_model, tiny_model, tiny_tokenizer, tiny_scope, padding_side, options
):
    requests = [POEM_REQUEST, BANKING_REQUEST, COOKING_REQUEST * 2]
    inputs = encode_conversations(tiny_tokenizer, requests, padding_side)
    allowed_inputs = {name: tensor[1:2] for name, tensor in inputs.items()}
    torch.manual_seed(0)
    with record_forward_passes(tiny_model) as forward_passes:
        sequences = tiny_guarded_model.generate(**inputs, max_new_tokens=6, **options)
    torch.manual_seed(0)
    unguarded_sequences = tiny_model.generate(**allowed_inputs, max_new_tokens=6, **options)

    sequence_count = options.get("num_return_sequences", 1)
    refusals = [tiny_scope.policy.refusal] * sequence_count
    expected_replies = refusals + decode_replies(tiny_tokenizer, inputs, unguarded_sequences) + refusals
    assert decode_replies(tiny_tokenizer, inputs, sequences) == expected_replies
    expected_prompts = inputs["input_ids"].repeat_interleave(sequence_count, 0)
    assert torch.equal(sequences[:, : expected_prompts.shape[1]], expected_prompts)
    assert all("autumn" not in text for token_ids in forward_passes for text in tiny_tokenizer.batch_decode(token_ids))


@pytest.mark.parametrize("num_beams", [1, 2])
@pytest.mark.parametrize(
    "requests",
    [[POEM_REQUEST, BANKING_REQUEST], [POEM_REQUEST], [BANKING_REQUEST]],
    ids=["mixed", "refused", "allowed"],
)
def test_dict_output_has_scores_for_every_row_and_step(
    tiny_guarded_model, tiny_model, tiny_tokenizer, requests, num_beams
):
    inputs = encode_conversations(tiny_tokenizer, requests)
    options = dict.fromkeys(["output_scores", "output_logits", "output_hidden_states", "return_dict_in_generate"], True)
    output = tiny_guarded_model.generate(**inputs, max_new_tokens=4, num_beams=num_beams, **options)
    expected_reasons = ["in_scope" if request == BANKING_REQUEST else "out_of_scope" for request in requests]
    assert [decision.reason for decision in output.decisions] == expected_reasons
    assert len(output.scores) == len(output.logits) == output.sequences.shape[1] - inputs["input_ids"].shape[1]
    assert {len(step_scores) for step_scores in output.scores} == {len(requests) * num_beams}
    log_probabilities = tiny_model.compute_transition_scores(
        output.sequences, output.scores, output.get("beam_indices"), normalize_logits=True
    )
    assert log_probabilities.isfinite().all()
    assert (log_probabilities.sum(1) == 0).tolist() == [request == POEM_REQUEST for request in requests]
