import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from support.paths import TINY_MODEL_DIRECTORY
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import scopeguard as sg
from scopeguard.models.activations import ActivationExtractor

NUM_LAYERS = 6
COMMON_CONFIG = {"vocab_size": 700, "hidden_size": 32, "num_hidden_layers": NUM_LAYERS}
ATTENTION_CONFIG = COMMON_CONFIG | {"intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
GEMMA4_CONFIG = ATTENTION_CONFIG | {
    "head_dim": 16,
    "global_head_dim": 32,
    "layer_types": ["sliding_attention", "full_attention"] * 3,
    "num_kv_shared_layers": 4,
    "use_double_wide_mlp": True,
    "vocab_size_per_layer_input": 700,
    "hidden_size_per_layer_input": 8,
}
CONFIGS_BY_MODEL_TYPE = {
    "llama": ATTENTION_CONFIG,
    "gpt2": COMMON_CONFIG | {"num_attention_heads": 2},
    "mixtral": ATTENTION_CONFIG | {"num_local_experts": 2},  # its checkpoint is converted while it loads
    "mamba": COMMON_CONFIG,
    "jamba": ATTENTION_CONFIG | {"attn_layer_period": 4, "attn_layer_offset": 1, "num_experts": 2},
    "falcon_h1": ATTENTION_CONFIG | {"mamba_d_ssm": 32, "mamba_n_heads": 2, "mamba_d_state": 8, "mamba_chunk_size": 8},
    "zamba2": ATTENTION_CONFIG | {"layers_block_type": ["mamba", "hybrid"] * 3, "chunk_size": 8},  # ties its layers
    "gemma4": {"text_config": GEMMA4_CONFIG},  # as in E2B: per-layer embeddings and shared keys and values
    "mistral3": {
        "text_config": ATTENTION_CONFIG | {"model_type": "mistral"},
        "vision_config": {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2},
    },
}


def extract_states(model, tokenizer, num_layers):
    return ActivationExtractor(model, tokenizer).extract_states([range(10, 22)], range(num_layers))


@pytest.mark.parametrize("model_type", CONFIGS_BY_MODEL_TYPE)
def test_truncated_model_has_the_activations_of_the_full_model(model_type, tiny_tokenizer, tmp_path):
    torch.manual_seed(0)
    auto_class = AutoModelForImageTextToText if model_type == "mistral3" else AutoModelForCausalLM
    saved_model = auto_class.from_config(AutoConfig.for_model(model_type, **CONFIGS_BY_MODEL_TYPE[model_type]))
    saved_model.save_pretrained(tmp_path)
    tiny_tokenizer.save_pretrained(tmp_path)
    for num_layers in (1, 3, None):
        model, tokenizer = sg.load_model(str(tmp_path), device="cpu", dtype="float32", layers=num_layers)
        expected_count = num_layers or NUM_LAYERS
        assert type(model) is type(saved_model)
        assert len(ActivationExtractor(model, tokenizer).layers) == expected_count
        torch.testing.assert_close(
            extract_states(model, tokenizer, expected_count), extract_states(saved_model, tokenizer, expected_count)
        )


def test_load_guard_takes_a_device_map(tiny_kernel_scope):
    device_map = {"model": "cpu", "lm_head": "cpu"}
    guard = sg.load_guard(tiny_kernel_scope, str(TINY_MODEL_DIRECTORY), dtype="float32", device_map=device_map)
    assert guard.check("my card is lost").allowed
    with pytest.raises(sg.ModelError, match="found nowhere"):
        sg.load_guard(tiny_kernel_scope, str(TINY_MODEL_DIRECTORY), device_map="nowhere")


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [({"device": "cpu", "device_map": "auto"}, "not both"), ({"revision": "v1"}, "is a directory")],
)
def test_conflicting_options_are_rejected(options, expected_message):
    with pytest.raises(sg.ModelError, match=expected_message):
        sg.load_model(str(TINY_MODEL_DIRECTORY), **options)


@pytest.fixture
def create_snapshot(tmp_path, monkeypatch):
    """Return a function that registers a revision in an offline Hub cache, and returns its directory."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def create_snapshot(name, revision, commit):
        repository_directory = tmp_path / f"models--{name.replace('/', '--')}"
        (repository_directory / "refs").mkdir(parents=True, exist_ok=True)
        (repository_directory / "refs" / revision).write_text(commit)
        return repository_directory / "snapshots" / commit

    return create_snapshot


def test_cached_revision_is_loaded(create_snapshot, tiny_kernel_scope):
    shutil.copytree(TINY_MODEL_DIRECTORY, create_snapshot("local/tiny", "v1", "1" * 40))
    other_model, tokenizer = sg.load_model(str(TINY_MODEL_DIRECTORY), device="cpu", dtype="float32")
    other_model.model.layers[0].mlp.up_proj.weight.data.neg_()
    for component in (other_model, tokenizer):
        component.save_pretrained(create_snapshot("local/tiny", "main", "2" * 40))
    # An adapter's revision is not that of its base model, which its config names.
    adapted_model = get_peft_model(other_model, LoraConfig(task_type="CAUSAL_LM"), revision="v1")
    adapted_model.peft_config["default"].base_model_name_or_path = "local/tiny"
    adapted_model.save_pretrained(create_snapshot("local/adapter", "v7", "3" * 40), save_embedding_layers=False)

    for name, revision in [("local/tiny", "v1"), ("local/tiny", "1" * 40), ("local/adapter", "v7")]:
        guard = sg.load_guard(tiny_kernel_scope, name, dtype="float32", revision=revision)
        assert guard.check("my card is lost").allowed
    with pytest.raises(sg.ModelMismatchError):
        sg.load_guard(tiny_kernel_scope, "local/tiny")
    with pytest.raises(sg.ModelError, match="Cannot load"):
        sg.load_model("local/tiny", revision="v2")
