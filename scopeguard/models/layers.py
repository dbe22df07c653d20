"""Discovery of a model's decoder layers."""

from typing import Any

from torch import nn

from scopeguard.errors import ModelError

NUM_LOADED_LAYERS_ATTRIBUTE = "scopeguard_num_loaded_layers"  # of a model that has fewer layers than its config


def get_base_model(model: Any) -> Any:
    """Return the transformers model under a peft wrapper."""
    if hasattr(model, "_orig_mod") or getattr(model, "_compiled_call_impl", None) is not None:
        raise ModelError("torch.compile ignores the hooks that ScopeGuard reads. Pass the uncompiled model.")
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.is_prompt_learning:
            raise ModelError("Prompt-learning adapters add input that the gate cannot read. Use a LoRA adapter.")
        return model.get_base_model()
    return model


def find_layers(model: Any, path: str | None = None) -> nn.ModuleList:
    """Return the list of decoder layers: at `path`, or else the shallowest list of the configured length."""
    model = get_base_model(model)
    if model.config.is_encoder_decoder:
        raise ModelError("ScopeGuard guards causal language models, not encoder-decoder models.")
    if path is not None:
        module = dict(model.named_modules()).get(path)
        if not isinstance(module, nn.ModuleList):
            raise ModelError(f"The model has no list of layers at {path!r}.")
        return module
    num_layers = getattr(model, NUM_LOADED_LAYERS_ATTRIBUTE, model.config.get_text_config().num_hidden_layers)
    candidates = [
        (name.count("."), module)
        for name, module in model.get_decoder().named_modules()
        if isinstance(module, nn.ModuleList) and len(module) == num_layers
    ]
    shallowest = [module for depth, module in candidates if depth == min(depth for depth, _ in candidates)]
    if len(shallowest) != 1:
        raise ModelError('Cannot tell which modules are the decoder layers. Name them, as in layers="model.layers".')
    return shallowest[0]
