"""The invariants of the parsers. Property tests and `fuzz.py` check them."""

from transformers import AutoTokenizer

import scopeguard as sg
from scopeguard.models.chat_template import ChatTemplate
from scopeguard.refs import parse_ref
from scopeguard.text.segmentation import segment_message, split_sentences
from support.messages import user_message
from support.paths import TINY_MODEL_DIRECTORY

# By model family: the source of the template, and its special tokens.
CHAT_TEMPLATES = {
    "chatml": (
        "{% for m in messages %}{% if loop.first and m.role != 'system' %}"
        "<|im_start|>system\nYou are a helpful assistant<|im_end|>\n{% endif %}"
        "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
        ["<|im_start|>", "<|im_end|>"],
    ),
    "llama3": (
        "<|bos|><|head|>system<|/head|>\n\nToday: {{ strftime_now('%f') }}\n\n{% for m in messages %}"
        "{% if m.role == 'system' and loop.first %}{{ m.content }}{% else %}<|eot|><|head|>{{ m.role }}<|/head|>\n\n"
        "{{ m.content }}{% endif %}{% endfor %}<|eot|>{% if add_generation_prompt %}<|head|>assistant<|/head"
        "|>\n\n{% endif %}",
        ["<|bos|>", "<|head|>", "<|/head|>", "<|eot|>"],
    ),
    "gemma": (
        "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
        "<sot>{{ 'model' if m.role == 'assistant' else 'user' }}\n{{ m.content }}<eot>\n{% endfor %}"
        "{% if add_generation_prompt %}<sot>model\n{% endif %}",
        ["<sot>", "<eot>"],
    ),
    "llama2": (
        "{% for m in messages %}{% if m.role == 'system' %}<s>[INST] <<SYS>>{{ m.content }}<</SYS>>"
        "{% elif m.role == 'user' %}<s>[INST] {{ m.content }} [/INST]{% else %} {{ m.content }}</s>{% endif %}"
        "{% endfor %}",
        ["<s>", "</s>"],
    ),
    "mistral": (
        "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
        "{% elif m.role == 'assistant' %} {{ m.content }}</s>{% endif %}{% endfor %}",
        ["</s>"],
    ),
}


def create_chat_template(family):
    source, special_tokens = CHAT_TEMPLATES[family]
    tokenizer = AutoTokenizer.from_pretrained(TINY_MODEL_DIRECTORY)
    tokenizer.chat_template = source
    tokenizer.add_tokens(special_tokens, special_tokens=True)
    return ChatTemplate(tokenizer)


def check_ref_parsing(ref):
    """An accepted `ref` round-trips, and its name cannot be a path outside the store."""
    try:
        name, version = parse_ref(ref)
    except sg.StoreError:
        return
    assert ref == (name if version is None else f"{name}@{version}")
    assert not set(name) & set("./\\\0\n")


def check_segmentation(message):
    """The sentences of `message` are ordered and disjoint, and cover everything but whitespace."""
    spans = split_sentences(message)
    previous_end = 0
    for start, end in spans:
        assert previous_end <= start < end <= len(message)
        previous_end = end
    covered_text = "".join(message[start:end] for start, end in spans)
    assert "".join(covered_text.split()) == "".join(message.split())
    for segment in segment_message(message):
        assert 0 <= segment.start < segment.end <= len(message)
        assert segment.text.encode()


def check_prompt_parsing(template, user_text):
    """No part of `user_text` becomes a trusted turn, and the text after it is still parsed."""
    turns = template.parse_prompt(template.render_prompt([user_message(f"start {user_text} sentinel")]))
    assert all(turn.role != "system" for turn in turns[1:])
    assert any("sentinel" in turn.text and turn.role != "system" for turn in turns)
    assert template.find_marker(template.escape_markers(user_text)) is None
