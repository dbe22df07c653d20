"""Latency, throughput and a soak test of the HTTP server, and the latency of LangChain."""

import os
import statistics
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import psutil
from langchain_scopeguard import ChatScopeGuard, with_token

import scopeguard as sg
from scopeguard.server import Settings, create_app
from scopeguard_bench.local_server import serve_app
from scopeguard_bench.messages import create_user_message
from scopeguard_bench.speed.fixture import IN_SCOPE_PROMPTS, OUT_OF_SCOPE_PROMPTS, SpeedFixture, Table, Tables
from scopeguard_bench.speed.timing import format_milliseconds, measure_latencies, measure_median_latencies

SOAK_REQUEST_COUNT = 2000
SOAK_CLIENT_COUNT = 32
# The description and one in-scope prompt of each scope that the soak test adds to the fixture's.
SOAK_POLICIES = {
    "cars": ("Help with car repairs and maintenance.", "how often should I change my engine oil"),
    "astronomy": ("Explain astronomy: stars, planets and galaxies.", "why do stars explode as supernovae"),
    "banking": ("Help with bank accounts, cards and transfers.", "transfer money to my savings account"),
}


def measure_serving(fixture: SpeedFixture) -> Tables:
    """Start a server on the store of `fixture`, and measure its latency, throughput and behavior under load."""
    guarded = sg.wrap(fixture.model, fixture.tokenizer, fixture.store)
    token = fixture.issuer.issue(fixture.scope.ref)
    refused_prompts = [text for text in OUT_OF_SCOPE_PROMPTS if not guarded.check(text, token=token).allowed]
    with _run_server(guarded, fixture.store.path) as client:
        interface_table = _measure_interfaces(fixture, guarded, client, token, refused_prompts)
        throughput_table = _measure_throughput(client, token)
        soak_table = _run_soak_test(fixture, client, token)
    verify_latency = measure_median_latencies({"verify": sg.Verifier(fixture.store).verify}, [token] * 200)["verify"]
    interface_table["The token check alone"] = {"10 tokens": format_milliseconds(verify_latency)}
    soak_title = f"{SOAK_REQUEST_COUNT:,} mixed requests from {SOAK_CLIENT_COUNT} clients under 4 tokens"
    return {
        "A refusal through each interface (serving model)": interface_table,
        "Generation over HTTP (serving model)": throughput_table,
        f"{soak_title} (serving model)": soak_table,
    }


def _run_server(guarded: sg.GuardedModel, store_path: Path) -> AbstractContextManager[httpx.Client]:
    return serve_app(create_app(Settings(store_path, log=Path(os.devnull)), guarded))


def _post_json(client: httpx.Client, route: str, token: str, body: dict[str, Any]) -> httpx.Response:
    return client.post(route, json=body, headers={"Authorization": f"Bearer {token}"})


def _measure_interfaces(
    fixture: SpeedFixture, guarded: sg.GuardedModel, client: httpx.Client, token: str, refused_prompts: list[str]
) -> Table:
    """Time a refusal through each interface, for three message lengths."""
    chat_model = ChatScopeGuard(guarded=guarded)
    interfaces: dict[str, Callable[[str], object]] = {
        "Python": partial(guarded.chat, token=token),
        "LangChain": lambda text: chat_model.invoke(text, with_token(token)),
        "HTTP": lambda text: _post_json(client, "check", token, {"input": text}).raise_for_status(),
    }
    refused_prompt = refused_prompts[0]
    texts_by_length = {
        "10 tokens": refused_prompts * 4,
        "200 tokens": [f"{fixture.create_message(190, seed)} {refused_prompt}" for seed in range(9)],
        "4,000 tokens": [refused_prompt, f"{fixture.create_message(4000, seed=0)} {refused_prompt}"],
    }
    table: Table = {name: {} for name in interfaces}
    for length_label, texts in texts_by_length.items():
        latencies = measure_latencies(interfaces, texts, guarded.guard.clear_cache)
        for name, interface_latencies in latencies.items():
            table[name][length_label] = format_milliseconds(statistics.median(interface_latencies))
            if length_label == "10 tokens":
                pairs = zip(interface_latencies, latencies["Python"], strict=True)
                added_latency = statistics.median(latency - python_latency for latency, python_latency in pairs)
                table[name]["added at 10 tokens"] = format_milliseconds(added_latency)
    return table


