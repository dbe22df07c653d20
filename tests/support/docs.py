"""The Python examples in Markdown pages."""

import re

from support.paths import MODEL_NAME

DEFAULT_MODEL_NAME = "HuggingFaceTB/SmolLM2-360M-Instruct"


def extract_examples(page):
    """Return the Python blocks of `page` as one program, with the test model in place of the default model."""
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    return "\n".join(blocks).replace(DEFAULT_MODEL_NAME, MODEL_NAME)
