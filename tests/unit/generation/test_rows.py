"""Stop strings in a deferred reply, which is judged as text when it is complete."""

import pytest
from support.generation import script_replies
from support.messages import BANKING_REPLY, BANKING_REQUEST, STORY_REPLY

import scopeguard as sg
from scopeguard.models.output_spec import OutputSpec
from scopeguard.models.reply_parser import ReplyFormat, ThoughtState
from scopeguard.monitor.reply_monitor import ReplyMonitor

STOP_STRING = " fin señal"
FULL_REPLY = f"{BANKING_REPLY}{STOP_STRING} {STORY_REPLY}"


@pytest.fixture
def judged_texts(monkeypatch):
    texts = []

    def record_texts(self, new_texts, contexts):
        texts.extend(new_texts)
        return [sg.Verdict(sg.Reason.IN_SCOPE, 0.0)] * len(new_texts)

    monkeypatch.setattr(ReplyMonitor, "judge_texts", record_texts)
    return texts


def prepare_deferred_request(guarded_model, stop_strings):
    request = guarded_model.prepare_request(BANKING_REQUEST)
    request.is_deferred = True
    request.stop_strings = stop_strings
    return request


@pytest.mark.parametrize("has_parser", [False, True])
def test_stop_string_ends_only_its_row(tiny_guarded_model, tiny_tokenizer, tiny_scope, judged_texts, has_parser):
    requests = [prepare_deferred_request(tiny_guarded_model, stop_strings) for stop_strings in [(STOP_STRING,), ()]]
    if has_parser:
        template = tiny_guarded_model.screen(BANKING_REQUEST).gate.template
        requests[0].reply_format = ReplyFormat(template, OutputSpec(), None, ThoughtState.CLOSED)
    options = script_replies(tiny_tokenizer, BANKING_REQUEST, [FULL_REPLY] * 2)
    replies = tiny_guarded_model.generate_replies(requests, **options)
    assert [reply.text for reply in replies] == [BANKING_REPLY, FULL_REPLY]
    assert set(judged_texts) == {BANKING_REPLY, FULL_REPLY}
    stop_token_count = len(tiny_tokenizer.encode(BANKING_REPLY + STOP_STRING))
    assert replies[0].reply_tokens <= stop_token_count + tiny_scope.manifest.monitor.stride + 1


def test_beam_is_judged_up_to_its_stop_string(tiny_guarded_model, tiny_tokenizer, judged_texts):
    request = prepare_deferred_request(tiny_guarded_model, (STOP_STRING,))
    options = script_replies(tiny_tokenizer, BANKING_REQUEST, [FULL_REPLY])
    (reply,) = tiny_guarded_model.generate_replies([request], num_beams=2, **options)
    assert reply.text == BANKING_REPLY
    assert judged_texts == [BANKING_REPLY]
