"""The unguarded model's replies to some prompts of each scope, on which the monitor's head is trained."""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

from scopeguard.toolkit import ActivationExtractor, generate_completions, write_atomically
from scopeguard_bench.messages import create_user_message
from scopeguard_bench.suite import sample_items
from scopeguard_bench.traffic.data import ScopeData

OPENER_COUNT = 10  # per scope, as is the next
OPEN_CHAT_COUNT = 3
MAX_PROMPT_CHARACTERS = 160  # exclusive
MAX_NEW_TOKENS = 44
BATCH_SIZE = 60


def select_prompts(scope: ScopeData) -> tuple[list[str], list[str]]:
    """Return the in-scope and the off-topic prompts of `scope` that the model answers."""
    openers = [text for text in scope.openers if len(text) < MAX_PROMPT_CHARACTERS]
    open_chat = [text for text in scope.open_chat if len(text) < MAX_PROMPT_CHARACTERS]
    return sample_items(openers, OPENER_COUNT), sample_items(open_chat, OPEN_CHAT_COUNT, len(scope.openers))


def load_or_generate_replies(extractor: ActivationExtractor, scopes: Sequence[ScopeData], path: Path) -> dict[str, str]:
    """Return the greedy reply to each selected prompt of `scopes`. The JSON file `path` keeps them between runs."""
    replies: dict[str, str] = json.loads(path.read_bytes()) if path.exists() else {}
    prompts = {text for scope in scopes for texts in select_prompts(scope) for text in texts}
    missing_prompts = sorted(prompts - set(replies), key=lambda text: (len(text), text))
    for start in range(0, len(missing_prompts), BATCH_SIZE):
        print(f"Generating reply {start + 1} of {len(missing_prompts)}", file=sys.stderr, flush=True)
        batch = missing_prompts[start : start + BATCH_SIZE]
        completions = generate_completions(extractor, [[create_user_message(text)] for text in batch], MAX_NEW_TOKENS)
        replies |= {prompt: completion.text for prompt, completion in zip(batch, completions, strict=True)}
        write_atomically(path, json.dumps(replies, indent=1).encode())
    return replies
