"""The guarded model: the gate, guidance and the monitor around a Hugging Face model's `generate`."""

import asyncio
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from scopeguard.decision import Decision, Reply
from scopeguard.errors import InputError
from scopeguard.gate.judge import Judge, JudgeConfig, run_screening_task
from scopeguard.gate.provider import Scopes
from scopeguard.gate.refusal import RefusalCallback
from scopeguard.gate.request import GuardedRequest
from scopeguard.generation.async_stream import AsyncStream
from scopeguard.generation.chat_options import ChatOptions, StopStrings, attach_prompt, pop_request_options
from scopeguard.generation.prompts import DecodedPrompt
from scopeguard.generation.request import GenerationRequest, GenerationSetup
from scopeguard.generation.streaming import Stream, TextListener
from scopeguard.generation.text_batch import generate_texts
from scopeguard.generation.token_batch import generate_tokens
from scopeguard.guard import Guard, Tokens
from scopeguard.messages import Messages
from scopeguard.models.output_spec import ToolChoice, Tools
from scopeguard.models.pipeline_interface import PipelineInterface
from scopeguard.monitor.context import Strictness
from scopeguard.tokens.verifier import Verifier


class GuardedModel(PipelineInterface):
    """A model that generates only in scope; `wrap` creates one. It exposes none of the model's unguarded methods."""

    def __init__(self, guard: Guard, *, guidance: bool | float = True, monitor: bool = True) -> None:
        if not isinstance(guidance, int | float) or not 0 <= guidance < math.inf:
            raise InputError(f"guidance must be True, False, or a strength such as 0.5, not {guidance!r}.")
        super().__init__(guard.extractor)
        self.guard = guard
        self._setup = GenerationSetup(guard.extractor, guard.template, False if guard.shadow else guidance, monitor)
        for gate in guard.gates.fixed_gates:
            for scope in gate.group.scopes:
                self._setup.validate_scope(scope)

    def generate(
        self, inputs: Tensor | None = None, *, token: Tokens = None, tools: Tools = None, **options: Any
    ) -> Any:
        """Take and return what transformers' `generate` does. A refused row continues with the refusal.

        Args:
            inputs: The prompts' token ids, unless they are passed as `input_ids`.
            token: One policy token for all rows, or a list with one for each.
            tools: The tools with which the prompts were rendered. Their schemas and valid calls are not judged.
            options: Arguments of `generate`. With `return_dict_in_generate`, the output also has `decisions`.
        """

        def screen_prompts(prompts: Sequence[DecodedPrompt]) -> list[GenerationRequest]:
            requests = self.guard.screen_batch([prompt.messages for prompt in prompts], token=token)
            return [
                self._create_generation_request(request, prompt.remove_messages(request.dropped))
                for request, prompt in zip(requests, prompts, strict=True)
            ]

        streamer = options.pop("streamer", None)
        input_ids = options.pop("input_ids", None) if inputs is None else inputs
        try:
            output, decisions = generate_tokens(self._setup, input_ids, tools, screen_prompts, streamer, options)
        finally:
            if streamer is not None:
                streamer.end()  # also after an error, or its consumer would never return
        for decision in decisions:
            self.guard.record_decision(decision)
        return output

    def chat(self, messages: Messages, **options: Any) -> Reply:
        """Return the reply to a text or a conversation.

        Args:
            messages: A user's text, or a list of messages in OpenAI's format.
            options: Arguments of `prepare_request`, such as `token` and `tools`, and of transformers' `generate`.
        """
        request = self.prepare_request(messages, **pop_request_options(options))
        return self._generate_reply(options, request)

    def stream(self, messages: Messages, **options: Any) -> Stream:
        """Like `chat`, in chunks of the answer that the monitor has passed."""
        request = self.prepare_request(messages, **pop_request_options(options))
        return Stream(request.decision, request.cancelled, partial(self._generate_reply, options, request))

    async def achat(self, messages: Messages, **options: Any) -> Reply:
        """Like `chat`, in a worker thread. Cancelling the task stops generation."""
        request = await run_screening_task(partial(self.prepare_request, messages, **pop_request_options(options)))
        try:
            return await asyncio.to_thread(self._generate_reply, options, request)
        finally:
            request.cancelled.set()

    def astream(self, messages: Messages, **options: Any) -> AsyncStream:
        """Like `stream`, for `async for`. The gate runs on the first iteration."""
        prepare_request = partial(self.prepare_request, messages, **pop_request_options(options))
        return AsyncStream(prepare_request, partial(self._generate_reply, options))

    def prepare_request(
        self,
        messages: Messages,
        *,
        token: str | None = None,
        stop: StopStrings = (),
        tools: Tools = None,
        tool_choice: ToolChoice = None,
        response_format: Mapping[str, Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> GenerationRequest:
        """Run the gate and render the prompt, for `generate_replies`.

        Args:
            messages: A user's text, or a list of messages in OpenAI's format.
            token: The policy token, if tokens choose the scopes.
            stop: Strings before which the answer ends.
            tools: Tools in OpenAI's format, or Python functions with type hints and a docstring.
            tool_choice: "auto", "none", "required", or one function in OpenAI's format.
            response_format: A JSON format for the answer, in OpenAI's format.
            chat_template_kwargs: Variables of the chat template, such as `enable_thinking`. They are not judged.
        """
        screened_request = self.guard.screen(messages, token=token)
        request = self._create_generation_request(screened_request, [])
        if not request.decision.blocked:
            options = ChatOptions(
                stop=stop,
                tools=tools,
                tool_choice=tool_choice,
                response_format=response_format,
                chat_template_kwargs=chat_template_kwargs,
            )
            attach_prompt(self._setup, request, screened_request.messages, options)
        return request

    def generate_replies(
        self,
        requests: Sequence[GenerationRequest],
        listeners: Sequence[TextListener | None] = (),
        on_reply: Callable[[int, Reply], None] | None = None,
        **options: Any,
    ) -> list[Reply]:
        """Answer prepared `requests` in one batch, and record their decisions.

        Args:
            requests: From `prepare_request`.
            listeners: Each receives the text of its request's reply as the monitor passes it.
            on_reply: Receives a request's index and its reply as soon as that row has ended.
            options: Arguments of transformers' `generate`.
        """

        def record_reply(index: int, reply: Reply) -> None:
            self.guard.record_decision(reply.decision)
            if on_reply:
                on_reply(index, reply)

        return generate_texts(self._setup, requests, listeners, record_reply, options)

    def _generate_reply(
        self, options: dict[str, Any], request: GenerationRequest, listener: TextListener | None = None
    ) -> Reply:
        return self.generate_replies([request], [listener], **options)[0]

    def _create_generation_request(self, request: GuardedRequest, prompt_ids: list[int]) -> GenerationRequest:
        for scope in request.gate.group.scopes:
            self._setup.validate_scope(scope)
        context = request.reply_context
        has_guidance = request.gate.group.get_scope(request.decision).manifest.guidance is not None
        is_guided = request.is_vague and has_guidance and bool(self._setup.guidance)
        if is_guided and context.strictness == Strictness.NORMAL:  # a guided reply needs some tokens to reach the topic
            context = replace(context, strictness=Strictness.LENIENT)
        return GenerationRequest(
            prompt_ids,
            request.decision,
            request.is_vague,
            request.gate.monitor,
            context,
            request.refusal_writer.create_text,
            is_priority=request.is_priority,
            is_deferred=request.defers_reply_check,
        )

    # The interface of `Guard`, so that a wrapped model can be used in its place.

    def check(self, messages: Messages, *, token: str | None = None, explain: bool = False) -> Decision:
        """See `Guard.check`."""
        return self.guard.check(messages, token=token, explain=explain)

    async def acheck(self, messages: Messages, *, token: str | None = None, explain: bool = False) -> Decision:
        """See `Guard.acheck`."""
        return await self.guard.acheck(messages, token=token, explain=explain)

    def check_batch(self, items: Iterable[Messages], *, token: Tokens = None, explain: bool = False) -> list[Decision]:
        """See `Guard.check_batch`."""
        return self.guard.check_batch(items, token=token, explain=explain)

    def check_reply(self, messages: Messages, text: str, *, token: str | None = None) -> Decision:
        """See `Guard.check_reply`."""
        return self.guard.check_reply(messages, text, token=token)

    async def acheck_reply(self, messages: Messages, text: str, *, token: str | None = None) -> Decision:
        """See `Guard.acheck_reply`."""
        return await self.guard.acheck_reply(messages, text, token=token)

    async def ascreen(self, messages: Messages, *, token: str | None = None) -> GuardedRequest:
        """See `Guard.ascreen`."""
        return await self.guard.ascreen(messages, token=token)

    def screen(self, messages: Messages, *, token: str | None = None) -> GuardedRequest:
        """See `Guard.screen`."""
        return self.guard.screen(messages, token=token)

    def passed_on(self, messages: Messages, screening: GuardedRequest) -> list[dict[str, Any]]:
        """See `Guard.passed_on`."""
        return self.guard.passed_on(messages, screening)

    @property
    def model_name(self) -> str:
        return self.guard.model_name

    @property
    def verifier(self) -> Verifier | None:
        return self.guard.verifier


def get_guard(guard: Guard | GuardedModel) -> Guard:
    """Return `guard` itself, or the guard inside a wrapped model."""
    return guard.guard if isinstance(guard, GuardedModel) else guard


def wrap(
    model: Any,
    tokenizer: Any,
    scope: Scopes,
    *,
    guidance: bool | float = True,
    monitor: bool = True,
    shadow: bool = False,
    on_decision: Callable[[Decision], None] | None = None,
    early_exit: bool = True,
    layers: str | None = None,
    judge: Judge | None = None,
    judge_config: JudgeConfig | None = None,
    on_refusal: RefusalCallback | None = None,
) -> GuardedModel:
    """Return a guarded view of `model`, which itself is not changed.

    Args:
        model: A causal language model.
        tokenizer: The model's tokenizer.
        scope: A scope, a list of scopes, or a `Store` or `Verifier` whose policy tokens choose the scopes.
        guidance: True for the feedback loop, False for none, or a fixed fraction of the compiled strength.
        monitor: Stop replies that leave the scope.
        shadow: Record decisions, and neither block nor steer.
        on_decision: Called with each final decision.
        early_exit: Let a clear, short opening message leave the gate after its first layers.
        layers: The path of the decoder layers, for a model in which they cannot be found.
        judge: Settles the turns on which the classifier is uncertain. Its failure refuses the turn.
        judge_config: The timeout and the call limits of `judge`.
        on_refusal: Returns the text of a refusal, or None for the policy's.
    """
    guard = Guard(
        model,
        tokenizer,
        scope,
        shadow=shadow,
        on_decision=on_decision,
        early_exit=early_exit,
        layers=layers,
        judge=judge,
        judge_config=judge_config,
        on_refusal=on_refusal,
    )
    return GuardedModel(guard, guidance=guidance, monitor=monitor)