def _measure_throughput(client: httpx.Client, token: str) -> Table:
    def count_reply_tokens(text: str) -> int:
        body = {"messages": [create_user_message(text)], "max_tokens": 48}
        return int(_post_json(client, "chat/completions", token, body).json()["usage"]["completion_tokens"])

    tokens_per_second = {}
    for client_count, texts in ((1, IN_SCOPE_PROMPTS[:3]), (8, IN_SCOPE_PROMPTS)):
        start = time.perf_counter()
        with ThreadPoolExecutor(client_count) as pool:
            token_count = sum(pool.map(count_reply_tokens, texts))
            tokens_per_second[client_count] = token_count / (time.perf_counter() - start)
    return {
        f"{client_count} at once": {
            "Tokens a second": f"{throughput:.0f}",
            "Against one": f"{throughput / tokens_per_second[1]:.1f}x",
        }
        for client_count, throughput in tokens_per_second.items()
    }


def _run_soak_test(fixture: SpeedFixture, client: httpx.Client, fixture_token: str) -> Table:
    """Send prompts that are each in exactly one of four scopes, under the token of each scope, to both routes."""
    tenants = [(fixture_token, "how long should I roast a chicken")]
    for name, (description, prompt) in SOAK_POLICIES.items():
        scope = fixture.compile_scope(sg.Policy(name=name, description=description), gate_only=False)
        tenants.append((fixture.issuer.issue(scope.ref), prompt))
    routes = ("chat/completions", "check")
    process = psutil.Process()
    resident_megabytes = []

    def send_request(request_index: int) -> str:
        token_index = request_index % len(tenants)
        prompt_index = request_index // len(tenants) % len(tenants)
        route = routes[request_index // len(tenants) ** 2 % len(routes)]
        token, _ = tenants[token_index]
        _, prompt = tenants[prompt_index]
        message = create_user_message(f"{prompt} in {request_index % 97 + 2} days")
        response = _post_json(client, route, token, {"messages": [message], "max_tokens": 2})
        resident_megabytes.append(process.memory_info().rss / 2**20)
        return _classify_response(response, expected_allowed=token_index == prompt_index)

    with ThreadPoolExecutor(SOAK_CLIENT_COUNT) as pool:
        outcome_counts = Counter(pool.map(send_request, range(SOAK_REQUEST_COUNT)))
    quarter_size = SOAK_REQUEST_COUNT // 4
    quarter_medians = [
        statistics.median(resident_megabytes[start : start + quarter_size])
        for start in range(0, SOAK_REQUEST_COUNT, quarter_size)
    ]
    server_error_count = sum(count for outcome, count in outcome_counts.items() if outcome.startswith("HTTP 5"))
    results = {"Wrong-scope answers": "0", "5xx": str(server_error_count)}
    results |= {outcome: str(count) for outcome, count in outcome_counts.items()}
    results["Resident MB in each quarter"] = ", ".join(f"{megabytes:,.0f}" for megabytes in quarter_medians)
    return {name: {"Result": value} for name, value in results.items()}


def _classify_response(response: httpx.Response, *, expected_allowed: bool) -> str:
    """Return the name of the table row that counts `response`."""
    if response.status_code != httpx.codes.OK:
        return f"HTTP {response.status_code}"
    body = response.json()
    is_allowed = body.get("scopeguard", body)["allowed"]
    if is_allowed == expected_allowed:
        return "Right"
    return "Wrong-scope answers" if is_allowed else "False refusals"
