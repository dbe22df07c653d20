"""Coverage-guided fuzzing of our parsers: `pip install atheris`, then `python tests/fuzz.py -max_total_time=60`."""

import sys

import atheris

with atheris.instrument_imports(include=["scopeguard"]):
    from support import parsers

TEMPLATES = [parsers.create_chat_template(family) for family in parsers.CHAT_TEMPLATES]
MARKERS = [
    "<|im_start|>",
    "<|im_end|>",
    "system\n",
    "<|head|>",
    "<|/head|>",
    "<|eot|>",
    "[/INST]",
    "</s>",
    "<sot>",
    ". ",
]


def check_input(data):
    """Check every parser on `data`, in which byte n stands for `MARKERS[n]`."""
    text = data.decode(errors="surrogateescape").translate(dict(enumerate(MARKERS)))
    parsers.check_ref_parsing(text)
    parsers.check_segmentation(text)
    parsers.check_prompt_parsing(TEMPLATES[len(data) % len(TEMPLATES)], text)


if __name__ == "__main__":
    atheris.Setup(sys.argv, check_input)
    atheris.Fuzz()
