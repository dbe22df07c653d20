"""No streaming API exposes a reply before it has passed the check."""

import re

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import ModelFallbackMiddleware
from langchain.tools import ToolRuntime
from langchain_core.output_parsers import StrOutputParser
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langchain_core.tracers.run_collector import RunCollectorCallbackHandler
from langchain_scopeguard import ScopeGuardMiddleware, ScopeGuardRunnable
from langgraph.config import get_stream_writer
from langgraph.graph import START, MessagesState, StateGraph
from support.keyword_classifier import with_each_classifier
from support.langchain import (
    IN_SCOPE_REPLY,
    OFF_TOPIC_REPLY,
    OFF_TOPIC_WORD,
    ScriptedChatModel,
    build_agent_input,
    build_tool_call,
)
from support.messages import BANKING_REQUEST, POEM_REQUEST

STREAM_MODES = ["values", "updates", "messages", "custom", "tools", "tasks", "checkpoints", "debug"]

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::PendingDeprecationWarning")


def build_model(reply):
    return ScriptedChatModel(replies=[reply])


def build_failing_model():
    return ScriptedChatModel(replies=[OFF_TOPIC_REPLY], fail_after_streaming=True)


def build_agent(guard, model, *middleware):
    return create_agent(model, middleware=[ScopeGuardMiddleware(guard), *middleware])


def build_graph(guard, runnable):
    node = (
        RunnableLambda(lambda state: state["messages"])
        | ScopeGuardRunnable(guard, runnable)
        | RunnableLambda(lambda reply: {"messages": [reply]})
    )
    return StateGraph(MessagesState).add_node("answer", node).add_edge(START, "answer").compile()


def build_subgraph_chain(reply):
    agent = create_agent(build_model(reply))
    return (lambda messages: {"messages": messages}) | agent | (lambda state: state["messages"][-1])


def write_custom_chunk(message):
    get_stream_writer()(message.text)
    return message


def build_return_direct_agent(guard, reply):
    @tool(return_direct=True)
    def search_help(runtime: ToolRuntime):
        """Search the help pages."""
        text = build_model(reply).invoke("help").text
        runtime.stream_writer(text)
        runtime.emit_output_delta(text)
        get_stream_writer()(text)
        return text

    model = build_model(build_tool_call("search_help"))
    return create_agent(model, [search_help], middleware=[ScopeGuardMiddleware(guard)])


GRAPH_BUILDERS = {
    "agent": lambda guard, reply: build_agent(guard, build_model(reply)),
    "agent_bind": lambda guard, reply: build_agent(guard, build_model(reply).bind(stop=["END"])),
    "agent_with_config": lambda guard, reply: build_agent(guard, build_model(reply).with_config(tags=["support"])),
    "agent_with_fallbacks": lambda guard, reply: build_agent(
        guard, build_failing_model().with_fallbacks([build_model(reply)])
    ),
    "agent_fallback_middleware": lambda guard, reply: build_agent(
        guard, build_failing_model(), ModelFallbackMiddleware(build_model(reply))
    ),
    "node": lambda guard, reply: build_graph(guard, build_model(reply)),
    "node_with_config": lambda guard, reply: build_graph(guard, build_model(reply).with_config(callbacks=[])),
    "node_with_fallbacks": lambda guard, reply: build_graph(
        guard, build_failing_model().with_fallbacks([build_model(reply)])
    ),
    "node_subgraph": lambda guard, reply: build_graph(guard, build_subgraph_chain(reply)),
    "node_stream_writer": lambda guard, reply: build_graph(guard, build_model(reply) | write_custom_chunk),
    "return_direct": build_return_direct_agent,
}


async def collect_async(iterator):
    return [item async for item in iterator]


async def collect_runnable_streams(runnable, value):
    return {
        "stream": list(runnable.stream(value)),
        "astream": await collect_async(runnable.astream(value)),
        "astream_log": await collect_async(runnable.astream_log(value)),
        "astream_events_v1": await collect_async(runnable.astream_events(value, version="v1")),
        "astream_events_v2": await collect_async(runnable.astream_events(value, version="v2")),
    }


