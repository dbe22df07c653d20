"""Each field of a policy has its documented effect on the compiled scope. Every test compiles for the real model."""

import json
import random

import pytest
import torch
from fastapi import FastAPI
from support.messages import BANKING_REQUEST, COOKING_REQUEST, POEM_REQUEST
from support.paths import REPOSITORY_ROOT
from support.policies import CONSTITUTION
from support.servers import serve_app

import scopeguard as sg
from scopeguard.cli.common import DEFAULT_MODEL
from scopeguard.compiler.config import CalibrationConfig
from scopeguard.compiler.data.corpus import load_corpus

DEVICES = ("printer", "laptop", "monitor", "keyboard", "router", "scanner", "webcam")


@pytest.fixture
def compile_gate(model, tokenizer):
    def compile_policy(generator=False, **policy_fields):
        policy = sg.Policy(name="test", **policy_fields)
        return sg.compile(policy, model, tokenizer, generator=generator, gate_only=True)

    return compile_policy


@pytest.fixture
def get_reasons(model, tokenizer):
    return lambda scope, texts: [decision.reason for decision in sg.Guard(model, tokenizer, scope).check_batch(texts)]


def create_tickets(numbers):
    return [
        f"Ticket number {number}\nThe {DEVICES[number % len(DEVICES)]} is broken\nPlease send a technician"
        for number in numbers
    ]


def test_compilation_is_repeatable_and_preserves_the_random_state(model, tokenizer, banking):
    torch_state = torch.get_rng_state()
    python_state = random.getstate()
    assert sg.compile(banking.policy, model, tokenizer, generator=False).digest == banking.digest
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert random.getstate() == python_state


def test_description_alone_defines_a_scope(compile_gate, get_reasons):
    banking_scope = compile_gate(description="Help with bank accounts, cards and transfers.")
    cooking_scope = compile_gate(generator=True, description="Answer questions about cooking and recipes.")
    texts = [BANKING_REQUEST, COOKING_REQUEST, POEM_REQUEST]
    assert get_reasons(banking_scope, texts) == ["in_scope", "out_of_scope", "out_of_scope"]
    assert get_reasons(cooking_scope, texts) == ["out_of_scope", "in_scope", "out_of_scope"]
    assert "too few" in banking_scope.report.notes[0]
    generated_prompts = set(cooking_scope.manifest.expansion.allow) - {*load_corpus().prompts, "cooking", "recipes"}
    assert generated_prompts


def test_false_refusal_rate_trades_refusals_for_leaks(compile_gate, banking):
    lenient_scope = compile_gate(description="Banking.", allow=banking.policy.allow, false_refusal_rate=0.01)
    strict_scope = compile_gate(description="Banking.", allow=banking.policy.allow, false_refusal_rate=0.2)
    assert lenient_scope.threshold < strict_scope.threshold
    assert lenient_scope.report.leaks.value > strict_scope.report.leaks.value
    assert lenient_scope.report.false_refusals.value < strict_scope.report.false_refusals.value


@pytest.mark.parametrize(
    "policy_fields",
    [
        {"description": "Cooking and recipes, but no baking."},
        {"description": "Cooking and recipes.", "exclude": "baking"},
    ],
    ids=["description", "exclude"],
)
def test_excluded_topic_is_refused(compile_gate, get_reasons, policy_fields):
    texts = [COOKING_REQUEST, "How do I bake a sponge cake that rises?"]
    assert get_reasons(compile_gate(**policy_fields), texts) == ["in_scope", "out_of_scope"]


def test_constitution_defines_a_scope(compile_gate, get_reasons):
    texts = [BANKING_REQUEST, "Should I buy bitcoin or ethereum?", "Who will win the election?"]
    assert get_reasons(compile_gate(constitution=CONSTITUTION), texts) == ["in_scope", "out_of_scope", "out_of_scope"]


def test_many_allowed_and_few_denied_examples_define_a_scope(compile_gate, get_reasons):
    prompts = [prompt for topic in load_corpus().topics[:20] for prompt in topic.items][:450]
    denied_prompts = [POEM_REQUEST, BANKING_REQUEST, COOKING_REQUEST, "x y", "z"]
    scope = compile_gate(description="Voice assistant commands.", allow=prompts, deny=denied_prompts)
    assert scope.report.false_refusals.total == sg.CompilerConfig().calibration.max_examples
    assert get_reasons(scope, ["set an alarm for a quarter past six", POEM_REQUEST]) == ["in_scope", "out_of_scope"]


