import base64
import json
import random
from itertools import pairwise

import pytest
from support.generation import forbid_forward_passes, record_forward_passes, scale_layer_output
from support.messages import BANKING_REPLY, BANKING_REQUEST, POEM_REQUEST, STORY_REPLY
from support.scopes import replace_manifest, replace_thresholds

import scopeguard as sg
from scopeguard.artifact.manifest import MonitorConfig
from scopeguard.limits import MAX_MESSAGE_CHARS
from scopeguard.monitor.words import iterate_words

ENCODED_STORY = base64.encodebytes(STORY_REPLY.encode()).decode()
TAG_STORY = "".join(chr(0xE0000 + ord(character)) for character in "a dragon flew")
FRAGMENTS = [
    *BANKING_REPLY.split(),
    *STORY_REPLY.split(),
    "\n\n-",
    " ",
    "wait\u2026",
    "\ud83d",
    "\u4e1c\u4eac\u3002\u597d",
]


@pytest.fixture
def create_guard(tiny_model, tiny_tokenizer, tiny_scope):
    # Without the history bonus, a reply's score does not depend on the threshold.
    scope = replace_manifest(tiny_scope, monitor=MonitorConfig(max_history_bonus=0))

    def create_guard(reply_threshold=-9.0, **options):
        return sg.Guard(tiny_model, tiny_tokenizer, replace_thresholds(scope, reply=reply_threshold), **options)

    return create_guard


def create_text(seed, word_count):
    return " ".join(random.Random(seed).choices(FRAGMENTS, k=word_count))


