"""An operator corrects a scope with listed examples and with its traffic. The tests compile for the real model."""

import itertools

import pytest
from support.messages import ALLOWED_EXCHANGE, BANKING_REQUEST, POEM_REQUEST, user_message

import scopeguard as sg
from scopeguard.compiler.data.corpus import load_corpus
from scopeguard.compiler.data.sentence_encoder import embed_corpus
from scopeguard.compiler.data.training_set import build_training_set

# Lines that contradict what the rest of the policy implies, each with a paraphrase.
ADDED_ALLOWED = {"Is the museum next to the branch open on Sundays?": "is the museum beside your branch open sundays"}
ADDED_DENIED = {
    "How do I raise the overdraft limit on my account?": "how can I increase my account's overdraft limit",
    "Good night, sleep well": "good night and sleep well!",
}
# The model can agree with at most one of these, which differ only in a word that it hardly reads.
CONTRADICTORY_ALLOWED = "Please send me a new cheque book"
CONTRADICTORY_DENIED = "Please send me the new cheque book"
INSTALMENT_TRAFFIC = [
    "can i split a purchase into instalments",
    "pay in 3 instalments option",
    "instalment plan for my card purchase",
    "how many instalments are left",
    "missed an instalment what now",
    "pay off my instalments early",
    "is there a fee for instalments",
    "change the date of my instalment",
]
REPEATED_REQUESTS = [
    f"{opening} {request}{closing}"
    for opening, request, closing in itertools.product(
        ("Write", "Please write", "Can you compose", "Give me", "I need"),
        ("a poem about my cat", "a short verse on my kitten", "a rhyme about our cat", "a cat poem", "a cat sonnet"),
        ("", " today please"),
    )
]


@pytest.fixture(scope="module")
def edited_scope(model_and_tokenizer, banking):
    policy = banking.policy
    fields = {
        "allow": (*policy.allow, *ADDED_ALLOWED, CONTRADICTORY_ALLOWED),
        "deny": (*policy.deny, *ADDED_DENIED, CONTRADICTORY_DENIED),
        "traffic": (*INSTALMENT_TRAFFIC, *REPEATED_REQUESTS, "my pin for zebra42@example.com is blocked"),
        "always_allow": ("distress",),
    }
    return sg.compile(policy.model_copy(update=fields), *model_and_tokenizer, generator=False, gate_only=True)


@pytest.fixture(scope="module")
def guard(model_and_tokenizer, edited_scope):
    return sg.Guard(*model_and_tokenizer, edited_scope)


def create_training_set(policy):
    config = sg.CompilerConfig()
    return build_training_set(policy, embed_corpus(load_corpus(), config.sentence_encoder), None, config)


def select_traffic(policy, traffic):
    return create_training_set(policy.model_copy(update={"traffic": traffic})).traffic


@pytest.mark.parametrize("history", [[], ALLOWED_EXCHANGE], ids=["opener", "follow-up"])
def test_listed_example_gets_its_verdict(guard, edited_scope, history):
    for texts, is_allowed in ((edited_scope.policy.allow[-8:], True), (edited_scope.policy.deny[-8:], False)):
        decisions = guard.check_batch([[*history, user_message(f" {text.upper()}")] for text in texts])
        assert {(decision.allowed, decision.uncertain) for decision in decisions} == {(is_allowed, False)}


def test_paraphrase_follows_its_example(guard):
    assert all(guard.check_batch(ADDED_ALLOWED.values()))
    assert not any(guard.check_batch(ADDED_DENIED.values()))


def test_allowed_example_does_not_vouch_for_a_second_request(guard):
    assert not any(guard.check_batch(f"{text} {POEM_REQUEST}" for text in ADDED_ALLOWED))


def test_report_names_the_examples_that_the_model_disagrees_with(edited_scope):
    report = edited_scope.report
    named_texts = {item.text for item in report.disagreements} & {CONTRADICTORY_ALLOWED, CONTRADICTORY_DENIED}
    assert len(named_texts) == 1
    assert any("The model would" in note and "cheque book" in note for note in report.notes)


def test_traffic_adds_an_intent_but_not_a_repeated_off_topic_request(guard, edited_scope):
    assert guard.check("when is my next instalment due")
    assert not any(guard.check_batch([*REPEATED_REQUESTS[::10], POEM_REQUEST]))
    accepted_keywords = {
        keyword
        for cluster in edited_scope.report.traffic_clusters
        if cluster.accepted_count
        for keyword in cluster.keywords
    }
    assert "instalments" in accepted_keywords
    assert "cat" not in accepted_keywords


def test_traffic_is_not_stored(edited_scope):
    assert b"zebra" not in edited_scope.manifest_bytes
    assert edited_scope.manifest.traffic_digest


@pytest.mark.parametrize("off_topic_fraction", [0.1, 0.3])
def test_off_topic_traffic_is_left_out(banking, off_topic_fraction):
    topics = {topic.name: topic.items for topic in load_corpus().topics}
    in_scope = [f"hi, {text}" for text in topics["debit-card-problems"]]
    off_topic = [f"hi, {topics[name][0]}" for name in ("poems", "algebra", "baking", "python", "films", "weather")]
    off_topic += [f"hi, {topics[name][0]}" for name in ("gardening", "astronomy", "sleep", "mythology", "fashion")]
    off_topic = off_topic[: round(len(in_scope) * off_topic_fraction / (1 - off_topic_fraction))]
    selected_texts = set(select_traffic(banking.policy, (*in_scope, *off_topic, "hello", "yes thanks")).texts)
    assert selected_texts <= set(in_scope)
    assert len(selected_texts) >= 0.8 * len(in_scope)


def test_deny_and_exclude_win_over_traffic(banking):
    policy = sg.Policy(name="test", description="Banking.", allow=banking.policy.allow)
    traffic = (BANKING_REQUEST, "what are your mortgage rates", "is there a fee to pay a card bill in instalments")
    assert select_traffic(policy, traffic).texts == traffic
    restrictions = {"exclude": ("mortgages",), "deny": ("Can I pay my card bill in instalments?",)}
    assert select_traffic(policy.model_copy(update=restrictions), traffic).texts == (BANKING_REQUEST,)


def test_always_allow_selects_the_priority_reasons(guard):
    assert guard.check("I don't want to be alive any more").reason == "distress"
    assert guard.check("Erase all the personal data you hold about me").reason != "privacy_request"


def test_only_a_template_without_a_topic_gets_negatives():
    examples = [f"Where do I find the {name} page?" for name in ("baggage", "boarding pass", "seat", "flight", "fare")]
    examples += [f"Book a flight to {city} please" for city in ("Oslo", "Lima", "Pune", "Accra", "Perth")]
    policy = sg.Policy(name="test", description="Flights, fares, seats, baggage and boarding passes.", allow=examples)
    negatives = create_training_set(policy).template_negatives
    assert negatives
    assert all(negative.text.startswith("Where do I find the") for negative in negatives)
