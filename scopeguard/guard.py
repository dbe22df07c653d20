"""The guard: it decides and generates nothing, so it can stand in front of any model."""

import asyncio
import inspect
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from scopeguard.artifact.scope import Scope
from scopeguard.artifact.store import Store
from scopeguard.decision import Decision, Reason
from scopeguard.errors import InputError, TokenError
from scopeguard.gate.candidate import Candidate
from scopeguard.gate.judge import Judge, JudgeConfig, JudgeRunner, get_session, run_screening_task
from scopeguard.gate.provider import GateProvider, Scopes
from scopeguard.gate.refusal import RefusalCallback, RefusalWriter
from scopeguard.gate.request import GuardedRequest
from scopeguard.gate.screening import Gate, GateResult, run_gates
from scopeguard.messages import Messages, parse_messages
from scopeguard.models.activations import ActivationExtractor
from scopeguard.models.chat_template import ChatTemplate
from scopeguard.models.loading import DeviceMap, load_model
from scopeguard.scopes.explanation import find_nearest_examples
from scopeguard.tokens.verifier import Verifier

Tokens = str | Sequence[str] | None

logger = logging.getLogger("scopeguard.decisions")


class Guard:
    """Checks requests and replies.

    Args:
        model: A causal language model. Only its lower layers run.
        tokenizer: The model's tokenizer.
        scope: A scope, a list of scopes, or a `Store` or `Verifier` whose policy tokens choose the scopes.
        shadow: Record decisions and block nothing.
        on_decision: Called with each final decision.
        early_exit: Let a clear, short opening message leave the gate after its first layers.
        layers: The path of the decoder layers, for a model in which they cannot be found.
        judge: Settles the turns on which the classifier is uncertain. Its failure refuses the turn.
        judge_config: The timeout and the call limits of `judge`.
        on_refusal: Returns the text of a refusal, or None for the policy's.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        scope: Scopes,
        *,
        shadow: bool = False,
        on_decision: Callable[[Decision], None] | None = None,
        early_exit: bool = True,
        layers: str | None = None,
        judge: Judge | None = None,
        judge_config: JudgeConfig | None = None,
        on_refusal: RefusalCallback | None = None,
    ) -> None:
        if on_refusal is not None and (not callable(on_refusal) or inspect.iscoroutinefunction(on_refusal)):
            raise InputError("on_refusal must be a synchronous callable that takes a Refusal and returns its text.")
        judge_runner = None if judge is None else JudgeRunner(judge, judge_config or JudgeConfig())
        self.shadow = shadow
        self.on_refusal = on_refusal
        self.extractor = ActivationExtractor(model, tokenizer, layers)
        self.template = ChatTemplate(tokenizer)
        self.gates = GateProvider(scope, self.extractor, self.template, early_exit=early_exit, judge=judge_runner)
        self._on_decision = on_decision

    @property
    def model_name(self) -> str:
        return str(self.extractor.base_model.name_or_path)

    @property
    def verifier(self) -> Verifier | None:
        """The verifier of policy tokens, or None if the scopes are fixed."""
        return self.gates.verifier

    @property
    def digests(self) -> tuple[str, ...]:
        """The digests of the fixed scopes. Empty if tokens choose the scopes."""
        return tuple(scope.digest for gate in self.gates.fixed_gates for scope in gate.group.scopes)

    def check(self, messages: Messages, *, token: str | None = None, explain: bool = False) -> Decision:
        """Return and record the decision on a text, or on the last turn of a conversation.

        Args:
            messages: A user's text, or a list of messages in OpenAI's format.
            token: The policy token, if tokens choose the scopes.
            explain: Add the policy's nearest examples to the decision.
        """
        return self.check_batch([messages], token=token, explain=explain)[0]

    def check_batch(self, items: Iterable[Messages], *, token: Tokens = None, explain: bool = False) -> list[Decision]:
        """Like `check`, for each of `items`. `token` is one token for all items, or a list with one for each."""
        requests = self.screen_batch(items, token=token)
        return [self._finish_check(request, explain) for request in requests]

    def check_reply(self, messages: Messages, text: str, *, token: str | None = None) -> Decision:
        """Return and record the decision on `text`, a reply to `messages`. A reply to a refused request is refused."""
        return self.record_decision(self.screen(messages, token=token).score_reply(text))

    def screen(self, messages: Messages, *, token: str | None = None) -> GuardedRequest:
        """Run the gate on `messages` under `token`, for a caller that then asks another model. Nothing is recorded."""
        return self.screen_batch([messages], token=token)[0]

    async def acheck(self, messages: Messages, *, token: str | None = None, explain: bool = False) -> Decision:
        """Like `check`, in a worker thread."""
        return await asyncio.to_thread(self._finish_check, await self.ascreen(messages, token=token), explain)

    async def acheck_reply(self, messages: Messages, text: str, *, token: str | None = None) -> Decision:
        """Like `check_reply`, in a worker thread."""
        request = await self.ascreen(messages, token=token)
        return await asyncio.to_thread(lambda: self.record_decision(request.score_reply(text)))

    async def ascreen(self, messages: Messages, *, token: str | None = None) -> GuardedRequest:
        """Like `screen`, in a worker thread. No thread is held while a judge decides."""
        return await run_screening_task(partial(self.screen, messages, token=token))

    def screen_batch(self, items: Iterable[Messages], *, token: Tokens = None) -> list[GuardedRequest]:
        """Like `screen`, for each of `items`. `token` is one token for all items, or a list with one for each."""
        if isinstance(items, str):
            raise InputError("`items` must be a list of requests, not a string. For one request, use check or screen.")
        sources = list(items)
        tokens: list[Any] = list(token) if isinstance(token, list | tuple) else [token] * len(sources)
        if len(tokens) != len(sources) or not all(isinstance(item, str | None) for item in tokens):
            raise TokenError(f"Pass one token as a string, or one for each of the {len(sources)} rows.")
        # Every token is verified before the model runs on any request.
        gates_by_token = {item: self.gates.get_gates(item) for item in dict.fromkeys(tokens)}
        requests = {}
        for row_token, gates in gates_by_token.items():
            rows = [row for row, item in enumerate(tokens) if item == row_token]
            with torch.inference_mode():
                results = run_gates(gates, [sources[row] for row in rows], [get_session() for _ in rows])
            for row, (result, gate) in zip(rows, results, strict=True):
                requests[row] = self._create_request(sources[row], row_token, result, gate, gates)
        return [requests[row] for row in range(len(sources))]

    def load_candidate(self, scope: Scope | Sequence[Scope]) -> Candidate:
        """Return a checker that decides on screened requests as if `scope` replaced the versions of the same name."""
        return Candidate(self.gates, [scope] if isinstance(scope, Scope) else scope)

    def passed_on(self, messages: Messages, screening: GuardedRequest) -> list[dict[str, Any]]:
        """Return `messages` without the history that `screening` dropped, and with role markers escaped."""
        return screening.filter_messages(messages)

    def escape_role_markers(self, value: Any) -> Any:
        """Return `value`, a string or nested containers of strings, with the model's role markers escaped."""
        return self.template.escape_markers(value)

    def record_decision(self, decision: Decision) -> Decision:
        """Send a final `decision` to the `scopeguard.decisions` logger and to `on_decision`, and return it."""
        if logger.isEnabledFor(logging.INFO):
            logger.info(json.dumps(decision.to_dict(text=False)))
        if self._on_decision:
            self._on_decision(decision)
        return decision

    def embed_texts(self, texts: Sequence[str], *, token: str | None = None) -> torch.Tensor:
        """Return a unit vector for each of `texts`, in the space of the probe. A blank text gets zeros."""
        return self.gates.get_gates(token)[0].group.encoders.embed_messages(texts)

    def clear_cache(self) -> None:
        """Discard the cached features, verdicts and judge answers of past turns."""
        self.gates.clear_caches()

    def _finish_check(self, request: GuardedRequest, explain: bool) -> Decision:
        return self.record_decision(_explain_decision(request) if explain else request.decision)

    def _create_request(
        self, source: Messages, token: str | None, result: GateResult, gate: Gate, granted_gates: list[Gate]
    ) -> GuardedRequest:
        would_drop = result.dropped
        if self.shadow:
            result = GateResult(replace(result.decision, shadow=True), is_priority=result.is_priority)
        return GuardedRequest(
            decision=result.decision,
            dropped=result.dropped,
            would_drop=would_drop,
            is_vague=result.is_vague,
            is_priority=result.is_priority,
            source=source,
            gate=gate,
            granted_gates=granted_gates,
            refusal_writer=RefusalWriter(self.on_refusal, gate.group, self.template, source, token),
            _record_decision=self.record_decision,
        )


