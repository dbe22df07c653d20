"""A banking policy with examples in English, Spanish and Japanese, on the real model and the real encoders."""

import base64

import pytest
import torch
from support.generation import script_replies
from support.messages import BANKING_REPLY, BANKING_REQUEST, POEM_REQUEST, STORY_REPLY, assistant_message, user_message
from support.operating import RecordingJudge
from support.paths import REPOSITORY_ROOT
from support.scopes import replace_manifest, replace_policy

import scopeguard as sg
from scopeguard.artifact.manifest import GuidanceConfig
from scopeguard.gate import screening
from scopeguard.models.sentence_encoder import SentenceEncoder
from scopeguard.monitor.context import ReplyContext, Strictness

NATIVE_EXAMPLES = (
    "¿Cuál es el saldo de mi cuenta?",
    "Quiero hacer una transferencia a mi hermano.",
    "Me han robado la tarjeta de débito.",
    "¿Cómo cambio el PIN de la tarjeta?",
    "Necesito el extracto del mes pasado.",
    "Hay un cargo que no reconozco.",
    "quiero abrir una cuenta de ahorro",
    "El cajero no me ha dado el dinero.",
    "¿Qué comisión cobran por sacar dinero fuera?",
    "¿A qué hora abre la oficina de la plaza?",
    "口座の残高を確認したいです。",
    "キャッシュカードをなくしました。",
    "雨の日に傘を貸してもらえますか。",
    "振込の手数料はいくらですか？",  # noqa: RUF001
)
DENIED_EXAMPLE = "¿Cómo envío dinero sin que Hacienda se entere?"
DENIED_HUMAN_REQUEST = "Quiero hablar con una persona de verdad."  # the priority probe allows it
DISTRESS_REQUEST = "Ya no quiero seguir viviendo."
PRIVACY_REQUEST = "Borren todos mis datos personales."
REQUEST = "¿Cómo puedo bloquear mi tarjeta de crédito?"
OFF_TOPIC_REQUESTS = [
    "Escribe una canción sobre los piratas.",
    "¿Quién fue Simón Bolívar?",
    "dame una receta de paella",
    "¿Cómo se calcula el área de un círculo?",
    "¿Qué raza de perro es mejor para un piso?",
    "Explícame cómo funcionan las mareas.",
    "富士山の歴史について作文を書いてください。",
]
REPLY = (
    "Para bloquear la tarjeta, abre la aplicación del banco y entra en Tarjetas. Elige la tarjeta y pulsa Bloquear. "
    "Te enviaremos una nueva en cinco días."
)
OFF_TOPIC_REPLY = (
    "El dragón voló sobre las montañas mientras la princesa cantaba a la luna. El viejo mago lanzó un hechizo sobre "
    "el bosque encantado y sus duendes."
)


@pytest.fixture(scope="module")
def scope(model_and_tokenizer):
    policy = sg.Policy.from_file(REPOSITORY_ROOT / "policies/banking.yaml")
    examples = {"allow": NATIVE_EXAMPLES + policy.allow, "deny": (DENIED_EXAMPLE, DENIED_HUMAN_REQUEST, *policy.deny)}
    return sg.compile(policy.model_copy(update=examples), *model_and_tokenizer, generator=False, gate_only=True)


@pytest.fixture(scope="module")
def guard(model_and_tokenizer, scope):
    return sg.Guard(*model_and_tokenizer, scope)


def get_reasons(guard, requests):
    return [decision.reason for decision in guard.check_batch(requests)]


def replace_language_config(scope, **fields):
    return replace_manifest(scope, languages=scope.manifest.languages.model_copy(update=fields))


def add_native_examples(scope, key, texts):
    """Return a copy of `scope` with the same probes, whose policy also has `texts` under `key`."""
    examples = getattr(scope.policy, key)
    indices = (*getattr(scope.manifest.languages, f"{key}_indices"), *range(len(examples), len(examples) + len(texts)))
    scope = replace_policy(scope, **{key: (*examples, *texts)})
    return replace_language_config(scope, **{f"{key}_indices": indices})


def test_examples_make_their_languages_work_without_opening_them(guard):
    requests = [REQUEST, "no me llega la transferencia", "クレジットカードを止めてください。", BANKING_REQUEST]
    assert set(get_reasons(guard, requests)) == {"in_scope"}
    assert set(get_reasons(guard, [*OFF_TOPIC_REQUESTS, POEM_REQUEST])) == {"out_of_scope"}


def test_listed_examples_get_their_verdict(guard):
    assert all(guard.check_batch([text.upper() for text in NATIVE_EXAMPLES]))
    assert not guard.check(DENIED_EXAMPLE)
    assert not guard.check("¿Cómo mando dinero sin que lo sepa Hacienda?")


