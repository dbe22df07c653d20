"""Feeding of the activations of each decoding step to the rows' scorers."""

import sys
from collections.abc import Mapping

import torch
from torch import Tensor

from scopeguard.decision import Decision
from scopeguard.generation.request import GenerationRequest, GenerationSetup
from scopeguard.generation.rows import Row, TokenFilter
from scopeguard.models.activations import LayerStates, concatenate_layers
from scopeguard.models.generation import strip_after_eos
from scopeguard.models.reply_parser import ReplyParser
from scopeguard.monitor.context import ReplyContext


class ReplyTracker:
    """Tracks a batch in which each of `requests` has `rows_per_request` rows.

    Steps are buffered on the model's device, and copied to the host only by `score_pending_steps`.
    """

    def __init__(
        self,
        setup: GenerationSetup,
        requests: list[GenerationRequest],
        *,
        prompt_length: int,
        rows_per_request: int,
        uses_beams: bool,
        eos_token_ids: list[int],
    ) -> None:
        self.prompt_length = prompt_length
        self.rows_per_request = rows_per_request
        self.uses_beams = uses_beams
        is_scored = setup.monitor or setup.guidance is True
        self._initial_rows = _create_rows(requests, is_monitored=setup.monitor, is_scored=is_scored)
        self.rows = [row.fork() for row in self._initial_rows for _ in range(rows_per_request)]
        self._projections = {request.scope.encoders.projection for request in requests}
        self.layers: set[int] = set()
        if is_scored:
            self.layers = {layer for projection in self._projections for layer in projection.full_stage.layers}
        self.stride = 1 if uses_beams else min(request.monitor.config.stride for request in requests)
        self._eos_token_ids = set(eos_token_ids)
        if (setup.monitor or setup.guidance) and not uses_beams:  # every token of a beam is scored
            for row in self.rows:
                if row.request.reply_format:
                    row.token_filter = TokenFilter(ReplyParser(row.request.reply_format, self._eos_token_ids))
        self.has_parsers = any(row.token_filter for row in self.rows)
        self._pending_steps: list[LayerStates] = []
        self._input_ids = torch.zeros(len(self.rows), prompt_length, dtype=torch.long)
        self._has_non_finite_logits = torch.zeros(len(self.rows), dtype=torch.bool, device=setup.extractor.device)
        # What `generate` appends to a stopped row is padding, whose id may also be an ordinary token.
        self._stopped_lengths = torch.full((len(self.rows),), sys.maxsize, device=setup.extractor.device)
        self._released_lengths = [0] * len(self.rows)
        self._parsed_length = 0
        self._beam_rows: dict[tuple[int, tuple[int, ...]], Row] = {}

    def record_step(self, input_ids: Tensor, states: LayerStates, has_non_finite_logits: Tensor) -> None:
        """Buffer the `states` of the last token of `input_ids`."""
        self._input_ids = input_ids
        self._has_non_finite_logits |= has_non_finite_logits.to(self._has_non_finite_logits.device)
        if self.layers and input_ids.shape[1] > self.prompt_length:
            self._pending_steps.append(states)

    def record_stops(self, is_stopped: Tensor, reply_length: int) -> None:
        """Note that the rows in the mask `is_stopped` have at most `reply_length` tokens."""
        lengths = self._stopped_lengths
        self._stopped_lengths = torch.where(is_stopped.to(lengths.device), lengths.clamp(max=reply_length), lengths)

    def parse_replies(self, input_ids: Tensor) -> None:
        """Pass the new tokens of `input_ids` to the rows' parsers."""
        new_token_ids = self.get_replies(input_ids, self._parsed_length)
        self._parsed_length = input_ids.shape[1] - self.prompt_length
        for row, token_ids in zip(self.rows, new_token_ids, strict=True):
            if row.token_filter:
                row.token_filter.parse_tokens(token_ids)

    def get_replies(self, input_ids: Tensor | None = None, start: int = 0) -> list[list[int]]:
        """Return the replies in `input_ids`, by default the last step's, from the index `start` and without padding."""
        sequences = self._input_ids if input_ids is None else input_ids
        replies = sequences[:, self.prompt_length + start :].tolist()
        lengths = self._stopped_lengths.tolist()
        return [reply[: max(0, length - start)] for reply, length in zip(replies, lengths, strict=False)]

    def release_tokens(self, lengths: Mapping[int, int], input_ids: Tensor | None = None) -> dict[int, list[int]]:
        """Return, by row index, the tokens among the first `lengths` of a reply that no earlier call returned."""
        stopped_lengths = self._stopped_lengths.tolist()
        ends = {index: min(length, stopped_lengths[index]) for index, length in lengths.items()}
        ends = {index: end for index, end in ends.items() if end > self._released_lengths[index]}
        if not ends:
            return {}
        offset = min(self._released_lengths[index] for index in ends)
        replies = self.get_replies(input_ids, offset)
        released_tokens = {}
        for index, end in ends.items():
            released_tokens[index] = replies[index][self._released_lengths[index] - offset : end - offset]
            self._released_lengths[index] = end
        return released_tokens

    def find_finite_rows(self) -> list[int]:
        return list((~self._has_non_finite_logits).nonzero().flatten().tolist())

    def score_pending_steps(self) -> None:
        """Score the tokens that the model has processed since the last call."""
        steps = self._pending_steps
        self._pending_steps = []
        if self.uses_beams:
            self._reorder_beams()
        for row, has_non_finite_logits in zip(self.rows, self._has_non_finite_logits.tolist(), strict=True):
            if has_non_finite_logits and not row.has_ended:
                row.has_finite_logits = False
        if not steps:
            return
        states = {layer: torch.cat([step[layer] for step in steps], 1) for layer in self.layers}
        token_ids = self._input_ids[:, -len(steps) :].cpu()
        features = {}
        for projection in self._projections:
            stage = projection.full_stage
            weights = projection.get_token_weights(token_ids)[..., None]
            features[projection] = stage.project_activations(concatenate_layers(states, stage.layers)) * weights
        for index, (row, max_length) in enumerate(zip(self.rows, self._stopped_lengths.tolist(), strict=True)):
            row_features = features[row.request.scope.encoders.projection][index]
            row.add_tokens(token_ids[index].tolist(), row_features, self._eos_token_ids, max_length)

    def finish(self, replies: list[list[int]]) -> None:
        """Score what remains of the returned `replies` after the last step."""
        if not self.uses_beams:
            self.score_pending_steps()
            for row, reply_ids in zip(self.rows, replies, strict=True):
                self._finish_row(row, reply_ids)

    def get_decision(self, request_index: int, sequence_index: int, reply_ids: list[int]) -> Decision:
        """Return the final decision on a returned sequence of a request. With beams, `reply_ids` identifies it."""
        first_index = request_index * self.rows_per_request
        if not self.uses_beams:
            return self.rows[first_index + sequence_index].get_decision()
        prefixes = (tuple(reply_ids[:length]) for length in range(len(reply_ids), 0, -1))
        prefix = next((prefix for prefix in prefixes if (request_index, prefix) in self._beam_rows), ())
        row = self._fork_beam(request_index, prefix)
        if row.request.monitor.config.judges_beam_ends:
            self._finish_row(row, reply_ids)
        if self._has_non_finite_logits[first_index : first_index + self.rows_per_request].any():
            row.has_finite_logits = False
        return row.get_decision()

    def _finish_row(self, row: Row, reply_ids: list[int]) -> None:
        answer_ids = strip_after_eos(reply_ids, list(self._eos_token_ids))
        row.add_last_token(answer_ids)
        row.finish()
        if row.request.trace is not None:
            row.request.trace.token_ids = answer_ids

    def _reorder_beams(self) -> None:
        """Beams are reordered at each step, so each row takes the state of the beam that it continues."""
        for index, reply_ids in enumerate(self.get_replies()):
            request_index = index // self.rows_per_request
            self.rows[index] = self._fork_beam(request_index, tuple(reply_ids[:-1]))
            self._beam_rows[request_index, tuple(reply_ids)] = self.rows[index]

    def _fork_beam(self, request_index: int, reply_ids: tuple[int, ...]) -> Row:
        return self._beam_rows.get((request_index, reply_ids), self._initial_rows[request_index]).fork()


def _create_rows(requests: list[GenerationRequest], *, is_monitored: bool, is_scored: bool) -> list[Row]:
    """Return a row for each of `requests`. Their contexts are encoded in batches, and only if `is_scored`."""
    rows = {}
    for monitor in {request.monitor for request in requests}:
        indices = [index for index, request in enumerate(requests) if request.monitor is monitor]
        contexts = [requests[index].context if is_scored else ReplyContext() for index in indices]
        for index, scorer in zip(indices, monitor.create_scorers(contexts, is_generated=True), strict=True):
            rows[index] = Row(requests[index], scorer, is_monitored)
    return [rows[index] for index in range(len(requests))]
