"""Disconnects an unchecked call from the caller's streams, and connects checked output to them.

LangChain and LangGraph stream through the run's config: callback handlers (`astream_events`, `astream_log`, the
"messages" and "tools" modes), the parent graph's stream (subgraph state) and the stream writer (the "custom" mode).
Every nested call inherits that config, so removing them there covers any binding, fallback or replaced model.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TypeVar

from langchain_core.callbacks import BaseCallbackHandler, BaseCallbackManager, CallbackManager
from langchain_core.messages import ToolCall
from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.runnables.config import get_callback_manager_for_config, merge_configs, var_child_runnable_config

# LangGraph does not export these keys of `config["configurable"]`.
PARENT_STREAM_KEY = "__pregel_stream"
RUNTIME_KEY = "__pregel_runtime"

ManagerT = TypeVar("ManagerT", bound=BaseCallbackManager)


def discard_chunk(chunk: object) -> None:
    """Stream writer that discards `chunk`."""


@contextmanager
def suppress_streams(
    config: RunnableConfig | None = None, *, relay: BaseCallbackHandler | None = None
) -> Iterator[RunnableConfig]:
    """Yield a copy of `config` that is connected to no stream, and make it the current run's config.

    `config` defaults to the current run's. Tracers and other callback handlers are kept, and `relay` is added.
    """
    isolated_config = ensure_config(config)
    callbacks = isolated_config.get("callbacks")
    if isinstance(callbacks, BaseCallbackManager):
        isolated_config["callbacks"] = _select_handlers(callbacks.copy(), streaming=False)
    elif callbacks:
        isolated_config["callbacks"] = [handler for handler in callbacks if not _is_streaming_handler(handler)]
    if relay is not None:
        isolated_config["callbacks"] = merge_configs(isolated_config, {"callbacks": [relay]})["callbacks"]
    configurable = isolated_config["configurable"]
    configurable.pop(PARENT_STREAM_KEY, None)
    if RUNTIME_KEY in configurable:
        configurable[RUNTIME_KEY] = replace(configurable[RUNTIME_KEY], stream_writer=discard_chunk)
    reset_token = var_child_runnable_config.set(isolated_config)
    try:
        yield isolated_config
    finally:
        var_child_runnable_config.reset(reset_token)


def create_stream_manager(config: RunnableConfig | None = None) -> CallbackManager:
    """Return a callback manager with only the stream consumers of `config`, by default the current run's."""
    return _select_handlers(get_callback_manager_for_config(ensure_config(config)), streaming=True)


def emit_tool_output(tool_call: ToolCall, output: object, config: RunnableConfig) -> None:
    """Send the checked `output` of `tool_call` to the streams of `config` as a tool run."""
    manager = create_stream_manager(config)
    name = tool_call["name"]
    arguments = tool_call["args"]
    run_manager = manager.on_tool_start(
        {"name": name}, str(arguments), name=name, inputs=arguments, tool_call_id=tool_call["id"]
    )
    run_manager.on_tool_end(output)


def _is_streaming_handler(handler: BaseCallbackHandler) -> bool:
    """Return whether `handler` implements the protocol by which LangChain identifies stream consumers."""
    return hasattr(handler, "tap_output_iter")


def _select_handlers(manager: ManagerT, *, streaming: bool) -> ManagerT:
    """Keep only the streaming handlers of `manager`, or only the others. Mutates and returns `manager`."""
    for handler in [*manager.handlers, *manager.inheritable_handlers]:
        if _is_streaming_handler(handler) != streaming:
            manager.remove_handler(handler)
    return manager
