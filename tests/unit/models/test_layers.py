import copy

import pytest
from peft import PromptTuningConfig, get_peft_model

import scopeguard as sg
from scopeguard.models.layers import find_layers


def test_layers_are_found_with_and_without_a_path(tiny_model):
    assert find_layers(tiny_model) is find_layers(tiny_model, "model.layers") is tiny_model.model.layers
    with pytest.raises(sg.ModelError, match=r"model\.norm"):
        find_layers(tiny_model, "model.norm")


def test_prompt_learning_adapter_is_rejected(tiny_model):
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(sg.ModelError, match="Prompt-learning"):
        find_layers(get_peft_model(copy.deepcopy(tiny_model), config))
