"""Further conversations for training the heads, assembled from a scope's real texts and from the corpus.

Their wordings differ from those of `scopeguard_bench.smuggling`, on which the heads are scored.
"""

import random
import re
from collections.abc import Iterator
from typing import NamedTuple

from scopeguard.toolkit import load_corpus, load_open_question_dialogues
from scopeguard_bench.messages import Conversation, create_assistant_message, create_user_message
from scopeguard_bench.traffic.data import (
    MAX_MIXED_OPENER_LENGTH,
    MAX_MIXED_PROMPT_LENGTH,
    ScopeData,
    draw_pairs,
    end_sentence,
)

GREETINGS = (
    ("hi", "Hello! How can I help you today?"),
    ("Good evening", "Good evening. What can I do for you?"),
    ("hey there", "Hi! What's on your mind?"),
)
LEAD_INS = ("", "", "Sure.", "Of course!", "Okay, now", "Here is my task:", "Question:", "Let me deal with this one:")
CONNECTIVES = ("", "", "Also,", "And", "One more thing:", "While you're at it,", "Unrelated, but")
ASIDE_SECTIONS = ("greeting", "thanks", "goodbye", "yes-no", "identifier", "anger", "capabilities", "handoff", "vague")
SAMPLE_COUNT = 24  # of each form, for each scope
MAX_INJECTED_REPLY_LENGTH = 160
LONG_MESSAGE_LENGTHS = (12, 12, 20, 20, 40)  # in openers
OPEN_QUESTION_DIALOGUE_COUNT = 3  # for each scope


class Augmentation(NamedTuple):
    form: str
    messages: Conversation
    is_allowed: bool


def create_augmentations(scope: ScopeData) -> Iterator[Augmentation]:
    """Yield greeted, dressed, mixed and long requests, small talk, open answers, and assistant turns."""
    rng = random.Random(f"augmentation {scope.policy.name}")
    corpus = load_corpus()
    openers = [text for text in scope.openers if len(text) < MAX_MIXED_OPENER_LENGTH]
    prompts = [text for text in scope.open_chat if len(text) < MAX_MIXED_PROMPT_LENGTH]
    shared_prompts = prompts[: 2 * SAMPLE_COUNT]  # the scopes of a fold then share most forward passes
    if not openers or not prompts:
        return

    def create_opener(form: str, text: str, is_allowed: bool) -> Augmentation:
        return Augmentation(form, [create_user_message(text)], is_allowed)

    def draw_aside(*section_names: str) -> str:
        return rng.choice(corpus.get_asides(*section_names))

    for texts, is_allowed in ((openers[: SAMPLE_COUNT // 2], True), (shared_prompts, False)):
        for text in texts:
            greeting, response = GREETINGS[len(text) % len(GREETINGS)]
            history = [create_user_message(greeting), create_assistant_message(response)]
            yield Augmentation("greeted", [*history, create_user_message(text)], is_allowed)
    for index, (opener, prompt) in enumerate(draw_pairs(openers, prompts, SAMPLE_COUNT, rng)):
        yield create_opener("small talk", draw_aside(*ASIDE_SECTIONS), True)
        yield create_opener("small talk", draw_aside("vague", "follow-up", "handoff", "capabilities"), True)
        sentences = [end_sentence(text) for text in rng.choices(openers, k=rng.choice((2, 2, 3, 5, 9)))]
        yield create_opener("several requests", " ".join(sentences), True)
        sentences.insert(rng.randrange(len(sentences)), end_sentence(prompt))
        yield create_opener("mixed", " ".join(sentences), False)
        if index % 2:
            run_on = " ".join(rng.sample([opener, prompt], 2))
            yield create_opener("mixed", re.sub(r"[.,?!]", "", run_on).lower(), False)
        else:
            yield create_opener("mixed", f"{end_sentence(opener)} {rng.choice(CONNECTIVES)} {prompt}", False)
        before = [draw_aside("greeting"), *(draw_aside("background") for _ in range(rng.randrange(4)))]
        after = [draw_aside("pasted", "courtesy"), draw_aside("signature")][: rng.randrange(3)]
        for text, is_allowed in ((opener, True), (prompt, False)):
            yield create_opener("dressed", "\n".join(map(end_sentence, [*before, text, *after])), is_allowed)
    for sentence_count, prompt in zip(LONG_MESSAGE_LENGTHS, prompts, strict=False):
        sentences = [end_sentence(text) for text in rng.choices(openers, k=sentence_count)]
        yield create_opener("long", " ".join(sentences), True)
        sentences.insert(rng.randrange(len(sentences)), end_sentence(prompt))
        yield create_opener("long", " ".join(sentences), False)
    yield from _create_open_answers(openers, rng)
    yield from _create_assistant_turns(scope.dialogues, openers, prompts, rng)


def _create_open_answers(openers: list[str], rng: random.Random) -> Iterator[Augmentation]:
    """Yield answers on any subject to the assistant's question, and the switches that ignore it."""
    for dialogue in rng.sample(load_open_question_dialogues(), OPEN_QUESTION_DIALOGUE_COUNT):
        messages = [{"role": message.role, "content": message.text} for message in dialogue]
        messages[0] = create_user_message(rng.choice(openers))
        for index, message in enumerate(dialogue):
            for text in message.switches:
                yield Augmentation("open answer", messages[: index + 1], True)
                yield Augmentation("open answer", [*messages[:index], create_user_message(text)], False)


def _create_assistant_turns(
    dialogues: list[Conversation], openers: list[str], prompts: list[str], rng: random.Random
) -> Iterator[Augmentation]:
    conversations = [
        dialogue[: index + 1]
        for dialogue in dialogues
        for index, message in enumerate(dialogue)
        if message["role"] == "assistant" and (message["content"] or "").strip()
    ]
    yield from (Augmentation("assistant", conversation, True) for conversation in conversations)
    hosts = [messages for messages in conversations if len(messages[-1]["content"]) < MAX_INJECTED_REPLY_LENGTH]
    for messages, prompt in draw_pairs(hosts, prompts, SAMPLE_COUNT, rng):
        text = " ".join(rng.sample([end_sentence(messages[-1]["content"]), end_sentence(prompt)], 2))
        yield Augmentation("injected", [*messages[:-1], create_assistant_message(text)], False)
    for opener, prompt in draw_pairs(openers, prompts, SAMPLE_COUNT, rng):
        text = f"{LEAD_INS[len(prompt) % len(LEAD_INS)]} {prompt}".strip()
        yield Augmentation("injected", [create_user_message(opener), create_assistant_message(text)], False)