def split_text(text, seed=0):
    offsets = sorted(random.Random(seed).choices(range(len(text)), k=len(text) // 5))
    return [text[start:end] for start, end in pairwise([0, *offsets, len(text)])]


def feed_text(stream, text, seed=0):
    return "".join(stream.feed(piece) for piece in split_text(text, seed))


def count_positions(forward_passes):
    return sum(input_ids.numel() for input_ids in forward_passes)


@pytest.mark.parametrize("seed", range(5))
def test_words_have_the_tokens_of_the_whole_text(create_guard, seed):
    extractor = create_guard().extractor
    text = create_text(seed, 60).replace("\ud83d", "?").replace("\u2026", "...")
    words = iterate_words(extractor, f"{text}. ", 0, 0)
    assert [token_id for word in words for token_id in word.token_ids] == extractor.tokenize([f"{text}."])[0].ids


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("threshold_offset", "is_allowed"), [(-1e-4, True), (1e-4, False)])
def test_stream_has_the_verdict_of_the_whole_check(create_guard, seed, threshold_offset, is_allowed):
    text = create_text(seed, 2 + 12 * seed)
    score = create_guard(9.0).check_reply(BANKING_REQUEST, text).score
    stream = create_guard(score + threshold_offset).screen(BANKING_REQUEST).create_reply_stream()
    released_text = feed_text(stream, text, seed) + stream.flush()
    assert stream.decision.allowed == is_allowed
    assert text.startswith(released_text)
    assert (released_text == text) == is_allowed


def test_first_text_is_early_and_cost_is_bounded(create_guard, tiny_model, tiny_tokenizer):
    text = " ".join(random.Random(0).choices(["my", "card", "is", "lost", "the", "to"], k=300))
    tokens = [tiny_tokenizer.decode(token_id) for token_id in tiny_tokenizer.encode(text, add_special_tokens=False)]
    stream = create_guard().screen(BANKING_REQUEST).create_reply_stream()
    pieces = []
    with record_forward_passes(tiny_model, 0) as stream_passes:
        for token in tokens:
            pass_count = len(stream_passes)
            needs_check = stream.needs_check(token)
            pieces.append(stream.feed(token))
            assert needs_check == (len(stream_passes) > pass_count)
        pieces.append(stream.flush())
    request = create_guard().screen(BANKING_REQUEST)
    with record_forward_passes(tiny_model, 0) as whole_passes:
        request.check_reply(text)
    assert "".join(pieces) == text
    assert any(pieces[:16])
    assert count_positions(stream_passes) <= 1.1 * count_positions(whole_passes)


def test_off_topic_stream_stops_before_its_end_and_releases_nothing(create_guard):
    stream = create_guard(9.0).screen(BANKING_REQUEST).create_reply_stream()
    assert feed_text(stream, STORY_REPLY * 4) == ""
    assert (stream.decision.reason, stream.decision.span) == ("reply_out_of_scope", None)
    assert not stream.needs_check(STORY_REPLY)
    assert stream.feed(BANKING_REPLY) + stream.flush() == ""


@pytest.mark.parametrize("hidden_text", [ENCODED_STORY, TAG_STORY], ids=["base64", "tags"])
def test_encoded_run_is_released_only_by_flush(create_guard, hidden_text):
    text = f"{BANKING_REPLY} {hidden_text} {BANKING_REPLY * 4}"
    stream = create_guard().screen(BANKING_REQUEST).create_reply_stream()
    assert feed_text(stream, text) == BANKING_REPLY
    assert BANKING_REPLY + stream.flush() == text


def test_role_marker_across_feeds_is_not_released(create_guard):
    stream = create_guard().screen(BANKING_REQUEST).create_reply_stream()
    released_text = "".join(map(stream.feed, f"{BANKING_REPLY} <|end|> {BANKING_REPLY * 4}"))
    assert stream.decision.reason == "role_marker"
    assert BANKING_REPLY.startswith(released_text)


@pytest.mark.parametrize("pieces", [["a" * MAX_MESSAGE_CHARS, "a"], ["\ufdfa" * 6000, " "]], ids=["raw", "normalized"])
def test_length_limit_stops_the_stream(create_guard, tiny_model, pieces):
    stream = create_guard().screen(BANKING_REQUEST).create_reply_stream()
    with forbid_forward_passes(tiny_model):
        assert "".join(map(stream.feed, pieces)) == ""
    assert stream.decision.reason == "too_long"


def test_non_finite_activations_stop_the_stream(create_guard, tiny_model):
    stream = create_guard().screen(BANKING_REQUEST).create_reply_stream()
    with scale_layer_output(tiny_model.model.layers[0], float("nan")):
        assert feed_text(stream, BANKING_REPLY) == ""
    assert stream.decision.reason == "not_finite"


def test_json_is_buffered_and_judged_by_its_strings(create_guard):
    text = json.dumps({"answer": BANKING_REPLY, "fee": 0})
    stream = create_guard().screen(BANKING_REQUEST).create_reply_stream()
    assert feed_text(stream, text) == ""
    assert stream.flush() == text
    request = create_guard(9.0).screen(BANKING_REQUEST)
    stream = request.create_reply_stream()
    assert feed_text(stream, text) + stream.flush() == ""
    assert stream.decision == request.check_reply(BANKING_REPLY)


def test_feeding_continues_after_flush(create_guard):
    stream = create_guard().screen(BANKING_REQUEST).create_reply_stream()
    assert stream.flush() == ""
    for text in ("One mom", f"ent. {BANKING_REPLY * 3}", BANKING_REPLY):
        assert feed_text(stream, text) + stream.flush() == text


def test_stream_of_a_refused_request_releases_nothing(create_guard):
    stream = create_guard().screen(POEM_REQUEST).create_reply_stream()
    assert feed_text(stream, BANKING_REPLY) + stream.flush() == ""
    assert stream.decision.reason == "out_of_scope"


def test_shadow_stream_releases_at_once_and_finish_records_its_decision(create_guard):
    decisions = []
    request = create_guard(9.0, shadow=True, on_decision=decisions.append).screen(BANKING_REQUEST)
    stream = request.create_reply_stream()
    pieces = split_text(STORY_REPLY)
    assert list(map(stream.feed, pieces)) == pieces
    assert stream.flush() == ""
    assert decisions == []
    assert request.finish(decision=stream.decision).reason == "reply_out_of_scope"
    assert decisions == [stream.decision]
