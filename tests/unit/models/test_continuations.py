import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from scopeguard.models.activation_cache import use_activation_cache
from scopeguard.models.activations import ActivationExtractor
from scopeguard.models.continuations import Continuation, ContinuationExtractor

CONTINUATIONS = [
    Continuation((5, 6, 7), (8, 9)),
    Continuation((20,), (21, 22, 23)),
    Continuation((5, 6, 7), (30, 31, 32, 33)),
    Continuation((5, 6, 7), (40,)),
]


def extract_all(extractor, continuations):
    states = dict(ContinuationExtractor(extractor, [0, 1]).extract_states(continuations))
    return torch.cat([states[index] for index in range(len(continuations))])


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "bloom"])  # bloom ignores position ids
def test_packing_does_not_change_the_states(model_type, tiny_tokenizer):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.5}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, vocab_size=len(tiny_tokenizer), **sizes))
    extractor = ActivationExtractor(model.eval(), tiny_tokenizer)
    expected = torch.cat([extract_all(extractor, [continuation]) for continuation in CONTINUATIONS])
    assert torch.allclose(extract_all(extractor, CONTINUATIONS), expected, atol=1e-3)


def test_activation_cache_returns_the_states_without_running_the_model(tiny_model, tiny_tokenizer, tmp_path):
    extractor = ActivationExtractor(tiny_model, tiny_tokenizer)
    expected = extract_all(extractor, CONTINUATIONS)
    with use_activation_cache(tmp_path / "cache.sqlite"):
        extract_all(extractor, CONTINUATIONS)
        with tiny_model.register_forward_pre_hook(lambda *args: pytest.fail("the model ran")):
            assert torch.allclose(extract_all(extractor, CONTINUATIONS), expected, atol=0.01)
