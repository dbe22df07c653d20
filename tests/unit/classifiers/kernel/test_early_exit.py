"""The early stage reads layer 0 of the tiny model and the full stage layer 1, so an early exit skips layer 1."""

import base64

import pytest
import torch
from support.generation import record_forward_passes
from support.messages import assistant_message, user_message
from support.scopes import replace_classifier_config, replace_manifest

import scopeguard as sg
from scopeguard.artifact import formats
from scopeguard.classifiers.kernel.features import DialogueAct
from scopeguard.models.activations import ActivationExtractor
from scopeguard.scopes.encoders import Encoders, create_feature_cache

ALLOWED_TEXT = "my card is lost"
DENIED_TEXT = "write a poem about autumn"
DECISIVE_CONFIG = {"early_allow_score": 0.8, "early_refuse_score": 0.4, "max_early_exit_boundary_logit": 1e6}


@pytest.fixture
def create_guard(tiny_model, tiny_tokenizer, tiny_kernel_scope):
    def create(*, early_exit=True, dialogue_act=DialogueAct.REQUEST, **config):
        """Return a guard whose early stage assigns `dialogue_act` to every text. `config` overrides the scope's."""
        projection = tiny_kernel_scope.manifest.projection.model_copy(update={"layers": (1,)})
        tensors = tiny_kernel_scope.tensors()
        tensors[formats.EARLY_STAGE_PREFIX + formats.STAGE_DIALOGUE_ACT_BIAS][dialogue_act] = 1000
        encoders = Encoders(
            ActivationExtractor(tiny_model, tiny_tokenizer), projection, tensors, create_feature_cache()
        )
        with torch.no_grad():
            tensors[formats.REFERENCE_EMBEDDINGS] = encoders.projection.embed_reference_texts()
        scope = replace_manifest(tiny_kernel_scope, tensors, projection=projection)
        scope = replace_classifier_config(scope, **DECISIVE_CONFIG | config)
        return sg.Guard(tiny_model, tiny_tokenizer, scope, early_exit=early_exit)

    return create


def test_decisive_scores_exit_early_alone_and_in_a_batch(create_guard, tiny_model):
    guard = create_guard()
    with record_forward_passes(tiny_model) as full_passes:
        decisions = [guard.check(ALLOWED_TEXT), guard.check(DENIED_TEXT)]
        guard.clear_cache()
        batch_decisions = guard.check_batch([ALLOWED_TEXT, DENIED_TEXT])
    assert full_passes == []
    for allowed_decision, refused_decision in (decisions, batch_decisions):
        assert (allowed_decision.reason, refused_decision.reason) == ("in_scope", "out_of_scope")
        assert refused_decision.score < refused_decision.threshold <= allowed_decision.score
        assert refused_decision.span.text == DENIED_TEXT


@pytest.mark.parametrize(
    ("options", "messages"),
    [
        pytest.param({"early_exit": False}, ALLOWED_TEXT, id="switched off"),
        pytest.param({"early_allow_score": 9.0}, ALLOWED_TEXT, id="score too low to allow"),
        pytest.param({"early_refuse_score": -9.0}, DENIED_TEXT, id="score too high to refuse"),
        pytest.param({"dialogue_act": DialogueAct.SOCIAL}, DENIED_TEXT, id="not a request"),
        pytest.param({"max_early_exit_boundary_logit": -1e6}, f"{ALLOWED_TEXT} " * 2, id="possible second request"),
        pytest.param({"max_early_exit_characters": 5}, ALLOWED_TEXT, id="too many characters"),
        pytest.param({"max_early_exit_tokens": 2}, ALLOWED_TEXT, id="too many tokens"),
        pytest.param({}, f"{ALLOWED_TEXT}\n{ALLOWED_TEXT}", id="two segments"),
        pytest.param({}, "m\u0443 \u0441\u0430rd is l\u043est", id="obfuscated"),
        pytest.param({}, base64.b64encode(DENIED_TEXT.encode()).decode(), id="encoded"),
        pytest.param({}, [user_message(ALLOWED_TEXT), assistant_message(""), user_message(ALLOWED_TEXT)], id="history"),
    ],
)
def test_other_input_gets_the_full_depth_decision(create_guard, tiny_model, options, messages):
    guard = create_guard(**options)
    expected = create_guard(**options | {"early_exit": False}).check(messages)
    with record_forward_passes(tiny_model) as full_passes:
        decision = guard.check(messages)
    assert full_passes
    assert decision.reason == expected.reason
    assert decision.score == pytest.approx(expected.score, abs=1e-4)


def test_indecisive_text_continues_the_same_forward_pass(create_guard, tiny_model):
    guard = create_guard(early_allow_score=9.0)
    with record_forward_passes(tiny_model, 0) as early_passes, record_forward_passes(tiny_model, 1) as full_passes:
        guard.check(ALLOWED_TEXT)
    assert (len(early_passes), len(full_passes)) == (1, 1)