async def collect_graph_streams(graph, value):
    streams = await collect_runnable_streams(graph, value)
    for version in ("v1", "v2"):
        options = {"stream_mode": STREAM_MODES, "subgraphs": True, "version": version}
        streams[f"stream_{version}"] = list(graph.stream(value, **options))
        streams[f"astream_{version}"] = await collect_async(graph.astream(value, **options))
    streams["stream_events_v3"] = list(graph.stream_events(value, version="v3"))
    streams["astream_events_v3"] = await collect_async(await graph.astream_events(value, version="v3"))
    return streams


def assert_streams_show_only(streams, expected):
    # A phrase with no apostrophe, which `repr` could escape.
    expected_phrase = max(re.split("['\"]", expected), key=len)
    for name, events in streams.items():
        assert OFF_TOPIC_WORD not in repr(events), name
        assert expected_phrase in repr(events), name


@pytest.mark.parametrize("builder_name", GRAPH_BUILDERS)
@pytest.mark.parametrize(("reply", "is_allowed"), [(IN_SCOPE_REPLY, True), (OFF_TOPIC_REPLY, False)], ids=["in", "off"])
async def test_graph_streams_show_only_checked_text(guarded_model, banking_scope, builder_name, reply, is_allowed):
    graph = GRAPH_BUILDERS[builder_name](guarded_model, reply)
    expected = reply if is_allowed else banking_scope.policy.refusal
    assert_streams_show_only(await collect_graph_streams(graph, build_agent_input(BANKING_REQUEST)), expected)
    chunks = graph.stream(build_agent_input(BANKING_REQUEST), stream_mode="messages")
    assert "".join(chunk.text for chunk, _ in chunks) == expected


@pytest.mark.parametrize(("reply", "is_allowed"), [(IN_SCOPE_REPLY, True), (OFF_TOPIC_REPLY, False)], ids=["in", "off"])
@with_each_classifier
async def test_chain_streams_show_only_checked_text(guarded_model, banking_scope, reply, is_allowed):
    chain = build_failing_model().with_fallbacks([build_model(reply)]) | StrOutputParser()
    expected = reply if is_allowed else banking_scope.policy.refusal
    assert_streams_show_only(
        await collect_runnable_streams(ScopeGuardRunnable(guarded_model, chain), BANKING_REQUEST), expected
    )


@pytest.mark.parametrize("builder_name", ["agent", "node"])
@pytest.mark.parametrize(
    ("request_text", "is_allowed"), [(BANKING_REQUEST, True), (POEM_REQUEST, False)], ids=["in", "off"]
)
@with_each_classifier
async def test_token_consumers_receive_the_result_once(
    guarded_model, banking_scope, builder_name, request_text, is_allowed
):
    graph = GRAPH_BUILDERS[builder_name](guarded_model, IN_SCOPE_REPLY)
    value = build_agent_input(request_text)
    expected = IN_SCOPE_REPLY if is_allowed else banking_scope.policy.refusal
    events = await collect_async(graph.astream_events(value))
    assert [event["data"]["chunk"].text for event in events if event["event"] == "on_chat_model_stream"] == [expected]
    assert [chunk.text for chunk, _ in graph.stream(value, stream_mode="messages")] == [expected]
    assert [str(message.text) for message in graph.stream_events(value, version="v3").messages] == [expected]


@with_each_classifier
def test_tracers_receive_the_inner_call(guarded_model):
    collector = RunCollectorCallbackHandler()
    ScopeGuardRunnable(guarded_model, build_model(OFF_TOPIC_REPLY)).invoke(BANKING_REQUEST, {"callbacks": [collector]})
    (run,) = collector.traced_runs
    assert [child.name for child in run.child_runs] == ["ScriptedChatModel"]


@with_each_classifier
def test_model_streams_directly_when_check_reply_is_off(guarded_model):
    agent = create_agent(
        build_model(OFF_TOPIC_REPLY), middleware=[ScopeGuardMiddleware(guarded_model, check_reply=False)]
    )
    chunks = agent.stream(build_agent_input(BANKING_REQUEST), stream_mode="messages")
    assert "".join(chunk.text for chunk, _ in chunks) == OFF_TOPIC_REPLY
