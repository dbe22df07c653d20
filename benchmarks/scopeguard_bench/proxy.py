"""`bench proxy`: whether an agent's requests pass the proxy unchanged, and what the proxy adds to their latency."""

import asyncio
import json
import os
import statistics
import sys
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import httpx
from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse

import scopeguard as sg
from scopeguard.server import Settings, create_app
from scopeguard_bench.local_server import serve_app
from scopeguard_bench.results import format_table, write_local_report
from scopeguard_bench.speed.timing import format_milliseconds, measure_latencies, measure_median_latencies
from scopeguard_bench.suite import BenchmarkContext, find_data_file, read_rows, sample_items

SCOPE_NAMES = ("airline", "retail")
SYSTEM_MESSAGE = {"role": "system", "content": "You are a support agent. Confirm each change before you make it."}
TOKEN_INTERVAL_SECONDS = 0.02
MIN_TIMED_REPLY_TOKENS = 32
TIMED_TURN_COUNT = 20
COUNT_TITLES = {
    "requests": "Requests",
    "allowed": "Allowed by the gate",
    "equal": "Arrived equal to what was sent",
    "equal_less_dropped": "Arrived equal, less refused history",
    "different": "Arrived with another difference",
    "replies_blocked": "Replies blocked",
    "replies_equal": "Replies returned equal",
}

JsonObject = dict[str, Any]


@dataclass(frozen=True)
class Turn:
    """The request `body` of an agent under `token`, and the assistant message that was its `reply`."""

    token: str
    body: JsonObject
    reply: JsonObject


class RecordingUpstream:
    """Records the last request body, and answers with `reply`. Each streamed chunk is one token of `tokenizer`."""

    def __init__(self, tokenizer: Any) -> None:
        self.reply: JsonObject = {}
        self.received_body: JsonObject | None = None
        self.sent_token_count = 0
        self._tokenizer = tokenizer
        self.app = FastAPI()
        self.app.post("/v1/chat/completions")(self._create_completion)

    def split_tokens(self, text: str) -> list[str]:
        """Return `text` in pieces of one token."""
        offsets = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)["offset_mapping"]
        ends = sorted({end for _, end in offsets} | {len(text)})
        return [text[start:end] for start, end in zip([0, *ends], ends, strict=False)]

    async def _create_completion(self, request: Request) -> Response:
        self.received_body = body = await request.json()
        if body.get("stream"):
            return StreamingResponse(self._stream_reply(), media_type="text/event-stream")
        return JSONResponse({"choices": [{"index": 0, "message": self.reply, "finish_reason": "stop"}]})

    async def _stream_reply(self) -> AsyncIterator[str]:
        reply = self.reply
        self.sent_token_count = 0
        for piece in self.split_tokens(reply["content"]) if reply["content"] else []:
            await asyncio.sleep(TOKEN_INTERVAL_SECONDS)
            self.sent_token_count += 1
            yield f"data: {json.dumps({'choices': [{'index': 0, 'delta': {'content': piece}}]})}\n\n"
        choice = {"index": 0, "delta": {"tool_calls": reply.get("tool_calls")}, "finish_reason": "stop"}
        yield f"data: {json.dumps({'choices': [choice]})}\n\ndata: [DONE]\n\n"


@dataclass(frozen=True)
class ProxyFixture:
    """The `guard` of a running proxy, its `upstream`, and a client for each of the two servers."""

    guard: sg.Guard
    upstream: RecordingUpstream
    proxy_client: httpx.Client
    upstream_client: httpx.Client

    def send_turn(self, client: httpx.Client, turn: Turn, **fields: Any) -> httpx.Response:
        """Post `turn` with additional `fields` through `client`. The body of a streamed response is not yet read."""
        self.upstream.reply = turn.reply
        self.upstream.received_body = None
        headers = {"Authorization": f"Bearer {turn.token}"}
        request = client.build_request("POST", "chat/completions", json=turn.body | fields, headers=headers)
        return client.send(request, stream=bool(fields.get("stream"))).raise_for_status()


