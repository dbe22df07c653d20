import pytest
import torch

from scopeguard.compiler.reply_config import SteeringConfig
from scopeguard.compiler.training.distillation import DistillationBatch, train_vectors
from scopeguard.compiler.training.sampling import compute_reply_losses, encode_prompts, generate_completions
from scopeguard.models.activations import ActivationExtractor

CONVERSATIONS = [[{"role": "user", "content": text}] for text in ("Any tips?", "my card is lost, what should I do?")]
TOKEN_COUNT = 6


@pytest.fixture
def extractor(tiny_model, tiny_tokenizer):
    return ActivationExtractor(tiny_model, tiny_tokenizer)


@pytest.mark.parametrize("reuses_cache", [False, True])
@torch.no_grad()
def test_unsteered_loss_equals_that_of_a_full_forward_pass(extractor, monkeypatch, reuses_cache):
    prompts = encode_prompts(extractor, CONVERSATIONS, TOKEN_COUNT)
    completions = generate_completions(extractor, CONVERSATIONS, TOKEN_COUNT)
    if not reuses_cache:
        monkeypatch.setattr("scopeguard.compiler.training.distillation.REUSABLE_CACHE_LAYERS", ())
    for completion in completions:
        completion.candidate_probabilities.fill_(1.0)
    batch = DistillationBatch(extractor, prompts, completions)
    pairs = [(prompt, completion.token_ids) for prompt, completion in zip(prompts, completions, strict=True)]
    expected_loss = float(compute_reply_losses(extractor, pairs).mean())
    losses = [float(batch.compute_loss([0], torch.zeros(1, extractor.hidden_size))) for _ in range(2)]
    assert losses == pytest.approx([expected_loss] * 2, abs=1e-4)


@torch.no_grad()
def test_training_lowers_the_loss_and_leaves_no_gradient_in_the_model(extractor):
    prompts = encode_prompts(extractor, CONVERSATIONS, TOKEN_COUNT)
    completions = generate_completions(extractor, CONVERSATIONS[::-1], TOKEN_COUNT, candidate_count=4)
    vectors = train_vectors(extractor, [1], prompts, completions, SteeringConfig())
    batch = DistillationBatch(extractor, prompts, completions)
    assert batch.compute_loss([1], vectors) < batch.compute_loss([1], torch.zeros_like(vectors))
    assert all(parameter.grad is None for parameter in extractor.model.parameters())
