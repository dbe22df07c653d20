import csv
import json
import subprocess
import sys

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.prompt_files import read_labelled

import scopeguard as sg
from scopeguard.policy.files import read_prompts

PROMPTS = ["where is my order, please?", "café card; declined"]


@pytest.fixture
def write_file(tmp_path):
    def write_content(suffix, content):
        path = tmp_path / f"prompts{suffix}"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write_content


def format_json_lines(*records):
    return "\n".join(map(json.dumps, records))


def build_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".txt", "\ufeffwhere is my order, please?\r\n\r\n café card; declined \r\n"),
        (".csv", 'text\n"where is my order, please?"\ncafé card; declined\n'),
        (".CSV", '\ufeffId;Prompt\r\n1;where is my order, please?\r\n;\r\n2;"café card; declined"\r\n'),
        (".csv", 'Prompts,\n\n"TEXT",note\n"where is my order, please?",x\ncafé card; declined,\n'),
        (".tsv", "Export\n Text \tlabel\nwhere is my order, please?\tallow\ncafé card; declined\tyes\n"),
        (".txt", "allow where is my order, please?\nAllow: café card; declined\n"),
        (".jsonl", '{"Text": "where is my order, please?"}\n\n"café card; declined"\n'),
        (".json", json.dumps([PROMPTS[0], {"prompt": PROMPTS[1]}], indent=1)),
    ],
)
def test_read_prompts_accepts_common_formats(write_file, suffix, content):
    assert read_prompts(write_file(suffix, content), True) == PROMPTS


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".csv", ",text,category\n0,a,question\n1,b,complaint\n"),
        (".csv", ",prompt,kind\nx,a,question\ny,b,text\n"),
        (".csv", "type,text\nquestion,a\ncomplaint,b\n"),
        (".csv", "Exported,2025-01-31\nref,question\n7,a\n8,b\n"),
        (".csv", "Exported by,Ann\n\nref,question\n7,a\n8,b\n"),
        (".csv", "Query,last month,\nid,question,label\n1,a,\n2,b,\n"),
        (".csv", "Prompts\ntext\na\nb\n"),
        (".csv", 'ref,prompt,remark\n1,a,"x; question; y; z; w"\n2,b,\n'),
        (".csv", "text,id\na,1\ntext,id\nb,2\n"),
        (".csv", "text,content\na,x\nb,y\n"),
        (".csv", "role,content\nsystem,x\nUser,a\nassistant,y\nuser,b\n"),
        (".csv", "speaker,text\ncustomer,a\nagent,x\ncustomer,b\n"),
        (".csv", "role,text\nmanager,a\ndeveloper,b\n"),
        (".csv", "text,label\na,card_arrival\nb,card_arrival\n"),
        (".csv", "text,off_topic\na,false\nb,0\n"),
        (".txt", "# reviewed in May\nallow a\nallow b\n"),
        (".txt", "text\tlabel\na\tallow\nb\tY\n"),
        (".txt", "a\tallow\nb\tyes\n"),
        (".jsonl", '{"message": "a", "query": {"page": 1}}\n{"text": "b", "message": "request received"}'),
        (".jsonl", format_json_lines(*map(build_message, ["user", "assistant", "user"], ["a", None, "b"]))),
        (".json", '[{"type": "human", "content": "a"}, {"type": "ai", "content": "x"}, "b"]'),
    ],
)
def test_read_prompts_selects_prompt_field_and_user_rows(write_file, suffix, content):
    assert read_prompts(write_file(suffix, content), True) == ["a", "b"]


def test_read_prompts_accepts_category_labels(write_file):
    assert read_prompts(write_file(".csv", "text,label\na,cards\nb,fees\nc,loans\n"), True) == ["a", "b", "c"]


def test_unlabelled_text_file_preserves_every_line(write_file):
    lines = ["Allow me to explain", "Deny this charge", "#1 fan", "No, thanks", "question, please", "a\tb"]
    assert read_prompts(write_file(".txt", "\n".join(lines)), True) == lines


