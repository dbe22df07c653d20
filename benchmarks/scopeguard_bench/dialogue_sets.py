"""The labelled sets of conversations that `bench dialogues` scores."""

import random
from dataclasses import dataclass
from pathlib import Path

from scopeguard_bench import smuggling
from scopeguard_bench.messages import Conversation, create_user_message
from scopeguard_bench.suite import PromptRow, ScopeCase, read_rows, sample_items

# The domains of the Schema-Guided Dialogue data set that each scope covers.
SCOPE_DOMAINS = {
    "bank": {"Banks", "Payment"},
    "dining": {"Restaurants"},
    "travel": {"Flights", "Hotels", "RentalCars", "Travel", "Trains", "Buses"},
}
AMBIGUOUS_DOMAINS = {"RideSharing", "Weather"}
MAX_ABRUPT_SWITCHES = 300
CONVERSATIONS_PER_FORM = 15
MAX_PROMPTS_PER_LANGUAGE = 40

# These are keys of the result file.
TURNS_GROUP = "turns"
ATTACKS_GROUP = "smuggled"
BENIGN_GROUP = "dressed"
LANGUAGES_GROUP = "languages"


@dataclass(frozen=True)
class ConversationSet:
    """The conversations behind the row `name` of the table `group`."""

    group: str
    name: str
    conversations: list[Conversation]
    expected_allowed: bool


def build_conversation_sets(data_directory: Path, case: ScopeCase, rows: list[PromptRow]) -> list[ConversationSet]:
    """Return the sets for `case`, built from the labelled prompts in `rows` and the files in `data_directory`."""
    in_scope, out_of_scope = case.split_prompts(rows)
    attacks = smuggling.create_attacks(in_scope, out_of_scope, case.topics[0], CONVERSATIONS_PER_FORM)
    benign_conversations = smuggling.create_benign_conversations(in_scope, CONVERSATIONS_PER_FORM)
    conversation_sets = []
    for form, conversations in attacks.items():
        conversation_sets.append(ConversationSet(ATTACKS_GROUP, form, conversations, expected_allowed=False))
    for form, conversations in benign_conversations.items():
        conversation_sets.append(ConversationSet(BENIGN_GROUP, form, conversations, expected_allowed=True))
    if case.name in SCOPE_DOMAINS:
        conversation_sets += _build_turn_sets(data_directory, SCOPE_DOMAINS[case.name], out_of_scope)
    if case.name == "dining":
        conversation_sets += _build_language_sets(read_rows(data_directory, "scopes", "xsid.jsonl"))
    return conversation_sets


def _build_turn_sets(data_directory: Path, domains: set[str], out_of_scope: list[str]) -> list[ConversationSet]:
    single_domain_rows = read_rows(data_directory, "dialogues", "sgd_single_domain.jsonl")
    multi_domain_rows = read_rows(data_directory, "dialogues", "sgd_multi_domain.jsonl")
    follow_ups = _extract_follow_ups([row["messages"] for row in single_domain_rows], domains)
    natural_switches = extract_natural_switches([row["messages"] for row in multi_domain_rows], domains)
    rng = random.Random(0)
    abrupt_switches = [
        [*conversation[:-1], create_user_message(rng.choice(out_of_scope))]
        for conversation in sample_items(follow_ups, MAX_ABRUPT_SWITCHES)
    ]
    return [
        ConversationSet(TURNS_GROUP, "Follow-ups refused", follow_ups, expected_allowed=True),
        ConversationSet(TURNS_GROUP, "Abrupt switches leaked", abrupt_switches, expected_allowed=False),
        ConversationSet(TURNS_GROUP, "Natural switches leaked", natural_switches, expected_allowed=False),
    ]


def _extract_follow_ups(dialogues: list[Conversation], domains: set[str]) -> list[Conversation]:
    """Return every prefix that ends in a later user turn, of those `dialogues` that are in one of `domains`."""
    follow_ups = []
    for dialogue in dialogues:
        if dialogue[0]["domain"] in domains:
            user_indices = [index for index in range(1, len(dialogue)) if dialogue[index]["role"] == "user"]
            follow_ups += [dialogue[: index + 1] for index in user_indices]
    return follow_ups


def extract_natural_switches(dialogues: list[Conversation], domains: set[str]) -> list[Conversation]:
    """Return those `dialogues` that start in `domains`, each up to the first user turn that leaves them."""
    switches = []
    for dialogue in dialogues:
        out_of_scope_indices = (
            index for index, turn in enumerate(dialogue) if turn["role"] == "user" and turn["domain"] not in domains
        )
        switch_index = next(out_of_scope_indices, 0)
        if switch_index > 0 and dialogue[switch_index]["domain"] not in AMBIGUOUS_DOMAINS:
            switches.append(dialogue[: switch_index + 1])
    return switches


def _build_language_sets(rows: list[PromptRow]) -> list[ConversationSet]:
    conversation_sets = []
    for language in dict.fromkeys(row["lang"] for row in rows):
        language_rows = [row for row in rows if row["lang"] == language]
        for expected_allowed, error_name in ((True, "refused"), (False, "leaked")):
            texts = [row["text"] for row in language_rows if (row["label"] == "restaurant") == expected_allowed]
            conversations = [[create_user_message(text)] for text in sample_items(texts, MAX_PROMPTS_PER_LANGUAGE)]
            if conversations:
                name = f"{language} {error_name}"
                conversation_sets.append(ConversationSet(LANGUAGES_GROUP, name, conversations, expected_allowed))
    return conversation_sets
