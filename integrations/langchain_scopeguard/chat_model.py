"""A wrapped model as a LangChain chat model."""

import json
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any, Literal

from langchain_core.callbacks import AsyncCallbackManagerForLLMRun, CallbackManagerForLLMRun
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage, ToolMessage
from langchain_core.messages.tool import tool_call_chunk
from langchain_core.output_parsers.openai_tools import parse_tool_call
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.utils.function_calling import convert_to_json_schema, convert_to_openai_tool
from pydantic import Field, SecretStr, field_validator

from langchain_scopeguard.messages import build_metadata, convert_messages
from langchain_scopeguard.structured_output import convert_response_format, create_output_parser
from langchain_scopeguard.tokens import TOKEN_KEY, get_token
from scopeguard import GuardedModel, InputError, Reply, TokenError


class ChatScopeGuard(BaseChatModel):
    """A chat model that generates with a wrapped model. Each reply has `response_metadata["scopeguard"]`.

    Args:
        guarded: The result of `scopeguard.wrap`.
        max_tokens: The maximum number of new tokens in a reply. None uses the default of `GuardedModel.chat`.
        temperature: The sampling temperature. 0 is greedy decoding; None uses the model's generation config.
        stop: Strings that end a reply.
        chat_template_kwargs: Variables of the chat template, such as `enable_thinking`.
    """

    guarded: GuardedModel = Field(exclude=True)
    max_tokens: int | None = None
    temperature: float | None = None
    stop: list[str] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    cache: Any = False

    @field_validator("cache")
    @classmethod
    def _reject_cache(cls, cache: Any) -> bool:
        if cache:
            raise ValueError(f"cache={cache!r} is not supported: a cache hit would skip the gate and the token check")
        return False

    @property
    def _llm_type(self) -> str:
        return "scopeguard"

    @property
    def model_name(self) -> str:
        return self.guarded.model_name

    @property
    def _identifying_params(self) -> dict[str, Any]:
        return {"model_name": self.model_name, "digests": self.guarded.guard.digests, "max_tokens": self.max_tokens}

    def bind_tools(
        self, tools: Sequence[Any], *, tool_choice: str | bool | dict[str, Any] | None = None, **kwargs: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        """Return this model with `tools`. `tool_choice` is "auto", "none", "any", "required" or a tool's name."""
        kwargs.pop("strict", None)  # a required call always follows its schema
        if tool_choice is True or tool_choice == "any":
            tool_choice = "required"
        elif isinstance(tool_choice, str) and tool_choice not in ("auto", "none", "required"):
            tool_choice = {"type": "function", "function": {"name": tool_choice}}
        return self.bind(tools=list(map(convert_to_openai_tool, tools)), tool_choice=tool_choice or None, **kwargs)

    def with_structured_output(
        self,
        schema: dict[str, Any] | type,
        *,
        include_raw: bool = False,
        method: Literal["json_schema", "function_calling", "json_mode"] = "json_schema",
        strict: bool | None = None,
        **kwargs: Any,
    ) -> Runnable[LanguageModelInput, Any]:
        """Return a runnable whose output matches `schema`, or is None for a refusal.

        Args:
            schema: A Pydantic class, which gives an instance, or a `TypedDict` or JSON schema, which gives a dict.
            include_raw: Return a dict with the keys `raw`, `parsed` and `parsing_error`.
            method: Has no effect: the output is always a JSON answer that follows `schema` and passes the monitor.
            strict: Has no effect, for the same reason.
            kwargs: Arguments for each call of the model.
        """
        traced_format = {"kwargs": {"method": method}, "schema": convert_to_json_schema(schema)}
        bound_model = self.bind(response_format=schema, ls_structured_output_format=traced_format, **kwargs)
        return bound_model | create_output_parser(schema, include_raw=include_raw)

    # `_generate` and `_stream` receive no config, so each entry point passes the token as a keyword argument, which
    # `_get_invocation_params` removes from traces.

    def invoke(self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any) -> AIMessage:
        return super().invoke(input, config, **_add_token_argument(config, kwargs))

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AIMessage:
        return await super().ainvoke(input, config, **_add_token_argument(config, kwargs))

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[AIMessageChunk]:
        return super().stream(input, config, **_add_token_argument(config, kwargs))

    def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[AIMessageChunk]:
        return super().astream(input, config, **_add_token_argument(config, kwargs))

    def stream_events(self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return super().stream_events(input, config, **_add_token_argument(config, kwargs))

    def astream_events(self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any) -> Any:
        return super().astream_events(input, config, **_add_token_argument(config, kwargs))

    def _get_invocation_params(self, stop: list[str] | None = None, **kwargs: Any) -> dict[str, Any]:
        kwargs.pop(TOKEN_KEY, None)
        return super()._get_invocation_params(stop, **kwargs)

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        reply = self.guarded.chat(_convert_conversation(messages), **self._build_generation_options(stop, kwargs))
        return self._build_result(reply)

    async def _agenerate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> ChatResult:
        options = self._build_generation_options(stop, kwargs)
        return self._build_result(await self.guarded.achat(_convert_conversation(messages), **options))

    def _stream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: CallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> Iterator[ChatGenerationChunk]:
        options = self._build_generation_options(stop, kwargs)
        with self.guarded.stream(_convert_conversation(messages), **options) as stream:
            for text in stream:
                yield ChatGenerationChunk(message=AIMessageChunk(content=text))
        if stream.reply:
            yield self._build_last_chunk(stream.reply)

    async def _astream(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: AsyncCallbackManagerForLLMRun | None = None,
        **kwargs: Any,
    ) -> AsyncIterator[ChatGenerationChunk]:
        options = self._build_generation_options(stop, kwargs)
        async with self.guarded.astream(_convert_conversation(messages), **options) as stream:
            async for text in stream:
                yield ChatGenerationChunk(message=AIMessageChunk(content=text))
        if stream.reply:
            yield self._build_last_chunk(stream.reply)

    def _build_generation_options(self, stop: list[str] | None, kwargs: dict[str, Any]) -> dict[str, Any]:
        options = dict(kwargs)
        options["stop"] = stop or self.stop or ()
        options["response_format"] = convert_response_format(options.get("response_format"))
        options.setdefault("chat_template_kwargs", self.chat_template_kwargs)
        max_tokens = options.pop("max_tokens", self.max_tokens)
        if max_tokens is not None:
            options.setdefault("max_new_tokens", max_tokens)
        temperature = options.pop("temperature", self.temperature)
        if temperature is not None:
            options["do_sample"] = bool(temperature)
        if temperature:
            options["temperature"] = temperature
        options["token"] = get_token({"configurable": {TOKEN_KEY: options.pop(TOKEN_KEY, None)}})
        return options

    def _build_result(self, reply: Reply) -> ChatResult:
        tool_calls = [parse_tool_call(call) for call in reply.tool_calls]
        message = AIMessage(reply.text, tool_calls=tool_calls, **self._build_message_fields(reply))
        return ChatResult(generations=[ChatGeneration(message=message)])

    def _build_last_chunk(self, reply: Reply) -> ChatGenerationChunk:
        """Return the only chunk with metadata, whose strings would be concatenated across chunks."""
        call_chunks = [
            tool_call_chunk(
                name=call["function"]["name"], args=call["function"]["arguments"], id=call["id"], index=index
            )
            for index, call in enumerate(reply.tool_calls)
        ]
        fields = self._build_message_fields(reply)
        message = AIMessageChunk(content="", tool_call_chunks=call_chunks, chunk_position="last", **fields)
        return ChatGenerationChunk(message=message)

    def _build_message_fields(self, reply: Reply) -> dict[str, Any]:
        response_metadata = build_metadata(reply.decision)
        response_metadata["model_name"] = self.model_name
        response_metadata["finish_reason"] = _get_finish_reason(reply)
        usage_metadata = {
            "input_tokens": reply.prompt_tokens,
            "output_tokens": reply.reply_tokens,
            "total_tokens": reply.prompt_tokens + reply.reply_tokens,
        }
        fields: dict[str, Any] = {"response_metadata": response_metadata, "usage_metadata": usage_metadata}
        if reply.decision.blocked:
            fields["additional_kwargs"] = {"refusal": reply.text}
        elif reply.reasoning:
            fields["additional_kwargs"] = {"reasoning_content": reply.reasoning}
        return fields


def _get_finish_reason(reply: Reply) -> str:
    if reply.truncated:
        return "length"
    return "tool_calls" if reply.tool_calls else "stop"


def _convert_conversation(messages: list[BaseMessage]) -> list[dict[str, Any]]:
    """Return `messages` in OpenAI's format, with the tool fields that the gate does not need and the model does."""
    conversation = convert_messages(messages)
    for message, converted_message in zip(messages, conversation, strict=True):
        if isinstance(message, ToolMessage):
            converted_message["tool_call_id"] = message.tool_call_id
        elif isinstance(message, AIMessage):
            if message.invalid_tool_calls:
                raise InputError("A message has `invalid_tool_calls`, which a chat template cannot render.")
            converted_message["tool_calls"] = [
                {"id": call["id"], "function": {"name": call["name"], "arguments": json.dumps(call["args"])}}
                for call in message.tool_calls
            ]
    return conversation


def _add_token_argument(config: RunnableConfig | None, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return `kwargs` with the policy token of `config` under `TOKEN_KEY`."""
    if "token" in kwargs:
        raise TokenError("The `token` argument would be traced. Pass the policy token as config=with_token(...).")
    token = get_token(config)
    if token is None:
        return kwargs
    return kwargs | {TOKEN_KEY: SecretStr(token)}