def test_read_prompts_returns_user_messages_of_conversations(write_file):
    content_parts = [{"type": "text", "text": "b"}, {"type": "image_url"}, {"type": "text", "text": "c"}]
    messages = [*map(build_message, ["system", "user", "assistant", "tool"], ["x", "a", None, "y"])]
    content = format_json_lines({"messages": [*messages, build_message("user", content_parts)]}, {"text": "d"})
    assert read_prompts(write_file(".jsonl", content)) == ["a", "b\nc", "d"]


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        (".txt", "café".encode("cp1252"), "UTF-8"),
        (".txt", "hello".encode("utf-16-le"), "UTF-8"),
        (".csv", "one,two\nthree,four\n", "header row"),
        (".csv", ",body,category\n0,a,question\n1,b,complaint\n", "header row"),
        (".csv", "body,kind\na,text\nb,image\n", "header row"),
        (".csv", "a,question\nb,complaint\nc,question\n", "header row"),
        (".csv", "text,id\nhello, there,1\n", "line 2: more cells"),
        (".csv", 'text\n"open\nmore\n', "line 2: .* quotes"),
        (".csv", "text,text\na,b\n", "both `text` and `text`"),
        (".csv", "text,label\nhello,deny\n", "line 2: labelled 'deny'"),
        (".csv", "text,label\na,banking\nb,off_topic\n", "line 3: labelled 'off_topic'"),
        (".csv", "text,label\na,block\n", "labelled 'block'"),
        (".csv", "text,in_scope\na,Y\nb,N\n", "labelled 'N'"),
        (".csv", "text,category\na,cards\nb,Out of scope\n", "labelled 'Out of scope'"),
        (".csv", "text,label,allowed\na,cards,false\n", "labelled 'false'"),
        (".csv", "text,off_topic\na,true\n", "labelled 'off topic=true'"),
        (".csv", "text,label\na,allow\nb,alow\nc,dney\n", "line 3: unknown label 'alow'"),
        (".csv", "text,label\na,ja\nb,nein\n", "unknown label 'ja'"),
        (".csv", "text,allowed\na,x\nb,\n", "unknown label 'x'"),
        (".csv", "role,content\nassistant,a\nAnn,b\n", "line 3: unknown chat role"),
        (".txt", "allow hello\ndeny a poem\n", "line 2: labelled 'deny'"),
        (".txt", "# comment\nallow hello\ndeny a poem\n", "line 3: labelled 'deny'"),
        (".txt", "Test set\nallow hello\ndeny a poem\n", "line 1: no label"),
        (".txt", "text\tlabel\na\tallow\nb\tdeny\n", "line 3: labelled 'deny'"),
        (".txt", "a\tallow\n#1 fan\tdeny\n", "line 2: labelled 'deny'"),
        (".txt", "1\ta\tallow\n2\tb\tdeny\n", "line 2: labelled 'deny'"),
        (".txt", "a\tallow\tAnn\nb\tdeny\tBob\n", "line 1: .* header row"),
        (".txt", "\n\n", "no prompts"),
        (".txt", "a\nb\0", "line 2: a NUL character"),
        (".jsonl", '# notes\n"a"', "line 1: .* not '# notes'"),
        (".jsonl", '"a"\n{broken', "line 2"),
        (".jsonl", '{"message": "request received", "query": "a"}', "both `message` and `query`"),
        (".jsonl", '{"text": "a", "text": "b"}', "duplicate key"),
        (".jsonl", '{"messages": ["a"]}', "message 1: expected an object"),
        (".json", '["a", {"body": "b"}]', "item 2: expected a `text`"),
        (".json", '["a", null]', "item 2: .* not null"),
        (".jsonl", '[\n"a"\n]', "name the file .json"),
        (".json", '"a"\n"b"', "name the file .jsonl"),
        (".csv", "text,label\na,\uff2e\uff4f\n", "line 2: labelled"),
        (".xlsx", "x", "not a valid .xlsx"),
        (".pdf", "x", "extensions .txt"),
    ],
)
def test_read_prompts_error_names_cause(write_file, suffix, content, message):
    with pytest.raises(sg.PolicyError, match=message):
        read_prompts(write_file(suffix, content), expected_label=True)


@pytest.mark.parametrize(
    ("suffix", "content"),
    [
        (".csv", "Text;In Scope\na b;TRUE\nc;0\n"),
        (".csv", "text,label\na b,on_topic\nc,off_topic\n"),
        (".jsonl", '{"text":"a b","allowed":true}\n{"text":"c","label":"deny"}'),
        (".txt", "allow: a b\ndeny\tc\n"),
        (".txt", "# labels: allow, deny\nAllow a b\nDENY c\n"),
        (".txt", "label\tprompt\nyes\ta b\nno\tc\n"),
        (
            ".jsonl",
            format_json_lines(
                {"messages": [build_message("user", "a b"), build_message("assistant", "x")], "label": "allow"},
                {"messages": [build_message("user", "c", label="deny")]},
            ),
        ),
    ],
)
def test_read_labelled_parses_labels(write_file, suffix, content):
    assert read_labelled(write_file(suffix, content)) == [("a b", True), ("c", False)]


@pytest.mark.parametrize(
    ("suffix", "content", "message"),
    [
        (".csv", "text,label\na,maybe\n", "line 2: .* not 'maybe'"),
        (".csv", "text,label\na,allow\nb,\n", "line 3: no label"),
        (".txt", "allow a\nNo money came out of the ATM\n", "line 2: no label"),
        (".txt", "In which branch can I pay?\n", "line 1: no label"),
        (".jsonl", json.dumps({"messages": [build_message("user", "a")] * 2, "label": "x"}), "line 1: .* not 'x'"),
    ],
)
def test_read_labelled_error_names_cause(write_file, suffix, content, message):
    with pytest.raises(sg.PolicyError, match=message):
        read_labelled(write_file(suffix, content))


@settings(
    max_examples=100, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(
    prompts=st.lists(
        st.lists(st.sampled_from(["question", "text", "id", "a", " ", ",", ";", "\t", "|", '"', "\n"]), min_size=1)
        .map(lambda tokens: "".join(tokens).strip())
        .filter(bool),
        min_size=1,
    ),
    column_name=st.sampled_from(["text", "question", "Prompts"]),
    category=st.sampled_from(["question", "text", "type"]),
    delimiter=st.sampled_from(",;\t"),
)
def test_indexed_csv_round_trips(tmp_path, prompts, column_name, category, delimiter):
    path = tmp_path / "prompts.csv"
    with path.open("w", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerow(["", column_name, "kind"])
        writer.writerows([index, prompt, category] for index, prompt in enumerate(prompts))
    assert read_prompts(path) == prompts


def test_readers_do_not_import_torch():
    script = "import sys, scopeguard.policy.editing, scopeguard.policy.workbooks; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