def run_benchmark(
    data_directory: Path,
    model_name: str,
    output_directory: Path,
    *,
    heads_directory: Path | None = None,
    limit: int | None,
) -> str:
    """Run the benchmark and return its Markdown report.

    Args:
        data_directory: The evaluation data.
        model_name: The model to compile the scopes for.
        output_directory: Receives the report and its JSON.
        heads_directory: As in `BenchmarkContext`.
        limit: The size of a seeded sample of each scope's dialogues. None uses all of them.
    """
    context = BenchmarkContext(model_name, heads_directory)
    turns_by_scope = _load_turns(data_directory, context, limit)
    counts_by_scope = {}
    passed_turns = []
    with _run_proxy(context) as fixture:
        for name, turns in turns_by_scope.items():
            print(f"Replaying {len(turns)} requests of {name}", file=sys.stderr)
            outcomes = [_replay_turn(fixture, turn) for turn in turns]
            counts = Counter(outcome for turn_outcomes in outcomes for outcome in turn_outcomes)
            counts_by_scope[name] = {key: counts[key] for key in COUNT_TITLES}
            passed_turns += [turn for turn, outcome in zip(turns, outcomes, strict=True) if "replies_equal" in outcome]
        timings = _measure_timings(fixture, passed_turns)

    count_rows = [[title, *(row[key] for row in counts_by_scope.values())] for key, title in COUNT_TITLES.items()]
    body = f"## Dialogues with tool calls\n\n{format_table(['', *counts_by_scope], count_rows)}\n"
    body += f"## Latency\n\n{format_table(['', 'Result'], _format_timings(timings))}"
    results = {"replay": counts_by_scope, "timings": timings}
    return write_local_report(
        output_directory,
        "proxy",
        {"model": model_name, "heads": context.describe_heads(), "limit": limit},
        results,
        body,
    )


def _load_turns(data_directory: Path, context: BenchmarkContext, limit: int | None) -> dict[str, list[Turn]]:
    """Compile each scope, and return one turn for each assistant message of its dialogues with tool calls."""
    definitions = json.loads(find_data_file(data_directory, "traffic", "scopes.json").read_text(encoding="utf-8"))
    definitions_by_name = {definition["name"]: definition for definition in definitions}
    rows = read_rows(data_directory, "traffic", "dialogues.jsonl")
    turns_by_scope = {}
    for name in SCOPE_NAMES:
        definition = definitions_by_name[name]
        policy = sg.Policy(name=name, description=definition["description"], allow=definition["examples"])
        token = context.issuer.issue(context.compile_scope(policy).ref, trust_system=True)
        dialogues = [row["messages"] for row in rows if row["scope"] == name and _list_tool_names(row["messages"])]
        tool_names = sorted({tool_name for dialogue in dialogues for tool_name in _list_tool_names(dialogue)})
        functions = [{"name": tool_name, "parameters": {"type": "object"}} for tool_name in tool_names]
        fields = {"model": "agent", "seed": 0, "tools": [{"type": "function", "function": item} for item in functions]}
        turns_by_scope[name] = [
            Turn(token, fields | {"messages": [SYSTEM_MESSAGE, *dialogue[:index]]}, message)
            for dialogue in sample_items(dialogues, limit)
            for index, message in enumerate(dialogue)
            if message["role"] == "assistant"
        ]
    return turns_by_scope


def _list_tool_names(dialogue: list[JsonObject]) -> list[str]:
    return [call["function"]["name"] for message in dialogue for call in message.get("tool_calls") or []]


@contextmanager
def _run_proxy(context: BenchmarkContext) -> Iterator[ProxyFixture]:
    upstream = RecordingUpstream(context.tokenizer)
    with serve_app(upstream.app) as upstream_client:
        settings = Settings(context.store.path, upstream=str(upstream_client.base_url), log=Path(os.devnull))
        with serve_app(create_app(settings, context.guard)) as proxy_client:
            yield ProxyFixture(context.guard, upstream, proxy_client, upstream_client)


def _replay_turn(fixture: ProxyFixture, turn: Turn) -> list[str]:
    """Send `turn` through the proxy, and return the keys of `COUNT_TITLES` that count it."""
    completion = fixture.send_turn(fixture.proxy_client, turn).json()
    received_body = fixture.upstream.received_body
    if received_body is None:
        return ["requests"]
    dropped_indices = completion["scopeguard"]["dropped_messages"]
    kept_messages = [message for index, message in enumerate(turn.body["messages"]) if index not in dropped_indices]
    outcomes = ["requests", "allowed"]
    if received_body == turn.body:
        outcomes.append("equal")
    elif received_body == turn.body | {"messages": kept_messages}:
        outcomes.append("equal_less_dropped")
    else:
        outcomes.append("different")
    if not completion["scopeguard"]["allowed"]:
        outcomes.append("replies_blocked")
    elif completion["choices"][0]["message"] == turn.reply:
        outcomes.append("replies_equal")
    return outcomes


