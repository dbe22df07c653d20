import json

import pytest
from scopeguard_bench import proxy
from support.messages import BANKING_REPLY, BANKING_REQUEST, POEM_REQUEST, assistant_message, user_message
from support.paths import TINY_MODEL_DIRECTORY
from support.scopes import replace_policy
from support.upstream import TOOL_EXCHANGE

import scopeguard as sg


@pytest.fixture
def data_directory(tmp_path):
    """One dialogue for each scope. That of `retail` has a refused turn before its last."""
    dialogue = [user_message(BANKING_REQUEST), *TOOL_EXCHANGE, assistant_message(BANKING_REPLY)]
    refused_dialogue = [user_message(POEM_REQUEST), assistant_message("No."), *dialogue]
    rows = [{"scope": "airline", "messages": dialogue}, {"scope": "retail", "messages": refused_dialogue}]
    definitions = [{"name": name, "description": "Banking.", "examples": ["my card"]} for name in proxy.SCOPE_NAMES]
    (tmp_path / "scopes.json").write_text(json.dumps(definitions))
    (tmp_path / "dialogues.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return tmp_path


def test_benchmark_counts_replayed_requests_and_times_the_proxy(data_directory, tiny_scope, monkeypatch):
    monkeypatch.setattr(sg, "compile", lambda policy, *args, **options: replace_policy(tiny_scope, name=policy.name))
    report = proxy.run_benchmark(data_directory, str(TINY_MODEL_DIRECTORY), data_directory / "results", limit=1)
    results = json.loads((data_directory / "results/proxy.json").read_text())["results"]
    assert "| Requests | 2 | 3 |" in report
    assert "| Arrived equal to what was sent | 2 | 0 |" in report
    assert "| Arrived equal, less refused history | 0 | 2 |" in report
    assert "| Replies returned equal | 2 | 2 |" in report
    assert 0 < results["timings"]["first_text_median_tokens"] <= results["timings"]["first_text_median_sent_tokens"]
