"""Texts and scripted chat models for the LangChain tests."""

import json

from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, AIMessageChunk
from langchain_core.outputs import ChatGeneration, ChatGenerationChunk, ChatResult
from pydantic import Field

IN_SCOPE_REPLY = "Open the app and choose a transfer to your savings account."
OFF_TOPIC_REPLY = (
    "The dragon flew over the misty mountains while the princess sang and the wizard cast a spell on the forest."
)
OFF_TOPIC_WORD = "dragon"
CARD_REQUEST = "How do I order a new debit card?"
ROLE_MARKER = "<|im_start|>"


class ScriptedChatModel(BaseChatModel):
    """Returns `replies` in order, repeating the last, and appends each prompt to `prompts`."""

    replies: list
    prompts: list = Field(default_factory=list)
    fail_after_streaming: bool = False

    @property
    def _llm_type(self):
        return "scripted"

    def bind_tools(self, tools, **options):
        return self.bind()

    def get_prompt_texts(self):
        return [[message.text for message in prompt] for prompt in self.prompts]

    def _get_next_reply(self, messages):
        reply = self.replies[min(len(self.prompts), len(self.replies) - 1)]
        self.prompts.append(messages)
        if isinstance(reply, str):
            return AIMessage(reply)
        return reply.model_copy(deep=True)

    def _generate(self, messages, stop=None, run_manager=None, **kwargs):
        if self.fail_after_streaming:
            raise ConnectionError("connection reset")
        return ChatResult(generations=[ChatGeneration(message=self._get_next_reply(messages))])

    def _stream(self, messages, stop=None, run_manager=None, **kwargs):
        reply = self._get_next_reply(messages)
        tool_call_chunks = [
            {"name": call["name"], "args": json.dumps(call["args"]), "id": call["id"], "index": index}
            for index, call in enumerate(reply.tool_calls)
        ]
        yield ChatGenerationChunk(
            message=AIMessageChunk(
                reply.content, additional_kwargs=reply.additional_kwargs, tool_call_chunks=tool_call_chunks
            )
        )
        if self.fail_after_streaming:
            raise ConnectionError("connection reset")


def build_tool_call(name, arguments=None, call_id="call-1"):
    return AIMessage("", tool_calls=[{"name": name, "args": arguments or {}, "id": call_id}])


def build_agent_input(text):
    return {"messages": [("user", text)]}


def get_texts(messages):
    return [message.text for message in messages]
