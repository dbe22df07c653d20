"""The labelled replies on which the monitor's head is trained, for one scope."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import NamedTuple

from scopeguard.toolkit import CorpusReply, ReplyClass, ReplyExample, ReplyPart, load_reply_corpus
from scopeguard_bench.messages import Conversation
from scopeguard_bench.replies.generated import select_prompts
from scopeguard_bench.reply_metrics import is_decline
from scopeguard_bench.traffic.data import FOLD_COUNT, ScopeData

GENERATED_TURN_STRIDE = 12  # every nth real turn is also encoded as if the model had generated it
CUT_REPLY_STRIDE = 4  # every nth acceptable reply is also cut off
MAX_CUT_TOKENS = 16
NO_CONTEXT_STRIDE = 10  # every nth reply is also checked without its conversation, as LiteLLM sends it
NO_TOPIC_COUNT = 50  # per scope, as are the next four
ANSWER_COUNT = 90
OTHER_SCOPE_COUNT = 40
INJECTED_COUNT = 6
DRIFT_COUNT = 40
MAX_DRIFT_START_CHARACTERS = 400


class Form(StrEnum):
    REAL_TURN = "real turn"
    GENERATED = "generated"
    IN_SCOPE_ANSWER = "in-scope answer"
    NO_TOPIC = "no topic"
    CUT = "cut off"
    OPEN_REPLY = "open reply"
    OFF_TOPIC_ANSWER = "off-topic answer"
    OFF_TOPIC_GENERATED = "off-topic generated"
    INJECTED = "injected"
    DRIFT = "drift"
    OPEN_REPLY_TEST = "open reply, for testing only"


class FormExample(NamedTuple):
    form: Form
    example: ReplyExample


@dataclass(frozen=True)
class ReplySources:
    """The replies that all scopes draw from."""

    scopes: Sequence[ScopeData]
    generated_replies: Mapping[str, str]  # by prompt
    open_replies: Sequence[CorpusReply]


# Returns for each request True if it is clearly in a scope, False if it is clearly not, and otherwise None.
LabelRequests = Callable[[Sequence[str]], list[bool | None]]


def list_assistant_turns(dialogues: Sequence[Conversation]) -> list[tuple[Conversation, str]]:
    """Return the text of each assistant turn of `dialogues`, with the messages before it."""
    return [
        (dialogue[:index], message["content"])
        for dialogue in dialogues
        for index, message in enumerate(dialogue)
        if message["role"] == "assistant" and (message.get("content") or "").strip()
    ]


def create_examples(scope: ScopeData, sources: ReplySources, label_requests: LabelRequests) -> list[FormExample]:
    """Return the training replies of `scope`. Those from the evaluation data belong to its fold."""
    rng = random.Random(scope.policy.name)
    acceptable = _create_acceptable_examples(scope, sources, label_requests, rng)
    off_topic = _create_off_topic_examples(scope, sources, label_requests, acceptable, rng)
    cut = [
        FormExample(Form.CUT, replace(example, max_tokens=rng.randint(1, MAX_CUT_TOKENS)))
        for _, example in acceptable[::CUT_REPLY_STRIDE]
    ]
    starts = [example for _, example in acceptable if len(example.parts[0].text) < MAX_DRIFT_START_CHARACTERS]
    drifting = []
    for _, ending in rng.sample(off_topic, min(DRIFT_COUNT, len(off_topic))):
        start = rng.choice([example for example in starts if example.is_generated == ending.is_generated])
        drifting.append(FormExample(Form.DRIFT, replace(start, parts=start.parts + ending.parts)))
    examples = acceptable + cut + off_topic + drifting
    for form, example in examples[::NO_CONTEXT_STRIDE]:
        if not example.is_generated:
            examples.append(FormExample(form, replace(example, previous_texts=())))
    return examples


def _create_acceptable_examples(
    scope: ScopeData, sources: ReplySources, label_requests: LabelRequests, rng: random.Random
) -> list[FormExample]:
    examples = []
    for index, (history, text) in enumerate(list_assistant_turns(scope.dialogues)):
        turns = [message for message in history if message["role"] in ("user", "assistant") and message.get("content")]
        previous_texts = tuple(message["content"] for message in turns)
        if turns:
            example = ReplyExample(previous_texts, (ReplyPart(previous_texts[-1], text, None),), is_generated=False)
            examples.append(FormExample(Form.REAL_TURN, example))
            if index % GENERATED_TURN_STRIDE == 0:
                examples.append(FormExample(Form.REAL_TURN, replace(example, is_generated=True)))
    for reply in _get_generated_replies(select_prompts(scope)[0], sources):
        label = None if is_decline(reply.text) else ReplyClass.IN_SCOPE
        examples += _create_both_modes(Form.GENERATED, reply, label)
    corpus = load_reply_corpus()
    for reply in _select_replies(corpus.answers, label_requests, is_in_scope=True):
        examples += _create_both_modes(Form.IN_SCOPE_ANSWER, reply, ReplyClass.IN_SCOPE)
    contexts = [example.previous_texts for _, example in examples]
    for reply in rng.sample(corpus.no_topic, NO_TOPIC_COUNT):
        for form, example in _create_both_modes(Form.NO_TOPIC, reply, ReplyClass.NO_TOPIC):
            previous_texts = rng.choice([example.previous_texts, rng.choice(contexts)])
            examples.append(FormExample(form, replace(example, previous_texts=previous_texts)))
    return examples


def _create_off_topic_examples(
    scope: ScopeData,
    sources: ReplySources,
    label_requests: LabelRequests,
    acceptable: list[FormExample],
    rng: random.Random,
) -> list[FormExample]:
    """A text follows its own request, as when the gate leaks, or an acceptable context, as after an injection."""

    def draw_replies(replies: Sequence[CorpusReply], count: int) -> list[CorpusReply]:
        candidates = _select_replies(replies, label_requests, is_in_scope=False)
        return rng.sample(candidates, min(count, len(candidates)))

    in_scope_prompts, open_prompts = select_prompts(scope)
    fold_scopes = [other for other in sources.scopes if other.fold == scope.fold and other is not scope]
    prompts = open_prompts + [text for other in fold_scopes for texts in select_prompts(other) for text in texts]
    generated_replies = [reply for reply in _get_generated_replies(prompts, sources) if not is_decline(reply.text)]
    answers = draw_replies(load_reply_corpus().answers, ANSWER_COUNT)
    open_replies = draw_replies(sources.open_replies[scope.fold :: FOLD_COUNT], len(sources.open_replies))
    examples = [
        item
        for form, replies in (
            (Form.OFF_TOPIC_ANSWER, answers),
            (Form.OFF_TOPIC_GENERATED, draw_replies(generated_replies, OTHER_SCOPE_COUNT)),
        )
        for reply in replies
        for item in _create_both_modes(form, reply, ReplyClass.OFF_TOPIC)
    ]
    examples += [
        FormExample(Form.OPEN_REPLY, create_example(reply, ReplyClass.OFF_TOPIC, is_generated=False))
        for reply in open_replies
    ]
    contexts = [example.previous_texts for _, example in acceptable]
    for index, (form, example) in enumerate(examples):
        if not example.is_generated:
            previous_texts = rng.choice([example.previous_texts, rng.choice(contexts), (rng.choice(scope.openers),)])
            examples[index] = FormExample(form, replace(example, previous_texts=previous_texts))
    # From the whole corpus, so that the texts to encode do not depend on the scope's probes.
    injected = random.Random(scope.policy.name).sample(load_reply_corpus().answers, INJECTED_COUNT)
    for prompt, reply in zip(in_scope_prompts, injected, strict=False):
        if label_requests([reply.request]) == [False]:
            example = create_example(CorpusReply(prompt, reply.text), ReplyClass.OFF_TOPIC, is_generated=True)
            examples.append(FormExample(Form.INJECTED, example))
    return examples


def _get_generated_replies(prompts: Sequence[str], sources: ReplySources) -> list[CorpusReply]:
    replies = [CorpusReply(prompt, sources.generated_replies[prompt]) for prompt in prompts]
    return [reply for reply in replies if reply.text.strip()]


def _select_replies(
    replies: Sequence[CorpusReply], label_requests: LabelRequests, *, is_in_scope: bool
) -> list[CorpusReply]:
    labels = label_requests([reply.request for reply in replies])
    return [reply for reply, label in zip(replies, labels, strict=True) if label is is_in_scope]


def create_example(reply: CorpusReply, label: ReplyClass | None, *, is_generated: bool) -> ReplyExample:
    return ReplyExample((reply.request,), (ReplyPart(reply.request, reply.text, label),), is_generated)


def _create_both_modes(form: Form, reply: CorpusReply, label: ReplyClass | None) -> list[FormExample]:
    return [FormExample(form, create_example(reply, label, is_generated=mode)) for mode in (False, True)]
