import copy

import pytest
from support.scopes import replace_manifest

import scopeguard as sg


@pytest.mark.parametrize(
    "modify_tensors",
    [
        lambda tensors: tensors.pop("gate.weights"),
        lambda tensors: tensors["gate.weights"].fill_(float("nan")),
        lambda tensors: tensors.update(guidance=tensors["guidance"][:, :5]),
    ],
    ids=["missing", "not finite", "wrong shape"],
)
def test_wrap_rejects_invalid_tensors(tiny_model, tiny_tokenizer, tiny_kernel_scope, modify_tensors):
    tensors = tiny_kernel_scope.tensors()
    modify_tensors(tensors)
    scope = replace_manifest(tiny_kernel_scope, tensors)
    with pytest.raises(sg.ArtifactError, match="fixture"):
        sg.wrap(tiny_model, tiny_tokenizer, scope)


@pytest.mark.parametrize("layer_index", [0, 1])
def test_wrap_rejects_a_model_with_other_weights(tiny_model, tiny_tokenizer, tiny_kernel_scope, layer_index):
    modified_model = copy.deepcopy(tiny_model)
    modified_model.model.layers[layer_index].mlp.up_proj.weight.data.mul_(1.2)
    with pytest.raises(sg.ModelMismatchError, match=f"other weights in layers.{layer_index}"):
        sg.wrap(modified_model, tiny_tokenizer, tiny_kernel_scope)


def test_wrap_rejects_a_scope_for_another_hidden_size(tiny_model, tiny_tokenizer, golden_scope):
    with pytest.raises(sg.ModelMismatchError, match="hidden_size=32, not 576"):
        sg.wrap(tiny_model, tiny_tokenizer, golden_scope)
