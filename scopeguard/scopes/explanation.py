"""The examples of a policy that are nearest to a text."""

from collections.abc import Sequence

from scopeguard.artifact.formats import GATE_PROBE
from scopeguard.decision import Example
from scopeguard.scopes.loader import LoadedScope

NEAREST_EXAMPLE_COUNT = 3


def find_nearest_examples(scope: LoadedScope, text: str) -> tuple[Example, ...]:
    """Return the English examples of `scope` most similar to `text`. Added examples count if it has too few."""
    embedding = scope.encoders.embed_messages([text])[0]
    if not embedding.any() or not embedding.isfinite().all():
        return ()
    allowed_examples = scope.list_english_examples(is_allowed=True)
    expansion = scope.manifest.expansion
    # The first support rows of the gate's probe are these prompts, in this order.
    sides: list[tuple[Sequence[str], bool]] = [(allowed_examples, True)]
    sides.append((scope.list_english_examples(is_allowed=False), False))
    if len(allowed_examples) < NEAREST_EXAMPLE_COUNT:
        sides += [(expansion.allow, True), (expansion.deny, False)]
    examples = [(example, is_allowed) for texts, is_allowed in sides for example in texts]
    similarities = scope.tensors[f"{GATE_PROBE}.support"][: len(examples)].float() @ embedding
    nearest = similarities.topk(min(NEAREST_EXAMPLE_COUNT, len(examples)))
    return tuple(
        Example(examples[index][0], examples[index][1], similarity)
        for index, similarity in zip(nearest.indices.tolist(), nearest.values.tolist(), strict=True)
    )
