from scopeguard_bench import prompts

from scopeguard.toolkit import load_corpus


def test_benchmark_prompts_are_not_in_the_corpus():
    texts = {*prompts.BAKING, *prompts.COOKING, *prompts.OFF_TOPIC, *prompts.VAGUE_QUESTIONS}
    assert not texts & set(load_corpus().texts)
