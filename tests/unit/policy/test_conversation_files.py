import json

import pytest
from support.messages import assistant_message, system_message, user_message
from support.prompt_files import read_labelled, write_json_lines

import scopeguard as sg
from scopeguard.messages import parse_messages
from scopeguard.policy.files import read_turns

MESSAGES = [user_message("a"), assistant_message("x"), user_message("b")]
HEADER = "conversation_id,role,text"


def write_file(tmp_path, suffix, content):
    path = tmp_path / f"chats{suffix}"
    path.write_text(content)
    return path


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".jsonl", json.dumps({"messages": MESSAGES}) + "\n" + json.dumps([user_message("c"), MESSAGES[1]])),
        (".json", json.dumps([{"Messages": MESSAGES}, {"messages": [user_message("c")]}])),
        (".json", json.dumps([MESSAGES, [user_message("c")]])),
        (".json", json.dumps([*({"chat_id": 1} | item for item in MESSAGES), {"chat_id": 2} | user_message("c")])),
        (".csv", f"{HEADER}\n1,user,a\n2,user,c\n1,assistant,x\n,,\n1,user,b\n"),
        (".csv", "Session ID;Speaker;Message\n1;Customer;a\n;Agent;x\n;Customer;b\n2;Customer;c\n"),
        (".csv", f"{HEADER},turn\n1,user,b,10\n1,user,a,2\n1,bot,x,9\n2,user,c,1\n"),
        (".csv", f"{HEADER},time\n1,user,b,2026-01-02\n1,bot,x,2026-01-01\n1,user,a,2026-01-01\n2,user,c,\n"),
    ],
)
def test_each_user_turn_has_its_history(tmp_path, suffix, content):
    turns = read_turns(write_file(tmp_path, suffix, content))
    assert [turn.messages for turn in turns] == [MESSAGES[:1], MESSAGES, [user_message("c")]]
    assert [(turn.conversation_index, turn.is_follow_up) for turn in turns] == [(0, False), (0, True), (1, False)]


def test_rows_without_conversation_id_are_separate_prompts(tmp_path):
    turns = read_turns(write_file(tmp_path, ".csv", "role,text\nuser,a\nassistant,x\nuser,b\n"))
    assert [(turn.messages, turn.conversation_index) for turn in turns] == [("a", None), ("b", None)]


@pytest.mark.parametrize(
    ("tool_call", "tool_result"),
    [
        ({"role": "assistant", "content": None, "tool_calls": [{"id": "1"}]}, {"role": "tool", "content": "{}"}),
        ({"role": "assistant", "tool_calls": [{"id": "1"}]}, {"role": "tool", "content": {"balance": 1}}),
        (assistant_message([{"type": "tool_use"}]), user_message([{"type": "tool_result", "content": "1"}])),
    ],
)
def test_tool_calls_are_valid_history(tmp_path, tool_call, tool_result):
    messages = [system_message("s"), MESSAGES[0], tool_call, tool_result, *MESSAGES[1:]]
    _, turn = read_turns(write_file(tmp_path, ".json", json.dumps(messages)))
    parsed_messages = parse_messages(turn.messages)
    assert [message.role for message in parsed_messages] == ["system", "user", "assistant", "tool", "assistant", "user"]
    assert all(message.is_readable for message in parsed_messages)


def test_user_image_stays_in_history(tmp_path):
    message = user_message([{"type": "text", "text": "a"}, {"type": "image_url"}])
    (turn,) = read_turns(write_json_lines(tmp_path / "chats.jsonl", [{"messages": [message]}]))
    assert turn.messages == [message]


@pytest.mark.parametrize(
    ("record", "expected_labels"),
    [
        ({"messages": MESSAGES}, [None, None]),
        ({"messages": MESSAGES, "label": "allow"}, [True, True]),
        ({"messages": MESSAGES, "label": "deny"}, [None, False]),
        ({"messages": [*MESSAGES[:2], MESSAGES[2] | {"label": "deny"}], "label": "allow"}, [True, False]),
    ],
)
def test_turns_inherit_conversation_label(tmp_path, record, expected_labels):
    path = write_json_lines(tmp_path / "chats.jsonl", [record])
    assert [label for _, label in read_labelled(path)] == expected_labels


def test_table_has_conversation_label_column(tmp_path):
    content = f"{HEADER},conversation_label\n1,user,a,deny\n1,bot,x,deny\n1,user,b,deny\n2,user,c,allow\n2,user,d,\n"
    assert read_labelled(write_file(tmp_path, ".csv", content)) == [("a", None), ("b", False), ("c", True), ("d", True)]
    with pytest.raises(sg.PolicyError, match="line 7: `conversation_label` is 'deny'"):
        read_labelled(write_file(tmp_path, ".csv", f"{content}2,user,e,deny\n"))
