"""An upstream server that records requests and returns scripted responses, and sample bodies for it."""

import asyncio
import json
import re
import threading
from typing import NamedTuple

from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse

TOOL = {"type": "function", "function": {"name": "get_balance", "parameters": {"type": "object"}}}
TOOL_CALL = {"id": "call_1", "type": "function", "function": {"name": "get_balance", "arguments": '{"id":"a 1"}'}}
TOOL_EXCHANGE = [
    {"role": "assistant", "content": None, "tool_calls": [TOOL_CALL]},
    {"role": "tool", "tool_call_id": "call_1", "name": "get_balance", "content": '{"amount": 12}'},
]
# Every reply check refuses a role marker of the tiny model, whatever its random probe scores.
BLOCKED_REPLY = "The dragon <|end|> flew over the dragon mountains, and the dragon sang to the dragon moon."


class ReceivedRequest(NamedTuple):
    path: str
    query: str
    headers: dict
    body: dict


class ScriptedUpstream:
    """Answers with `response`: a JSON body, a `Response`, or a list of events.

    In that list, a string is sent as it is, and a `threading.Event` pauses the stream until it is set.
    """

    def __init__(self):
        self.app = FastAPI()
        self.app.api_route("/{path:path}", methods=["GET", "POST"])(self._handle_request)
        self.reset_state()

    def reset_state(self):
        self.response = create_completion({"content": "Your card is active."})
        self.requests = []
        self.is_cancelled = False

    async def _handle_request(self, request: Request):
        body = json.loads(await request.body() or "null")
        self.requests.append(ReceivedRequest(request.url.path, request.url.query, dict(request.headers), body))
        if isinstance(self.response, list):
            return StreamingResponse(self._stream_events(self.response), media_type="text/event-stream")
        if isinstance(self.response, dict):
            return Response(json.dumps(self.response), media_type="application/json")
        return self.response

    async def _stream_events(self, events):
        try:
            for event in events:
                if isinstance(event, threading.Event):
                    async with asyncio.timeout(20):
                        while not event.is_set():
                            await asyncio.sleep(0.01)
                elif isinstance(event, str):
                    yield event
                else:
                    yield f"data: {json.dumps(event, ensure_ascii=False)}\n\n"
        except asyncio.CancelledError:
            self.is_cancelled = True
            raise


def split_words(text):
    return re.findall(r" ?[^ ]+", text)


def create_completion(*messages, finish_reason="stop", **fields):
    choices = [
        {"index": index, "message": {"role": "assistant", **message}, "finish_reason": finish_reason}
        for index, message in enumerate(messages)
    ]
    usage = {"prompt_tokens": 3, "completion_tokens": None, "total_tokens": 3}
    return {"id": "c1", "object": "chat.completion", "model": "large", "choices": choices, "usage": usage, **fields}


def create_chunk(delta, index=0, **choice_fields):
    choice = {"index": index, "delta": delta, "finish_reason": None, **choice_fields}
    return {"id": "c1", "object": "chat.completion.chunk", "created": 1, "model": "large", "choices": [choice]}


def create_text_chunks(text, field="content", index=0):
    """Return one chunk for each word of `text`, in the delta's `field` and in its logprobs."""
    return [
        create_chunk({field: word}, index, logprobs={"content": [{"token": word, "logprob": -1.0}]})
        for word in split_words(text)
    ]
