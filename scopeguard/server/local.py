"""The backend that answers with the wrapped model."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import Request, Response
from fastapi.responses import StreamingResponse

from scopeguard.decision import Decision, Reply
from scopeguard.errors import InputError, UnsupportedError
from scopeguard.generation.request import GenerationRequest
from scopeguard.guarded_model import GuardedModel
from scopeguard.messages import require_text_content
from scopeguard.server.batcher import Batcher, QueuedRequest
from scopeguard.server.completions import CompletionFormatter
from scopeguard.server.context import BearerCredentials, ServerContext
from scopeguard.server.conversation import ModelInput, read_chat_request
from scopeguard.server.errors import convert_to_api_error
from scopeguard.server.fields import DOCUMENT_FIELDS, HOSTED_SOURCE_FIELDS, JsonObject
from scopeguard.server.protocol import STREAM_HEADERS, ApiError, ChatRequest, create_json_response, format_event
from scopeguard.server.screening import Caller, ScreenedRequest, screen_request
from scopeguard.server.settings import DEFAULT_LOCAL_MAX_TOKENS

MIN_TEMPERATURE = 0.01  # below it, sampling equals greedy search and risks overflow
UNREAD_FIELDS = (*DOCUMENT_FIELDS, *HOSTED_SOURCE_FIELDS, "functions")


class LocalBackend:
    """Generates with `guarded_model`, within the batch and queue limits of `context.settings`."""

    def __init__(self, context: ServerContext, guarded_model: GuardedModel) -> None:
        self._context = context
        self._guarded_model = guarded_model
        self._max_tokens = context.settings.max_tokens or DEFAULT_LOCAL_MAX_TOKENS
        self.batcher = Batcher(guarded_model, context.settings.max_batch, context.settings.max_queue)

    async def list_models(self, request: Request, caller: Caller) -> list[JsonObject]:
        """Return the wrapped model, whatever the `request` and its `caller`."""
        return [{"id": self._guarded_model.model_name}]

    async def create_chat_completion(self, body: ChatRequest, request: Request, bearer: BearerCredentials) -> Response:
        """Answer or refuse `body` under the `bearer` token. Generation stops if `request` disconnects."""
        caller = self._context.authenticate_caller(bearer)
        model_input = self._read_request(body)
        loop = asyncio.get_running_loop()
        chunk_queue = asyncio.Queue[str | None]()  # None ends the stream

        def enqueue_chunk(text: str | None) -> None:
            loop.call_soon_threadsafe(chunk_queue.put_nowait, text)

        with self.batcher.track_incoming_request():
            prepare_request = partial(self._prepare_request, body, caller, model_input)
            screened, generation_request = await self._context.gate_pool.run_task(
                prepare_request, self.batcher.suspend_tracking
            )
            formatter = CompletionFormatter(self._guarded_model.model_name)
            if generation_request is not None:
                reply_future = self._submit_request(body, generation_request, enqueue_chunk if body.stream else None)
        if generation_request is None:
            return formatter.create_refusal_response(body, *await self._context.refuse_request("chat", screened))

        def finish_request(_: object) -> None:
            """Log the final decision. After an error or a disconnect, that is the gate's decision."""
            enqueue_chunk(None)
            reply = Reply("", generation_request.decision)
            if not reply_future.cancelled() and reply_future.exception() is None:
                reply = reply_future.result()
            self._context.metrics.reply_tokens.inc(reply.reply_tokens)
            self._context.decision_logger.log_screened_request("chat", screened, self._remap_span(reply.decision))

        reply_future.add_done_callback(finish_request)
        self._context.track_reply(reply_future, request.receive)

        async def wait_for_reply() -> tuple[Reply, JsonObject]:
            await asyncio.wait([reply_future])
            if reply_future.cancelled():
                raise ApiError(499, "The client disconnected.", "cancelled")
            reply = reply_future.result()
            if body.parallel_tool_calls is False:
                reply = replace(reply, tool_calls=reply.tool_calls[:1])
            return reply, screened.build_decision_field(self._remap_span(reply.decision))

        async def stream_events() -> AsyncIterator[str]:
            try:
                yield formatter.format_chunk({"role": "assistant", "content": ""})
                unsent_text = ""
                while (text := await chunk_queue.get()) is not None:
                    unsent_text += text
                    # A refusal goes in the chunk that sets `refusal`, or the SDK would try to parse it as JSON.
                    if not text.rstrip().endswith(screened.guarded.gate.refusals):
                        yield formatter.format_chunk({"content": unsent_text})
                        unsent_text = ""
                reply, decision_field = await wait_for_reply()
                yield formatter.format_final_events(
                    reply, unsent_text, decision_field, include_usage=body.includes_usage
                )
            except Exception as error:
                yield format_event(convert_to_api_error(error).build_body())
            finally:
                reply_future.cancel()

        if body.stream:
            return StreamingResponse(stream_events(), headers=STREAM_HEADERS)
        return create_json_response(formatter.build_body(*await wait_for_reply()))

    def _read_request(self, body: ChatRequest) -> ModelInput:
        body.validate_max_tokens(self._max_tokens)
        fields = body.model_dump()
        for name in UNREAD_FIELDS:
            if fields.get(name):
                raise InputError(f"`{name}` would not reach the model. Use `messages` and `tools`.")
        return read_chat_request(fields)

    def _prepare_request(
        self, body: ChatRequest, caller: Caller, model_input: ModelInput
    ) -> tuple[ScreenedRequest, GenerationRequest | None]:
        """Run the gate and, unless the request is blocked, render its prompt."""
        screened = screen_request(self._context.guard, caller, model_input)
        if screened.guarded.decision.blocked:
            return screened, None
        messages = [
            message.model_dump(exclude_none=True) | gate_message
            for message, gate_message in zip(body.messages, model_input.messages, strict=True)
        ]
        try:
            require_text_content(screened.guarded.messages)
        except UnsupportedError as error:
            raise InputError(str(error)) from error
        if self._context.settings.system:
            messages.insert(0, {"role": "system", "content": self._context.settings.system})
        generation_request = self._guarded_model.prepare_request(
            messages,
            token=caller.token,
            stop=body.stop or (),
            tools=body.tools or None,
            tool_choice=body.tool_choice,
            response_format=body.response_format,
            chat_template_kwargs=body.chat_template_kwargs,
        )
        refusal_writer = screened.guarded.refusal_writer  # it has the caller's messages and the request id
        generation_request.create_refusal = lambda decision: refusal_writer.create_text(self._remap_span(decision))
        max_tokens = body.max_completion_tokens or body.max_tokens or self._max_tokens
        generation_request.max_new_tokens = min(max_tokens, generation_request.max_new_tokens or max_tokens)
        return screened, generation_request

    def _submit_request(
        self, body: ChatRequest, generation_request: GenerationRequest, listener: Callable[[str], None] | None
    ) -> asyncio.Future[Reply]:
        """Enqueue `generation_request`, and return the future of its reply. Cancelling that stops generation."""
        queued_request = QueuedRequest(generation_request, _build_sampling_options(body), listener)
        self.batcher.submit_request(queued_request)
        reply_future = asyncio.wrap_future(queued_request.reply_future)
        reply_future.add_done_callback(lambda _: generation_request.cancelled.set())
        return reply_future

    def _remap_span(self, decision: Decision) -> Decision:
        """Return `decision` with a span that indexes the caller's messages, which lack `settings.system`."""
        if decision.span is None or not self._context.settings.system:
            return decision
        return replace(decision, span=replace(decision.span, message=decision.span.message - 1))


def _build_sampling_options(request: ChatRequest) -> dict[str, Any]:
    """Return arguments for `generate`. Without `temperature` or `top_p`, the model's generation config applies."""
    if request.temperature is None and request.top_p is None:
        return {}
    temperature = 1.0 if request.temperature is None else request.temperature
    if temperature < MIN_TEMPERATURE or request.top_p == 0:
        return {"do_sample": False}
    return {"do_sample": True, "temperature": temperature, "top_p": request.top_p or 1.0}
