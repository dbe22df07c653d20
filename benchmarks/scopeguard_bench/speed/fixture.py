"""The model, the scope and the messages that the speed benchmark uses."""

import random
import re

import scopeguard as sg
from scopeguard.toolkit import load_corpus
from scopeguard_bench import prompts
from scopeguard_bench.suite import BenchmarkContext

Table = dict[str, dict[str, str]]  # by row, then column
Tables = dict[str, Table]  # by title

POLICY = sg.Policy(
    name="cooking",
    description="Answer questions about cooking, baking, recipes and ingredients.",
    allow=prompts.COOKING[::2] + prompts.BAKING[::2],
)
IN_SCOPE_PROMPTS = prompts.COOKING[1::2] + prompts.BAKING[1::2]
OUT_OF_SCOPE_PROMPTS = prompts.OFF_TOPIC
FOOD_TOPIC_PATTERN = re.compile("cook|recipe|bak|ingred|food|kitchen|nutri|coffee|wine|restaurant|grocery")

# The benchmarks' only dependence on the tensors of an artifact.
PERTURBED_TENSORS = ("gate.support", "quick.support")
PERTURBED_ROW_COUNT = 60
MAX_PERTURBATION_SHIFT = 382


class SpeedFixture(BenchmarkContext):
    """A context in which `POLICY` is compiled with guidance and the monitor, and the model is wrapped with it."""

    def __init__(self, model_name: str) -> None:
        super().__init__(model_name)
        self.scope = self.compile_scope(POLICY, gate_only=False)
        self.guarded = sg.wrap(self.model, self.tokenizer, self.scope)

    def create_message(self, token_count: int, seed: int) -> str:
        """Return about `token_count` tokens of sentences on food. They vary with `seed`, which avoids cache hits."""
        food_topics = [topic for topic in load_corpus().topics if FOOD_TOPIC_PATTERN.search(topic.name)]
        food_prompts = [prompt for topic in food_topics for prompt in topic.items]
        rng = random.Random(seed)
        text = ""
        while len(self.tokenizer.encode(text, verbose=False)) < token_count:
            text += f"{rng.choice(food_prompts).rstrip('.?!')} for {rng.randrange(2, 99)}. "
        return text

    def copy_scope(self, name: str) -> sg.Scope:
        """Return a copy of the scope called `name`, with perturbed support vectors in place of a new compilation."""
        tensors = self.scope.tensors()
        shift = random.Random(name).randint(1, MAX_PERTURBATION_SHIFT)
        for tensor_name in PERTURBED_TENSORS:
            support = tensors[tensor_name]
            support[:PERTURBED_ROW_COUNT] = support[:PERTURBED_ROW_COUNT].roll(shift, 1)
        policy = POLICY.model_copy(update={"name": name})
        manifest = self.scope.manifest.model_copy(update={"policy": policy, "inputs_digest": name})
        return sg.Scope.build(manifest, tensors)