def _explain_decision(request: GuardedRequest) -> Decision:
    decision = request.decision
    user_texts = [message.text for message in parse_messages(request.source) if message.role == "user"]
    text = decision.span.text if decision.span else "".join(user_texts[-1:])
    if decision.reason == Reason.TOO_LONG:
        return decision
    return replace(decision, nearest=find_nearest_examples(request.gate.group.get_scope(decision), text))


def load_guard(
    scope: Scopes,
    model: str | None = None,
    *,
    device: str | None = None,
    dtype: str | None = None,
    device_map: DeviceMap | None = None,
    revision: str | None = None,
    shadow: bool = False,
    on_decision: Callable[[Decision], None] | None = None,
    early_exit: bool = True,
    layers: str | None = None,
    judge: Judge | None = None,
    judge_config: JudgeConfig | None = None,
    on_refusal: RefusalCallback | None = None,
) -> Guard:
    """Return a guard for `scope` that loads only the layers it needs.

    `model` is a Hub name or a directory, by default the one that the scopes were compiled for. `device`, `dtype`,
    `device_map` and `revision` are as in `load_model`, and the other parameters as in `Guard`.
    """
    name, num_layers = find_required_model(scope, model)
    if layers is not None:
        num_layers = None  # `load_model` cannot omit layers that it cannot find
    loaded_model, tokenizer = load_model(
        name, device=device, dtype=dtype, layers=num_layers, device_map=device_map, revision=revision
    )
    return Guard(
        loaded_model,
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


def find_required_model(scope: Scopes, model: str | None = None) -> tuple[str, int | None]:
    """Return `model`, or else the one that `scope` was compiled for, and how many of its layers the gate needs."""
    if isinstance(scope, Store | Verifier):
        store = scope if isinstance(scope, Store) else scope.store
        manifests = list(store.read_manifests().values())
    else:
        candidates = scope if isinstance(scope, Sequence) else [scope]
        manifests = [candidate.manifest for candidate in candidates if isinstance(candidate, Scope)]
    names = {model} if model else {manifest.model.name for manifest in manifests}
    if len(names) != 1:
        raise InputError(f"Name the model to load: the scopes were compiled for {len(names)} models.")
    name = names.pop()
    return name, max(
        (manifest.required_num_layers for manifest in manifests if manifest.model.name == name), default=None
    )
