"""A stored artifact must give the same decisions in every release. Never regenerate the artifact or the decisions.

ScopeGuard 0.2.1 compiled `scopes/banking` and recorded `golden_decisions.json`, in float32 and with the early exit on.
The file's "conversations" are the decisions on the lines of `conversations.jsonl`, in order.
"""

import json
from pathlib import Path

import pytest
from support.generation import script_replies
from support.paths import REPOSITORY_ROOT

import scopeguard as sg

SCORE_TOLERANCE = 0.005
DIRECTORY = Path(__file__).parent
GOLDEN_DECISIONS = json.loads((DIRECTORY / "golden_decisions.json").read_text())
CONVERSATIONS = [json.loads(line)["messages"] for line in (DIRECTORY / "conversations.jsonl").read_bytes().splitlines()]
EXTERNAL_DIRECTORY = REPOSITORY_ROOT.parent / "shared/compat"


@pytest.fixture
def golden_model(get_guarded_model, golden_scope):
    guarded_model = get_guarded_model(golden_scope)
    guarded_model.guard.clear_cache()
    return guarded_model


def assert_decisions_match(decisions, records):
    assert [decision.reason for decision in decisions] == [record["reason"] for record in records]
    expected_scores = [record["score"] for record in records]
    assert [decision.score for decision in decisions] == pytest.approx(expected_scores, abs=SCORE_TOLERANCE)


def test_artifact_has_the_recorded_digest(golden_scope):
    assert golden_scope.digest == GOLDEN_DECISIONS["digest"]


def test_batch_gives_the_recorded_decisions(golden_model):
    assert_decisions_match(golden_model.check_batch(CONVERSATIONS), GOLDEN_DECISIONS["conversations"])


def test_single_checks_give_the_recorded_decisions(golden_model):
    """The early exit takes another code path for a single text than for a batch."""
    decisions = [golden_model.check(messages) for messages in CONVERSATIONS[::4]]
    assert_decisions_match(decisions, GOLDEN_DECISIONS["conversations"][::4])


def test_reply_checks_give_the_recorded_decisions(golden_model):
    records = GOLDEN_DECISIONS["reply_checks"]
    decisions = [golden_model.check_reply(record["request"], record["reply"]) for record in records]
    assert_decisions_match(decisions, records)


@pytest.mark.parametrize(
    "record", GOLDEN_DECISIONS["generated_replies"], ids=lambda record: (record["script"] or record["request"])[-20:]
)
def test_generation_gives_the_recorded_reply(golden_model, tokenizer, record):
    """A record with a `script` pins the monitor. One without has a vague request, and pins guidance."""
    options = script_replies(tokenizer, record["request"], [record["script"]]) if record["script"] else {}
    options |= {"max_new_tokens": record["max_new_tokens"], "do_sample": False}
    reply = golden_model.chat(record["request"], **options)
    assert_decisions_match([reply.decision], [record])
    assert (reply.text, reply.reply_tokens) == (record["text"], record["reply_tokens"])


@pytest.mark.skipif(not EXTERNAL_DIRECTORY.exists(), reason="requires ../shared/compat")
def test_external_store_and_token_give_the_recorded_decisions():
    expected = json.loads((EXTERNAL_DIRECTORY / "expected.json").read_text())
    guard = sg.load_guard(sg.Store(EXTERNAL_DIRECTORY / "scopes"), device="cpu", dtype="float32")
    conversations = [record["messages"] for record in expected["decisions"]]
    assert_decisions_match(guard.check_batch(conversations, token=expected["token"]), expected["decisions"])
