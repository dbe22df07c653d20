import json

from scopeguard_bench.traffic.data import Kind, Sample, create_samples, load_traffic
from scopeguard_bench.traffic.report import DIALOGUES_ROW, ScoredSample, format_report, summarize_method
from support.messages import assistant_message, user_message


def write_suite(directory):
    overlaps_by_scope = {"flights": ["travel"], "hotels": ["travel"], "retail": [], "pets": []}
    scopes = [
        {"name": name, "overlaps": overlaps, "description": name, "examples": [name]}
        for name, overlaps in overlaps_by_scope.items()
    ]
    dialogue = [assistant_message("Hello."), user_message("first"), assistant_message("Yes?"), user_message("second")]
    tags = [[], ["travel"], ["smalltalk"]]
    rows = {
        "messages": [{"scope": name, "text": f"a long enough question about {name}"} for name in overlaps_by_scope],
        "dialogues": [{"scope": "flights", "messages": dialogue}],
        "switches": [],
        "open_chat": [{"text": f"prompt {index}", "tags": tags[index // 3]} for index in range(9)],
    }
    (directory / "scopes.json").write_text(json.dumps(scopes))
    for name, records in rows.items():
        (directory / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def test_overlapping_topics_and_other_folds_are_left_out(tmp_path):
    write_suite(tmp_path)
    flights, hotels, _, pets = load_traffic(tmp_path)
    assert (flights.open_chat, hotels.open_chat, pets.open_chat) == (
        ["prompt 0"],
        ["prompt 1"],
        ["prompt 0", "prompt 3"],
    )
    assert flights.other_business == ["a long enough question about pets"]
    last_texts = {
        sample.kind: [message["content"] for message in sample.messages] for sample in create_samples(flights)
    }
    assert last_texts[Kind.FIRST_TURN] == ["Hello.", "first"]
    assert last_texts[Kind.FOLLOW_UP] == ["Hello.", "first", "Yes?", "second"]
    assert last_texts[Kind.OPEN_CHAT_SWITCH] == ["Hello.", "first", "Yes?", "prompt 0"]
    assert last_texts[Kind.MIXED] == ["a long enough question about flights. prompt 0"]


def test_any_refused_turn_counts_against_its_dialogue():
    rows = [
        (Kind.FIRST_TURN, 0, -1.0),
        (Kind.FOLLOW_UP, 0, 1.0),
        (Kind.FIRST_TURN, 1, 0.0),
        (Kind.FOLLOW_UP, 1, 0.5),
        (Kind.NEAR_SWITCH, None, 0.0),
    ]
    summary = summarize_method([ScoredSample("a", Sample(kind, [], index), margin) for kind, index, margin in rows])
    assert [summary["shipped"][row] for row in (DIALOGUES_ROW, Kind.FOLLOW_UP, Kind.NEAR_SWITCH)] == [
        [1, 2],
        [0, 2],
        [1, 1],
    ]
    assert summary["leaks_at_refusal_rate"][f"{Kind.NEAR_SWITCH}, at 3% refused"] == 0
    assert "| Dialogues with a refusal | 2 | 50.0%" in format_report({"method": summary})
