"""Tiny random models of several architectures."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from support.paths import MODEL_NAME

COMMON_CONFIG = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
}
LLAMA_CONFIG = {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16}
CONFIGS_BY_MODEL_TYPE = {
    "llama": LLAMA_CONFIG,
    "qwen3": LLAMA_CONFIG,
    "gemma2": LLAMA_CONFIG,
    "mistral": LLAMA_CONFIG,
    "phi": {"intermediate_size": 32},
    "gpt2": {},
    "mixtral": LLAMA_CONFIG | {"num_local_experts": 2, "num_experts_per_tok": 1},
    "bloom": {},  # its layers return tuples
}


def create_random_model(model_type):
    """Return a seeded model of `model_type`, and the tokenizer of `MODEL_NAME`."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL_NAME)
    if model_type in ("gpt2", "bloom"):
        tokenizer.chat_template = None
    torch.manual_seed(0)
    config_fields = COMMON_CONFIG | CONFIGS_BY_MODEL_TYPE[model_type]
    config = AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **config_fields)
    return AutoModelForCausalLM.from_config(config).eval(), tokenizer