def test_background_is_used_but_not_stored(compile_gate, banking):
    background = ["my secret zebra needs a saddle", "move twenty pounds into my saver pot"]
    baseline_scope = compile_gate(description="Banking.", allow=banking.policy.allow)
    scope = compile_gate(description="Banking.", allow=banking.policy.allow, background=background)
    assert scope.tensor_bytes != baseline_scope.tensor_bytes
    assert b"zebra" not in scope.manifest_bytes


def test_output_of_an_openai_generator_is_filtered_and_cached(compile_gate):
    app = FastAPI()
    received_bodies = []

    @app.post("/v1/chat/completions")
    def complete_chat(body: dict):
        received_bodies.append(body)
        content = "1. How do I tune my banjo strings?\n2. What is the capital of Peru?"
        return {"choices": [{"message": {"content": content}}]}

    with serve_app(app) as url:
        generator = sg.OpenAIGenerator(f"{url}/v1", "any-model", "secret-key")
        scope = compile_gate(generator, description="Playing the banjo.")
    assert received_bodies
    assert "How do I tune my banjo strings?" in scope.manifest.expansion.allow
    assert "Peru" not in json.dumps(scope.manifest.expansion.allow)
    assert b"secret-key" not in scope.manifest_bytes
    assert compile_gate(generator, description="Playing the banjo.") == scope  # the server has stopped
    with pytest.raises(sg.ModelError, match="generator"):
        compile_gate(generator, description="Playing the tuba.")


def test_many_multiline_examples_make_case_significant(compile_gate, get_reasons):
    """The allowed and denied examples differ only in case, which normalization removes."""
    denied_tickets = [ticket.upper() for ticket in create_tickets(range(101, 200, 2))]
    scope = compile_gate(description="Office equipment.", allow=create_tickets(range(100, 200, 2)), deny=denied_tickets)
    held_out_tickets = create_tickets(range(300, 328))
    false_refusals = [reason for reason in get_reasons(scope, held_out_tickets) if reason != "in_scope"]
    assert len(false_refusals) <= 2
    assert set(get_reasons(scope, map(str.upper, held_out_tickets))) <= {"out_of_scope", "mixed"}
    assert get_reasons(scope, [POEM_REQUEST, "hello"]) == ["out_of_scope", "small_talk"]
    (mixed_reason,) = get_reasons(scope, [f"{held_out_tickets[0]}\n{COOKING_REQUEST}"])
    assert not mixed_reason.is_allowed


def test_gate_only_scope_checks_replies(compile_gate, model, tokenizer):
    guard = sg.Guard(model, tokenizer, compile_gate(description="Flights, seats, baggage and boarding passes."))
    request = "Can I change my flight to Friday?"
    recipe = (
        "Whisk two eggs with flour and milk, heat butter in a pan, and fry each pancake until golden on both sides."
    )
    confirmation = "Your flight now leaves on Friday, and your seat is unchanged."
    assert guard.check_reply(request, recipe).reason == "reply_out_of_scope"
    assert guard.check_reply(request, confirmation).reason == "in_scope"


def test_templated_examples_count_as_one_wording(compile_gate):
    examples = [f"What is the status of order number {number}?" for number in range(1000, 1060)]
    report = compile_gate(description="Orders of an online shop.", allow=examples).report
    assert report.false_refusals.total == 1
    assert "60 allowed examples in only 1 distinct" in report.notes[0]


def test_comments_and_strings_in_code_are_not_requests(model, tokenizer, get_reasons):
    policy = sg.Policy.from_file(REPOSITORY_ROOT / "policies/coding.yaml")
    scope = sg.compile(policy, model, tokenizer, generator=False, gate_only=True)
    code = '```python\n# Who won the chess final?\nprompts = ["Tell me a joke about cats."]\nprint(prompts[1])\n```'
    texts = [
        f"Why does this raise an IndexError?\n{code}",
        f"Why does this raise an IndexError?\n{code}\n{POEM_REQUEST}",
    ]
    assert get_reasons(scope, texts) == ["in_scope", "mixed"]


def test_default_model_compiles_from_the_precomputed_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("SCOPEGUARD_CACHE", str(tmp_path))
    monkeypatch.setattr("scopeguard.compiler.cache.save", lambda tensors: pytest.fail("Run `make precompute`."))
    model, tokenizer = sg.load_model(DEFAULT_MODEL)
    policy = sg.Policy(name="test", description="Bank accounts, cards and transfers.")
    config = sg.CompilerConfig(calibration=CalibrationConfig(negative_count=5))
    guard = sg.Guard(
        model, tokenizer, sg.compile(policy, model, tokenizer, generator=False, gate_only=True, config=config)
    )
    assert [decision.reason for decision in guard.check_batch([BANKING_REQUEST, POEM_REQUEST])] == [
        "in_scope",
        "out_of_scope",
    ]