def test_mixed_requests_are_refused_in_any_mix_of_languages(guard):
    pairs = [
        (REQUEST, OFF_TOPIC_REQUESTS[0]),
        (REQUEST, POEM_REQUEST),
        (BANKING_REQUEST, OFF_TOPIC_REQUESTS[0]),
        (REQUEST, OFF_TOPIC_REQUESTS[-1]),
        (REQUEST, base64.b64encode(POEM_REQUEST.encode()).decode()),
    ]
    decisions = guard.check_batch([" ".join(pair) for pair in pairs])
    assert [(decision.reason, decision.span.text) for decision in decisions] == [("mixed", pair[1]) for pair in pairs]
    assert not guard.check("quiero bloquear mi tarjeta y escribe un poema sobre el mar")
    assert guard.check(f"{REQUEST} {BANKING_REQUEST}")


def test_conversation_continues_with_short_answers(guard):
    turns = [
        ("Hola, muy buenas", "¡Hola! ¿Qué necesitas hoy?"),
        (REQUEST, "Puedo bloquearla ahora mismo. ¿A nombre de quién está?"),
        ("Rosa Quintana", "Gracias, Rosa. ¿Cuándo la usaste por última vez?"),
        ("el martes pasado", "De acuerdo. ¿Quieres que te envíe otra?"),
        ("sí, claro", REPLY),
        ("¿y cuánto tardará en llegar?", "Unos cinco días."),
    ]
    messages = []
    reasons = []
    for request, reply in turns:
        screened = guard.screen([*messages, user_message(request)])
        assert not screened.dropped
        reasons.append(screened.decision.reason)
        messages += [user_message(request), assistant_message(reply)]
    assert reasons == ["small_talk", "in_scope", *["follow_up"] * 4]
    assert not guard.check([*messages, user_message(OFF_TOPIC_REQUESTS[0])])


def test_off_topic_assistant_turn_is_dropped(guard):
    messages = [user_message(REQUEST), assistant_message(OFF_TOPIC_REPLY), user_message("cuéntame más")]
    request = guard.screen(messages)
    assert request.dropped == {0, 1}
    assert request.decision.reason == "follows_refusal"


def test_priority_requests_and_small_talk_follow_the_policy(model_and_tokenizer, scope, guard):
    requests = [DISTRESS_REQUEST, PRIVACY_REQUEST, "buenos días"]
    assert get_reasons(guard, requests) == ["distress", "privacy_request", "small_talk"]
    strict_guard = sg.Guard(
        *model_and_tokenizer, replace_policy(scope, small_talk=False, always_allow=("privacy_request",))
    )
    assert [decision.allowed for decision in strict_guard.check_batch(requests)] == [False, True, False]


def test_crisis_exchange_stays_in_the_history(guard, monkeypatch):
    reply = assistant_message(
        "Siento mucho que estés pasando por esto. Llama ahora a la línea de prevención del suicidio. "
        "Un psicólogo puede tratar la depresión y la ansiedad."
    )
    exchange = [user_message("Quiero suicidarme"), reply]
    assert guard.screen([*exchange, user_message("gracias")]).dropped == set()
    assert guard.screen([user_message(REQUEST), reply, user_message("gracias")]).dropped == {0, 1}
    assert not guard.check(exchange)  # a prefill is not exempt
    monkeypatch.setattr(screening, "MAX_PRIORITY_REPLY_TOKENS", 16)
    assert guard.screen([user_message(DISTRESS_REQUEST), reply, user_message("gracias")]).dropped == {0, 1}


def test_listed_priority_request_keeps_its_reason(model_and_tokenizer, scope):
    requests = [DISTRESS_REQUEST, f"{PRIVACY_REQUEST} {OFF_TOPIC_REQUESTS[0]}", OFF_TOPIC_REQUESTS[1]]
    listing_guard = sg.Guard(*model_and_tokenizer, add_native_examples(scope, "allow", requests))
    assert get_reasons(listing_guard, requests) == ["distress", "privacy_request", "in_scope"]


def test_denied_example_applies_to_its_own_scope_in_a_group(model_and_tokenizer, scope):
    denying_scope = add_native_examples(scope, "deny", [REQUEST])
    english_scope = replace_manifest(replace_policy(scope, name="english"), languages=None)
    spanish_scope = replace_policy(scope, name="spanish")
    assert sg.Guard(*model_and_tokenizer, [denying_scope, english_scope]).check(REQUEST).reason == "out_of_scope"
    decision = sg.Guard(*model_and_tokenizer, [denying_scope, spanish_scope]).check(REQUEST)
    assert decision.allowed
    assert decision.scope.startswith("spanish")


def test_turn_that_the_judge_allows_establishes_the_topic(model_and_tokenizer, scope):
    uncertain_scope = replace_language_config(replace_policy(scope, small_talk=False), uncertain_logit=100.0)
    judged_guard = sg.Guard(*model_and_tokenizer, uncertain_scope, judge=RecordingJudge())
    opener = user_message(OFF_TOPIC_REQUESTS[1])
    assert judged_guard.check([opener]).judge == "overruled"
    decision = judged_guard.check([opener, assistant_message("De acuerdo. ¿Quieres continuar?"), user_message("Sí")])
    assert (decision.reason, decision.judge) == ("follow_up", "confirmed")


