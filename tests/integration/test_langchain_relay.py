"""The middleware streams a model's text as the reply check clears it."""

import re

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware
from langchain_core.messages import AIMessageChunk
from langchain_core.outputs import ChatGenerationChunk
from langchain_core.tools import tool
from langchain_scopeguard import ScopeGuardMiddleware
from pydantic import Field
from support.generation import record_forward_passes
from support.langchain import ScriptedChatModel, build_agent_input
from support.messages import BANKING_REPLY, BANKING_REQUEST
from support.scopes import replace_thresholds

import scopeguard as sg

LONG_REPLY = " ".join([BANKING_REPLY] * 3)
WORDS = re.findall(r" ?\S+", LONG_REPLY)
AGENT_INPUT = build_agent_input(BANKING_REQUEST)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


class ChunkedChatModel(ScriptedChatModel):
    """Streams `replies`, which are lists of chunks or of their contents, and appends each to `sent_chunks`."""

    sent_chunks: list = Field(default_factory=list)

    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        self.prompts.append(messages)
        for chunk in self.replies[len(self.prompts) - 1 if len(self.replies) > 1 else 0]:
            self.sent_chunks.append(chunk)
            yield ChatGenerationChunk(message=chunk if isinstance(chunk, AIMessageChunk) else AIMessageChunk(chunk))
        if self.fail_after_streaming:
            raise ConnectionError("connection reset")


@pytest.fixture
def middleware(tiny_model, tiny_tokenizer, tiny_scope):
    return ScopeGuardMiddleware(sg.Guard(tiny_model, tiny_tokenizer, replace_thresholds(tiny_scope, reply=-9.0)))


def stream_agent(agent):
    """Return the chunks of the "messages" stream, and the last message of the final state."""
    events = list(agent.stream(AGENT_INPUT, stream_mode=["messages", "values"]))
    states = [data for mode, data in events if mode == "values"]
    return [data[0] for mode, data in events if mode == "messages"], states[-1]["messages"][-1]


async def collect_texts(agent):
    """Return the pieces of text that each token stream receives."""
    events = [event async for event in agent.astream_events(AGENT_INPUT) if event["event"] == "on_chat_model_stream"]
    async_run = await agent.astream_events(AGENT_INPUT, version="v3")
    return [
        [chunk.text for chunk in stream_agent(agent)[0]],
        [chunk.text async for chunk, _ in agent.astream(AGENT_INPUT, stream_mode="messages")],
        [event["data"]["chunk"].text for event in events],
        [text for message in agent.stream_events(AGENT_INPUT, version="v3").messages for text in message.text],
        [text async for message in async_run.messages async for text in message.text],
    ]


@pytest.mark.parametrize("uses_blocks", [False, True])
async def test_every_stream_receives_the_reply_in_pieces(middleware, uses_blocks):
    contents = WORDS
    if uses_blocks:
        reasoning = [{"type": "reasoning", "reasoning": "Explain the transfer.", "index": 0}]
        contents = [reasoning, *([{"type": "text", "text": word, "index": 1}] for word in WORDS)]
    agent = create_agent(ChunkedChatModel(replies=[contents]), middleware=[middleware])
    for texts in await collect_texts(agent):
        assert len(texts) > 2
        assert "".join(texts) == LONG_REPLY
    chunks, reply = stream_agent(agent)
    assert reply.text == LONG_REPLY
    assert {chunk.id for chunk in chunks} == {reply.id}
    assert sum(chunks[1:], chunks[0]).response_metadata["scopeguard"] == reply.response_metadata["scopeguard"]


async def test_first_text_arrives_while_the_model_generates(middleware):
    model = ChunkedChatModel(replies=[WORDS])
    stream = create_agent(model, middleware=[middleware]).astream(AGENT_INPUT, stream_mode="messages")
    sent_counts = [len(model.sent_chunks) async for _ in stream]
    assert sent_counts[0] < len(WORDS) / 2


def test_streamed_reply_is_not_encoded_again(middleware, tiny_model):
    agent = create_agent(ChunkedChatModel(replies=[WORDS]), middleware=[middleware])
    with record_forward_passes(tiny_model, 0) as forward_passes:
        stream_agent(agent)
    token_count = len(middleware.guard.extractor.tokenize([LONG_REPLY])[0])
    assert sum(input_ids.numel() for input_ids in forward_passes) < 1.5 * token_count


async def test_refusal_follows_the_cleared_text(middleware, tiny_scope):
    agent = create_agent(ChunkedChatModel(replies=[[*WORDS, " <|", "end|>", *WORDS]]), middleware=[middleware])
    for texts in await collect_texts(agent):
        cleared_text, refusal = "".join(texts).split("\n\n")
        assert cleared_text
        assert LONG_REPLY.startswith(cleared_text)
        assert refusal == tiny_scope.policy.refusal
    assert stream_agent(agent)[1].text == tiny_scope.policy.refusal


def test_tool_call_comes_in_the_last_chunk(middleware):
    @tool
    def get_fees():
        """Return the fee schedule."""
        return "Transfers are free."

    call = AIMessageChunk("", tool_call_chunks=[{"name": "get_fees", "args": "{}", "id": "call-1", "index": 0}])
    model = ChunkedChatModel(replies=[[call, *WORDS], ["No fee."]])
    chunks, reply = stream_agent(create_agent(model, [get_fees], middleware=[middleware]))
    *text_chunks, last_chunk = [chunk for chunk in chunks if chunk.id == chunks[0].id]
    assert text_chunks
    assert not any(chunk.tool_call_chunks for chunk in text_chunks)
    assert [call["name"] for call in last_chunk.tool_calls] == ["get_fees"]
    assert reply.text == "No fee."


def test_fallback_starts_a_new_message(middleware):
    fallback = ModelFallbackMiddleware(ChunkedChatModel(replies=[WORDS]))
    model = ChunkedChatModel(replies=[WORDS], fail_after_streaming=True)
    agent = create_agent(model, middleware=[middleware, fallback])
    chunks, reply = stream_agent(agent)
    assert "".join(chunk.text for chunk in chunks if chunk.id == reply.id) == LONG_REPLY
    partial_text, full_text = (str(message.text) for message in agent.stream_events(AGENT_INPUT, version="v3").messages)
    assert full_text == LONG_REPLY
    assert full_text.startswith(partial_text)