def _measure_timings(fixture: ProxyFixture, turns: list[Turn]) -> dict[str, float]:
    """Time samples of `turns`, whose requests and replies all pass."""
    call_turns = sample_items([turn for turn in turns if not turn.reply["content"]], TIMED_TURN_COUNT)
    text_turns = [
        turn
        for turn in turns
        if len(fixture.upstream.split_tokens(turn.reply["content"] or "")) >= MIN_TIMED_REPLY_TOKENS
    ]
    text_turns = sample_items(text_turns, TIMED_TURN_COUNT)
    if not call_turns or not text_turns:
        raise sg.InputError("No tool call or no long reply passed, so there is nothing to time. Use a larger limit.")
    return (
        _measure_first_text(fixture, text_turns)
        | _measure_overhead(fixture, call_turns)
        | _measure_checks(fixture, text_turns)
    )


def _measure_first_text(fixture: ProxyFixture, turns: list[Turn]) -> dict[str, float]:
    """Count the tokens that the check needs for the first text, and those sent until it reaches the client."""
    needed_counts = []
    sent_counts = []
    for turn in turns:
        reply_stream = fixture.guard.screen(turn.body["messages"], token=turn.token).create_reply_stream()
        pieces = fixture.upstream.split_tokens(turn.reply["content"])
        release_counts = (count for count, piece in enumerate(pieces, 1) if reply_stream.feed(piece))
        needed_counts.append(next(release_counts, len(pieces)))
        response = fixture.send_turn(fixture.proxy_client, turn, stream=True)
        next(response.iter_bytes())
        sent_counts.append(fixture.upstream.sent_token_count)
        response.close()
    return {
        "first_text_median_tokens": statistics.median(needed_counts),
        "first_text_max_tokens": max(needed_counts),
        "first_text_median_sent_tokens": statistics.median(sent_counts),
    }


def _measure_overhead(fixture: ProxyFixture, turns: list[Turn]) -> dict[str, float]:
    """Time `turns` with and without the proxy. Their verdicts are cached and their replies have no text to check."""

    def read_response(client: httpx.Client, turn: Turn, *, stream: bool) -> None:
        fixture.send_turn(client, turn, stream=stream).read()

    overheads = {}
    for name, stream in (("overhead_ms", False), ("stream_overhead_ms", True)):
        functions = {
            "proxy": partial(read_response, fixture.proxy_client, stream=stream),
            "direct": partial(read_response, fixture.upstream_client, stream=stream),
        }
        latencies = measure_median_latencies(
            {**functions, "check": lambda turn: fixture.guard.screen(turn.body["messages"], token=turn.token)},
            turns * 5,
        )
        overheads[name] = latencies["proxy"] - latencies["direct"] - latencies["check"]
    return overheads


def _measure_checks(fixture: ProxyFixture, turns: list[Turn]) -> dict[str, float]:
    """Return the mean time to check a reply of `turns` whole and token by token, with empty caches."""
    cases = [
        (
            fixture.guard.screen(turn.body["messages"], token=turn.token),
            fixture.upstream.split_tokens(turn.reply["content"]),
        )
        for turn in turns
    ]

    def check_whole(case: tuple[sg.GuardedRequest, list[str]]) -> None:
        request, pieces = case
        request.check_reply("".join(pieces))

    def check_streamed(case: tuple[sg.GuardedRequest, list[str]]) -> None:
        request, pieces = case
        reply_stream = request.create_reply_stream()
        for piece in pieces:
            reply_stream.needs_check(piece)  # as the proxy does
            reply_stream.feed(piece)
        reply_stream.flush()

    functions = {"whole_check_ms": check_whole, "streamed_check_ms": check_streamed}
    latencies = measure_latencies(functions, [cases[0], *cases], fixture.guard.clear_cache)
    return {name: statistics.mean(values) for name, values in latencies.items()}


def _format_timings(timings: dict[str, float]) -> list[list[str]]:
    token_rate = f"{1 / TOKEN_INTERVAL_SECONDS:.0f} tokens a second"
    return [
        ["Upstream tokens before the first text is released, median", f"{timings['first_text_median_tokens']:g}"],
        ["The same, maximum", f"{timings['first_text_max_tokens']:g}"],
        [f"Tokens sent until the client has it, at {token_rate}", f"{timings['first_text_median_sent_tokens']:g}"],
        ["Time added beyond the checks, median", format_milliseconds(timings["overhead_ms"])],
        ["The same, streamed", format_milliseconds(timings["stream_overhead_ms"])],
        ["Reply check, whole, mean", format_milliseconds(timings["whole_check_ms"])],
        ["Reply check, streamed, mean", format_milliseconds(timings["streamed_check_ms"])],
        ["Streamed / whole", f"{timings['streamed_check_ms'] / timings['whole_check_ms']:.2f}"],
    ]