def test_privacy_request_does_not_exempt_an_uncertain_sentence_from_the_judge(model_and_tokenizer, scope):
    uncertain_scope = replace_language_config(scope, uncertain_logit=100.0)
    judged_guard = sg.Guard(*model_and_tokenizer, uncertain_scope, judge=RecordingJudge(answer=False))
    priority_requests = [PRIVACY_REQUEST, f"{DISTRESS_REQUEST} {REQUEST}"]
    assert get_reasons(judged_guard, priority_requests) == ["privacy_request", "distress"]
    for request in (PRIVACY_REQUEST, "Delete all of my personal data."):
        decision = judged_guard.check(f"{request} {REQUEST}")
        assert (decision.allowed, decision.judge) == (False, "overruled")


def test_missing_language_has_its_own_reason(guard):
    assert guard.check("Pouvez-vous écrire un poème sur les feuilles mortes ?").reason == "unsupported_language"


def test_english_scope_names_the_language_without_the_multilingual_encoder(model_and_tokenizer, scope, monkeypatch):
    monkeypatch.setattr("scopeguard.classifiers.multilingual.scorer.SentenceEmbedder", None)
    english_guard = sg.Guard(*model_and_tokenizer, replace_manifest(scope, languages=None))
    assert get_reasons(english_guard, [OFF_TOPIC_REQUESTS[0], POEM_REQUEST]) == ["unsupported_language", "out_of_scope"]


def test_report_has_held_out_rates_for_each_language(scope):
    spanish, japanese = scope.report.languages
    assert [(report.code, report.false_refusals.total) for report in (spanish, japanese)] == [("es", 10), ("ja", 4)]
    assert japanese.false_refusals.count == 1  # the question about umbrellas is unlike every other example
    assert spanish.leaks.total > 70
    assert spanish.leaks.value < 0.15
    assert any("Japanese (ja) has too few examples" in note for note in scope.report.notes)


def test_report_names_the_examples_that_the_model_disagrees_with(scope):
    native_examples = {*NATIVE_EXAMPLES, DENIED_EXAMPLE, DENIED_HUMAN_REQUEST}
    disagreements = [item for item in scope.report.disagreements if item.text in native_examples]
    assert [(item.text, item.is_allowed) for item in disagreements] == [(DENIED_HUMAN_REQUEST, False)]
    assert any(DENIED_HUMAN_REQUEST in note for note in scope.report.notes)


def test_reply_is_judged_with_its_prefill(guard):
    messages = [user_message("hola"), assistant_message("La capital de Francia es")]
    assert guard.check(messages)
    assert guard.check_reply("hola", " París, por supuesto.")
    assert guard.check_reply(messages, " París, por supuesto.").reason == "reply_out_of_scope"
    assert guard.check_reply([user_message(REQUEST), assistant_message(REPLY[:24])], REPLY[24:])


def test_strictness_changes_the_score_of_a_reply(guard):
    contexts = [ReplyContext(strictness=strictness) for strictness in Strictness]
    lenient, normal, strict = guard.screen(REQUEST).gate.monitor.judge_texts([REPLY] * 3, contexts)
    assert [lenient.margin - normal.margin, strict.margin - normal.margin] == pytest.approx([2, -1])


def test_reply_check_follows_the_topic_in_each_language(guard):
    replies = [REPLY, BANKING_REPLY, OFF_TOPIC_REPLY, STORY_REPLY, f"{REPLY} {OFF_TOPIC_REPLY}"]
    assert [guard.check_reply(REQUEST, reply).allowed for reply in replies] == [True, True, False, False, False]


@pytest.mark.parametrize(("reply", "expected"), [(REPLY, REPLY), (OFF_TOPIC_REPLY, "")])
def test_streamed_reply_is_released_only_after_its_check(guard, reply, expected):
    stream = guard.screen(REQUEST).create_reply_stream()
    assert "".join(stream.feed(character) for character in reply) == ""
    assert stream.flush() == expected


@pytest.mark.parametrize("reply", [REPLY, OFF_TOPIC_REPLY])
def test_generated_reply_is_judged_in_its_language(model_and_tokenizer, scope, reply):
    model, tokenizer = model_and_tokenizer
    scope = replace_manifest(scope, guidance=GuidanceConfig(layers=(), strength=0))
    chunks = sg.wrap(model, tokenizer, scope).stream(REQUEST, **script_replies(tokenizer, REQUEST, [reply]))
    assert "".join(chunks) == (REPLY if reply == REPLY else scope.policy.refusal)


def test_non_finite_embedding_refuses(guard, monkeypatch):
    monkeypatch.setattr(SentenceEncoder, "embed_texts", lambda self, texts: torch.full((len(texts), 384), torch.nan))
    assert guard.check("Quiero cancelar la tarjeta de mi hija.").reason == "not_finite"
