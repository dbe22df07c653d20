"""The two callbacks through which `generate` runs guidance and the monitor at each step."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from scopeguard.decision import Decision
from scopeguard.errors import ModelError
from scopeguard.generation.guidance import Guidance
from scopeguard.generation.tracker import ReplyTracker
from scopeguard.models.activations import LayerStates
from scopeguard.models.hooks import ActivationHook


@dataclass(frozen=True)
class RowCallbacks:
    """Each receives a row's index, and token ids of its reply."""

    on_release: Callable[[int, list[int]], None] | None = None  # with the tokens that may newly be shown
    on_finish: Callable[[int, list[int], Decision], None] | None = None  # with all, when a row ends before its batch


class GuardLogitsProcessor:
    """Passes each step's activations to `tracker`. It is a logits processor because that sees every row's ids."""

    def __init__(self, tracker: ReplyTracker, guidance: Guidance, callbacks: RowCallbacks) -> None:
        self._tracker = tracker
        self._guidance = guidance
        self._callbacks = callbacks
        self._hooked_layers = tracker.layers | guidance.layers
        self._step_states: LayerStates = {}
        self._finished_rows: set[int] = set()

    def create_hooks(self, layers: nn.ModuleList) -> dict[nn.Module, ActivationHook]:
        return {layers[index]: partial(self._handle_layer_output, index) for index in self._hooked_layers}

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if len(self._step_states) != len(self._hooked_layers):
            raise ModelError("The model ran without calling ScopeGuard's hooks, so its reply was not checked.")
        is_non_finite = ~(scores.amax(1) < torch.inf)
        self._tracker.record_step(input_ids, self._step_states, is_non_finite)
        self._step_states = {}
        self._guidance.trace_strengths()
        reply_length = input_ids.shape[1] - self._tracker.prompt_length
        if reply_length and reply_length % self._tracker.stride == 0:
            self._tracker.score_pending_steps()
            self._guidance.update_strengths()
            self.notify_callbacks()
        return scores.masked_fill(is_non_finite[:, None], 0.0)

    def notify_callbacks(self) -> None:
        """Report the tokens that the monitor has passed, and the rows that have ended."""
        if self._tracker.uses_beams or self._callbacks == RowCallbacks():
            return
        open_rows = {index: row for index, row in enumerate(self._tracker.rows) if index not in self._finished_rows}
        if self._callbacks.on_release:
            lengths = {index: row.releasable_length for index, row in open_rows.items() if row.is_monitored}
            for index, token_ids in self._tracker.release_tokens(lengths).items():
                self._callbacks.on_release(index, token_ids)
        ended_rows = {index: row for index, row in open_rows.items() if row.has_ended or row.must_stop}
        if self._callbacks.on_finish and ended_rows:
            replies = self._tracker.get_replies()
            for index, row in ended_rows.items():
                self._finished_rows.add(index)
                self._callbacks.on_finish(index, replies[index], row.get_decision())

    def _handle_layer_output(self, layer: int, states: Tensor) -> Tensor | None:
        last_states = states[:, -1:]
        self._step_states[layer] = last_states if states.shape[1] == 1 else last_states.clone()  # frees the prefill
        return self._guidance.steer_layer(layer, states)


@dataclass(frozen=True)
class GuardStoppingCriteria:
    """Stops the rows that are cancelled, at their limit, off topic, or stopped by the caller's `other_criteria`.

    Beams are not stopped for their topic: the one that wins is judged at the end.
    """

    tracker: ReplyTracker
    guidance: Guidance
    other_criteria: Callable[..., Tensor]
    callbacks: RowCallbacks

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        rows = self.tracker.rows
        reply_length = input_ids.shape[1] - self.tracker.prompt_length
        is_stopped = self.other_criteria(input_ids, scores, **kwargs)
        is_done = [
            row.request.cancelled.is_set() or reply_length >= (row.request.max_new_tokens or math.inf) for row in rows
        ]
        if self.tracker.uses_beams:
            return is_stopped | all(is_done)
        if self.callbacks.on_release and not rows[0].is_monitored:
            lengths = dict.fromkeys(self.tracker.find_finite_rows(), reply_length)
            for index, token_ids in self.tracker.release_tokens(lengths, input_ids).items():
                self.callbacks.on_release(index, token_ids)
        must_stop = [
            row_is_done or row.must_stop or row.has_stop_string for row_is_done, row in zip(is_done, rows, strict=True)
        ]
        is_stopped = is_stopped | torch.tensor(must_stop, device=input_ids.device)
        self.tracker.record_stops(is_stopped, reply_length)
        if self.tracker.has_parsers:  # here, since the next forward pass must not steer a call that this token opens
            self.tracker.parse_replies(input_ids)
            self.guidance.update_strengths()
        return is_stopped
