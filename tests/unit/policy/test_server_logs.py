import random

import pytest
from support.messages import assistant_message, system_message, user_message
from support.prompt_files import create_log_record, read_labelled, write_json_lines

import scopeguard as sg
from scopeguard.limits import MAX_MESSAGE_CHARS
from scopeguard.policy.files import read_prompts, read_turns

MESSAGES = [user_message("a"), assistant_message("x"), user_message("b"), assistant_message("y"), user_message("c")]
TOOL_MESSAGES = [assistant_message(""), {"role": "tool", "content": "{}"}]


@pytest.fixture
def write_log(tmp_path):
    return lambda *records: write_json_lines(tmp_path / "decisions.jsonl", records)


@pytest.mark.parametrize(
    "requests",
    [
        pytest.param([MESSAGES[:1], MESSAGES[:3], MESSAGES], id="growing"),
        pytest.param([MESSAGES[:3], MESSAGES], id="rotated log"),
        pytest.param([MESSAGES[:1], MESSAGES[:3], MESSAGES[:3], MESSAGES], id="retry"),
        pytest.param([MESSAGES[:1], MESSAGES[:3], MESSAGES[2:]], id="sliding window"),
        pytest.param([MESSAGES[:1], [], MESSAGES], id="reply check"),
        pytest.param([MESSAGES[:1], [*MESSAGES[:2], user_message("")], MESSAGES], id="message without text"),
        pytest.param([[system_message(str(count)), *MESSAGES[:count]] for count in (1, 3, 5)], id="system prompt"),
        pytest.param(
            [MESSAGES[:1], MESSAGES[:1] + TOOL_MESSAGES, MESSAGES[:1] + TOOL_MESSAGES + MESSAGES[1:]], id="tool call"
        ),
    ],
)
def test_each_turn_is_read_once(write_log, requests):
    turns = read_turns(write_log(*map(create_log_record, requests)))
    assert [(turn.text, turn.conversation_index) for turn in turns] == [("a", 0), ("b", 0), ("c", 0)]
    assert turns[-1].messages == requests[-1]


def test_identical_openers_are_separate_unless_they_share_request_id(write_log):
    records = [create_log_record(MESSAGES[:1], request_id=request_id) for request_id in "122"]
    assert [turn.conversation_index for turn in read_turns(write_log(*records))] == [0, 1]


@pytest.mark.parametrize("seed", range(20))
def test_interleaved_conversations_are_recovered(write_log, seed):
    rng = random.Random(seed)
    histories = [[] for _ in range(8)]
    records = []
    for request_index in range(40):
        history = rng.choice(histories)
        history.append(user_message(rng.choice(["hi", "yes", "no"])))
        records.append(create_log_record(list(history)))
        history.append(assistant_message(f"reply {request_index}"))
    turns = read_turns(write_log(*records))
    assert [turn.messages for turn in turns] == [record["messages"] for record in records]
    assert len({turn.conversation_index for turn in turns}) == sum(map(bool, histories))


def test_logged_verdict_is_not_a_label(write_log):
    path = write_log(create_log_record(MESSAGES[:1]), create_log_record(MESSAGES[:3], label="allow"))
    assert read_labelled(path) == [("a", None), ("b", True)]


def test_label_on_retry_only_is_rejected(write_log):
    records = [create_log_record(MESSAGES[:3]), create_log_record(MESSAGES[:3], label="deny")]
    with pytest.raises(sg.PolicyError, match=r"line 2.*an earlier line has this turn"):
        read_labelled(write_log(*records))
    assert read_labelled(write_log(records[1], records[1])) == [("a", None), ("b", False)]


def test_refused_request_is_rejected_under_allow(write_log):
    with pytest.raises(sg.PolicyError, match="labelled 'allowed=False'"):
        read_prompts(write_log(create_log_record(text="a")), expected_label=True)


def test_log_without_prompts_names_option(write_log):
    with pytest.raises(sg.PolicyError, match=r"line 1: .*--log-prompts"):
        sg.Policy(name="bank", description="Banking.", traffic=write_log(create_log_record()))


def test_log_is_policy_traffic(write_log):
    path = write_log(
        create_log_record(MESSAGES[:1]),
        create_log_record(MESSAGES[:3], scope="bank@2"),
        create_log_record(text="another scope", scope="shop@1"),
        create_log_record(text="x" * (MAX_MESSAGE_CHARS + 1), reason="too_long"),
        create_log_record(text="lone \ud800"),
    )
    assert sg.Policy(name="bank", description="Banking.", traffic=path).traffic == ("a", "b", "lone ?")
    with pytest.raises(sg.PolicyError, match="no line for 'hotel'"):
        sg.Policy(name="hotel", description="Hotels.", traffic=path)
