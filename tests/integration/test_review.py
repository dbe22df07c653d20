"""Review with the real model's embeddings and dialogue acts."""

from support.messages import ALLOWED_EXCHANGE, user_message
from support.paths import MODEL_NAME
from support.prompt_files import create_log_record, write_json_lines
from support.scopes import replace_policy

import scopeguard as sg
from scopeguard.authoring.review import start_review
from scopeguard.toolkit import UserTurn

RECIPE_REQUESTS = [
    "How do I bake a chocolate cake?",
    "Give me a recipe for a lemon cake",
    "how long to bake a sponge cake",
]
BARE_FOLLOW_UPS = ["yes", "No thanks", "48213", "tell me more", "the second one", "Jane Miller"]


def test_review_clusters_requests_and_omits_bare_follow_ups(model, tokenizer, banking):
    scope = replace_policy(banking, small_talk=False)  # so that the follow-ups are refused when they stand alone
    guard = sg.Guard(model, tokenizer, scope)
    follow_ups = [
        UserTurn(text, history=[*ALLOWED_EXCHANGE, user_message(text)], message_index=2)
        for text in [*BARE_FOLLOW_UPS, RECIPE_REQUESTS[0]]
    ]
    messages = [*RECIPE_REQUESTS, *BARE_FOLLOW_UPS, *follow_ups, scope.policy.allow[0]]
    session = start_review(guard, scope.policy, messages)
    (cluster,) = session.select_clusters()
    assert (set(cluster.texts), cluster.message_count, cluster.keywords[0]) == (set(RECIPE_REQUESTS), 4, "cake")

    answer = session.record_answer(cluster, None)
    later_messages = [*messages, "What is the best recipe for a carrot cake?"]
    assert start_review(guard, scope.policy, later_messages, past_answers=[answer]).select_clusters() == []


def test_review_command_saves_answers_and_does_not_ask_again(run_cli, tmp_path, monkeypatch, banking):
    monkeypatch.setattr(sg, "compile", lambda *_, **__: banking)  # tests/quality runs the command with the compiler
    texts = [*RECIPE_REQUESTS, "Who won the football match last night?"]
    write_json_lines(tmp_path / "log.jsonl", [create_log_record([user_message(text)]) for text in texts])
    policy_path = tmp_path / "bank.yaml"
    policy_path.write_text("name: bank\ndescription: Bank accounts.\ntraffic: log.jsonl\n")
    result = run_cli("review", "bank.yaml", "--model", MODEL_NAME, stdin="auds")
    assert "3 refused messages about cake" in result.stdout
    policy = sg.Policy.from_file(policy_path)
    assert (policy.allow, set(policy.deny)) == ((), set(RECIPE_REQUESTS))
    result = run_cli("review", "bank.yaml", "--model", MODEL_NAME, "--traffic", "log.jsonl", stdin="a")
    assert "0 of 4 messages are open" in result.stdout
    assert sg.Policy.from_file(policy_path) == policy
