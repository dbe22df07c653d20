"""One scope on the same model truncated, in other dtypes, quantized, or with an adapter."""

import copy
import os
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support.messages import BANKING_REQUEST, CARD_STATEMENT, POEM_REQUEST, STORY_REPLY, VAGUE_REQUEST
from support.paths import MODEL_NAME
from support.scopes import replace_manifest
from support.servers import find_free_port

import scopeguard as sg
from scopeguard.artifact.formats import WEIGHT_SAMPLES_PREFIX
from scopeguard.models.activations import ActivationExtractor
from scopeguard.models.fingerprint import sample_weights

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")


class QuantizedLinear(torch.nn.Module):
    """A linear layer without a bias, whose weights are integers of `bit_count` bits with a scale for each row."""

    def __init__(self, weight, bit_count):
        super().__init__()
        self.scales = weight.abs().amax(1) / (2 ** (bit_count - 1) - 1)
        self.integer_weight = (weight / self.scales[:, None]).round().to(torch.int8)

    def forward(self, inputs):
        return inputs @ self.integer_weight.float().T * self.scales


def load_quantized_model(scope, bit_count):
    model, tokenizer = sg.load_model(
        MODEL_NAME, device="cpu", dtype="float32", layers=scope.manifest.required_num_layers
    )
    for name, module in list(model.model.layers.named_modules()):
        if isinstance(module, torch.nn.Linear):
            model.model.layers.set_submodule(name, QuantizedLinear(module.weight.detach(), bit_count))
    return model, tokenizer


def randomize_adapter(model, standard_deviation):
    torch.manual_seed(0)
    for name, weights in model.named_parameters():
        if "lora_B" in name:
            weights.data.normal_(std=standard_deviation)


def assert_same_decisions(guard, reference_guard, tolerance):
    texts = [BANKING_REQUEST, CARD_STATEMENT, POEM_REQUEST]
    decisions = guard.check_batch(texts)
    expected_scores = [decision.score for decision in reference_guard.check_batch(texts)]
    assert [decision.reason for decision in decisions] == ["in_scope", "in_scope", "out_of_scope"]
    assert [decision.score for decision in decisions] == pytest.approx(expected_scores, abs=tolerance)


def test_load_guard_loads_only_the_required_layers(banking, guarded_model):
    guard = sg.load_guard(banking)
    assert len(guard.extractor.layers) == banking.manifest.required_num_layers < banking.manifest.model.num_layers
    assert_same_decisions(guard, guarded_model, 0.03)
    assert guard.check_reply(BANKING_REQUEST, STORY_REPLY).reason == "reply_out_of_scope"


@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", "float16"),
        ("cpu", "bfloat16"),
        *(pytest.param("cuda", dtype, marks=requires_cuda) for dtype in ("float32", "float16", "bfloat16")),
    ],
)
def test_other_dtypes_and_devices_give_the_same_decisions(banking, guarded_model, device, dtype):
    converted_model = sg.wrap(*sg.load_model(MODEL_NAME, device=device, dtype=dtype), banking)
    assert_same_decisions(converted_model, guarded_model, 0.03)
    assert converted_model.chat(VAGUE_REQUEST, max_new_tokens=6).decision.reason == "small_talk"


def test_8_bit_model_gives_the_same_decisions(banking, guarded_model):
    assert_same_decisions(sg.Guard(*load_quantized_model(banking, 8), banking), guarded_model, 0.05)


def test_2_bit_model_requires_recompilation(banking):
    model, tokenizer = load_quantized_model(banking, 2)
    with pytest.raises(sg.ModelMismatchError, match=r"other activations.*Recompile"):
        sg.Guard(model, tokenizer, banking)


def test_lora_adapter_is_accepted_until_it_changes_the_activations(model, tokenizer, guarded_model, banking):
    adapted_model = get_peft_model(copy.deepcopy(model), LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"))
    guarded_adapter = sg.wrap(adapted_model, tokenizer, banking)
    for text in (BANKING_REQUEST, POEM_REQUEST):
        assert guarded_adapter.chat(text, max_new_tokens=3).text == guarded_model.chat(text, max_new_tokens=3).text
    randomize_adapter(adapted_model, 1.0)
    with pytest.raises(sg.ModelMismatchError, match="other activations"):
        sg.wrap(adapted_model, tokenizer, banking)


def test_scope_compiled_with_an_adapter_requires_it(model, tokenizer, banking, tmp_path):
    torch.manual_seed(0)
    adapted_model = get_peft_model(copy.deepcopy(model), LoraConfig(task_type="CAUSAL_LM"))
    randomize_adapter(adapted_model, 0.005)
    weight_samples = sample_weights(ActivationExtractor(adapted_model, tokenizer))
    sample_tensors = {WEIGHT_SAMPLES_PREFIX + name: values for name, values in weight_samples.items()}
    scope = replace_manifest(banking, banking.tensors() | sample_tensors)
    adapted_model.save_pretrained(tmp_path)

    with pytest.raises(sg.ModelMismatchError, match="adapter"):
        sg.Guard(model, tokenizer, scope)
    guard = sg.load_guard(scope, str(tmp_path))
    assert (guard.model_name, guard.check(BANKING_REQUEST).reason) == (str(tmp_path), "in_scope")
    assert sg.Guard(adapted_model.merge_and_unload(), tokenizer, scope).check(BANKING_REQUEST).reason == "in_scope"


@pytest.mark.usefixtures("model")
def test_cached_model_loads_without_contacting_the_hub():
    environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{find_free_port()}"}
    script = f"import scopeguard; scopeguard.load_model({MODEL_NAME!r}, layers=1)"
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True, timeout=90)
    assert result.returncode == 0, result.stderr
    assert "Retrying" not in result.stderr
