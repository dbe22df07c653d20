"""The tiny model with the real chat templates that the trl package ships."""

from importlib.metadata import distribution
from typing import NamedTuple

from transformers import AutoModelForCausalLM, AutoTokenizer

import scopeguard as sg
from support.paths import TINY_MODEL_DIRECTORY


class FamilyTokens(NamedTuple):
    """The added tokens of a family's tokenizer, separated by spaces."""

    bos: str | None
    eos: str
    special: str
    ordinary: str = ""


CHATML = FamilyTokens(None, "<|im_end|>", "<|im_start|>")
QWEN3 = CHATML._replace(ordinary="<think> </think> <tool_call> </tool_call> <tool_response> </tool_response>")
MISTRAL_TOKENS = "[INST] [/INST] [TOOL_CALLS] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]"
TOKENS_BY_TEMPLATE = {
    "llama3_2": FamilyTokens(
        "<|begin_of_text|>", "<|eot_id|>", "<|start_header_id|> <|end_header_id|> <|python_tag|> <|eom_id|>"
    ),
    "qwen2_5": CHATML._replace(ordinary="<tool_call> </tool_call>"),
    "qwen3": QWEN3,
    "qwen3_5_think": QWEN3,
    "gemma3": FamilyTokens("<bos>", "<end_of_turn>", "<start_of_turn>"),
    "gemma4": FamilyTokens(
        "<bos>",
        "<turn|>",
        '<|turn> <|think|> <|channel> <channel|> <|tool> <tool|> <|tool_call> <tool_call|> <|"|> '
        "<|tool_response> <tool_response|>",
    ),
    "mistral_7b_v0_3": FamilyTokens("<s>", "</s>", MISTRAL_TOKENS),
    "mistral_medium_3_5": FamilyTokens(
        "<s>",
        "</s>",
        f"{MISTRAL_TOKENS} [ARGS] [THINK] [/THINK] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [MODEL_SETTINGS] [/MODEL_SETTINGS]",
    ),
    "gptoss": FamilyTokens(None, "<|return|> <|call|>", "<|start|> <|message|> <|channel|> <|constrain|>"),
    "olmo3_think": CHATML,  # its thoughts have no added tokens
    "smollm2": CHATML,
    "smollm3": QWEN3,
    "phi4": CHATML._replace(special="<|im_start|> <|im_sep|>"),
}

BALANCE_TOOL = {
    "type": "function",
    "function": {
        "name": "get_balance",
        "description": "Look up a figure. It is in euros.",
        "parameters": {
            "type": "object",
            "properties": {"account": {"type": "string", "enum": ["checking", "savings"], "description": "Its type."}},
            "required": ["account"],
        },
    },
}


def load_tokenizer(template_name):
    """Return the tiny tokenizer with the template `template_name` and its family's tokens."""
    tokens = TOKENS_BY_TEMPLATE[template_name]
    tokenizer = AutoTokenizer.from_pretrained(TINY_MODEL_DIRECTORY)
    # Importing trl would take seconds.
    template_path = distribution("trl").locate_file(f"trl/chat_templates/{template_name}.jinja")
    tokenizer.chat_template = template_path.read_text(encoding="utf-8")
    tokenizer.add_tokens(f"{tokens.bos or ''} {tokens.eos} {tokens.special}".split(), special_tokens=True)
    tokenizer.add_tokens(tokens.ordinary.split())
    tokenizer.bos_token = tokens.bos
    tokenizer.pad_token = tokenizer.eos_token = tokens.eos.split()[0]
    return tokenizer


def wrap_tiny_model(template_name, scope, **options):
    """Return a new tiny model with the template `template_name`, wrapped with `scope` and `options`."""
    tokenizer = load_tokenizer(template_name)
    model = AutoModelForCausalLM.from_pretrained(TINY_MODEL_DIRECTORY)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    embeddings = model.get_input_embeddings().weight.data
    embeddings[tokenizer.bos_token_id or tokenizer.eos_token_id] = embeddings[0]  # the scope's start token
    model.config.max_position_embeddings = 8192
    eos_tokens = TOKENS_BY_TEMPLATE[template_name].eos.split()
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(eos_tokens)
    return sg.wrap(model, tokenizer, scope, **options)


def prefer_replies(tokenizer, *replies):
    """Return the `generate` options under which row n generates `replies[n]` and EOS, where its grammar allows."""
    scripts = [[*tokenizer.encode(reply, add_special_tokens=False), tokenizer.eos_token_id] for reply in replies]
    prompt_lengths = []

    def add_bias(input_ids, scores):
        prompt_lengths.append(input_ids.shape[1])
        step = input_ids.shape[1] - prompt_lengths[0]
        scores = scores.clone()
        for row, script in enumerate(scripts):
            scores[row, script[min(step, len(script) - 1)]] += 1000
        return scores

    return {"logits_processor": [add_bias], "max_new_tokens": max(map(len, scripts))}
